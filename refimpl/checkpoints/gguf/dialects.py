"""Other writers' ways to say what a GGUF file says. A file is translated first, so the rest knows just one way.

The tables are in `ollama.py` and `drafts.py`.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from refimpl.checkpoints.gguf.files import Files
from refimpl.support.errors import KVFlashError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Dialect:
    """Names are regular expressions for a whole name. A key's name leaves out the architecture's prefix."""

    architectures: str
    keys: Mapping[str, str | None] = field(default_factory=dict)  # its name -> the usual one, or None to leave it out
    tensors: Mapping[str, str | None] = field(default_factory=dict)
    redundant: Mapping[str, tuple] = field(default_factory=dict)  # keys left out if they have one of these values
    amend: Callable[[Files, str], dict[str, Any]] | None = None  # (the file before renaming, the prefix) -> keys to set


def translated(files: Files, dialects: Iterable[Dialect]) -> Files:
    architecture, files = str(files.keys.get("general.architecture")), copy.copy(files)
    prefix = f"{architecture}."
    for dialect in dialects:
        if re.fullmatch(dialect.architectures, architecture):
            amended = dialect.amend(files, prefix) if dialect.amend else {}
            names = {f"{re.escape(prefix)}(?:{old})": new and prefix + new for old, new in dialect.keys.items()}
            files.keys = _renamed(files.keys, names, files.name) | amended
            for key, values in dialect.redundant.items():
                if _as_python(files.keys.get(prefix + key)) in values:
                    del files.keys[prefix + key]
            files.tensors = _renamed(files.tensors, dialect.tensors, files.name)
    return files


def _as_python(value: Any) -> Any:
    return value[:2].tolist() if hasattr(value, "tolist") else value


def _renamed(items: dict[str, Value], names: Mapping[str, str | None], origin: str) -> dict[str, Value]:
    patterns, renamed = {re.compile(old): new for old, new in names.items()}, {}
    for name, value in items.items():
        match = next(filter(None, (pattern.fullmatch(name) for pattern in patterns)), None)
        if match is None:
            renamed[name] = value
        elif (template := patterns[match.re]) is not None:
            new = match.expand(template)
            if new in items and not (isinstance(value, int | float) and _as_python(items[new]) == value):
                raise KVFlashError(f"{origin} has both {name} and {new}, which are two names for one thing")
            renamed[new] = value
    return renamed
