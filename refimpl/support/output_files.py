"""Writing a file so that nothing is lost: not a file of another kind, and not the old output if the disk is full."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from refimpl.support.errors import FilePath, KVFlashError, user_path

TEMPORARY_SUFFIX = ".partial"


class Kind(NamedTuple):
    """A kind of file that kvflash writes."""

    name: str
    start: bytes  # a regular expression for its first bytes, so that a damaged one can still be replaced

    def refuse_others(self, path: FilePath) -> None:
        """Unless `path` is free, empty or of this kind."""
        if not os.path.isfile(user_path(path)):
            return
        with writing(path), user_path(path).open("rb") as file:
            start = file.read(1 << 16)
        if start and not re.match(self.start, start, re.DOTALL):
            raise KVFlashError(f"{path} exists and is not {self.name}, so it is left as it is; choose another name")

    def check_writable(self, name: FilePath) -> None:
        """So that a bad name is refused before the run, and not after it."""
        path = user_path(name)
        if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
            raise KVFlashError(f"cannot write {name}: it is a folder, or its own folder is missing or read-only")
        self.refuse_others(name)

    def write(self, path: FilePath, content: bytes, private: bool = False) -> None:
        self.refuse_others(path)
        with writing(path), replacing(path, private) as file:
            file.write(content)


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Around work on an output file, so that a failure names it."""
    try:
        yield
    except OSError as error:
        raise KVFlashError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def replacing(path: FilePath, private: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` in one step, once the block succeeds. A `private` one is its owner's."""
    if os.path.exists(path := user_path(path)) and not os.path.isfile(path):  # a pipe or a device has nothing to lose
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))  # a link stays a link
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
