"""From a path or `owner/repo:QUANT` to the bytes and headers of all the parts of a GGUF model."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refimpl.checkpoints.gguf.header import Content, Entry, read_header
from refimpl.checkpoints.gguf.on_the_hub import HUB_NAME, Remote, find
from refimpl.checkpoints.gguf.part_names import part_names
from refimpl.support.errors import FilePath, KVFlashError, user_path


def is_gguf(source: FilePath) -> bool:
    """By its name, or else by its first bytes: a file in a download cache may have no suffix."""
    path = user_path(source)
    if os.path.isdir(path):
        return False
    if path.suffix.lower() == ".gguf" or _is_on_the_hub(source):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _is_on_the_hub(source: FilePath) -> bool:
    return isinstance(source, str) and bool(HUB_NAME.fullmatch(source)) and not os.path.exists(source)


class Stored(NamedTuple):
    entry: Entry
    content: Content

    def bytes(self) -> np.ndarray:
        return np.frombuffer(self.content[self.entry.start : self.entry.stop], np.uint8)


class Files:
    """One file, or all the parts of a split one. They may still be on the Hub."""

    def __init__(self, parts: Sequence[Path | Remote]) -> None:
        self.parts, self.name = parts, str(parts[0])
        self.tensors: dict[str, Stored] = {}
        for number, part in enumerate(parts):
            content = part if isinstance(part, Remote) else _mapped(part, len(parts))
            keys, table = read_header(content, str(part))
            if number == 0:
                self.keys = keys  # the others have only those of the split
            own_number, count = (str(keys.get(key, 0))[:20] for key in ("split.no", "split.count"))
            if own_number != str(number) or count not in (str(len(parts)), "0" if len(parts) == 1 else None):
                raise KVFlashError(
                    f"{part} has split.no {own_number} and split.count {count}, which its name does not match; "
                    "the parts must keep their names, such as NAME-00001-of-00003.gguf"
                )
            if twice := table.keys() & self.tensors.keys():
                raise KVFlashError(f"tensor {min(twice)} is in {part} and in an earlier part; download them again")
            self.tensors |= {name: Stored(entry, content) for name, entry in table.items()}
        if str(self.keys.get("split.tensors.count", len(self.tensors))) != str(len(self.tensors)):
            raise KVFlashError(
                f"the parts of {self.name} hold {len(self.tensors)} tensors, which is not their split.tensors.count; "
                "they may come from different models"
            )

    @classmethod
    def open(cls, source: FilePath) -> "Files":
        if _is_on_the_hub(source):
            return cls(find(str(source)))
        path = user_path(source)
        return cls([path.parent / name for name in part_names(path.name)])

    def downloaded(self) -> "Files":
        remote = [part for part in self.parts if isinstance(part, Remote)]
        return Files([part.download() for part in remote]) if remote else self


def _mapped(path: Path, parts: int) -> memoryview:
    if not os.path.isfile(path):
        raise KVFlashError(f"there is no file {path}" + (f"; all {parts} parts must lie together" * (parts > 1)))
    try:
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
    except OSError as error:
        raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
