"""A large model is split into NAME-00001-of-00003.gguf and so on."""

import re


def part_names(name: str) -> list[str]:
    """All the parts, from the name of any. A file that is not split is its own only part."""
    split = re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", name)
    return [f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in range(1, int(split[2]) + 1)] if split else [name]
