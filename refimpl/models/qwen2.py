"""Qwen2 and Qwen2.5: Llama, with biases on q, k and v. Every layer is paged."""

from refimpl.checkpoints.config import Config
from refimpl.models import llama


class Attention(llama.Attention):
    def biases(self, config: Config) -> tuple[bool, bool]:
        return True, False


class Qwen2(llama.Llama):
    attention = Attention

    def refuse_windows(self, config: Config) -> None:
        config.only("use_sliding_window", False)  # without it, `sliding_window` means nothing
