"""Reading a user's text, however their editor saved it, and writing files that hold it."""

import codecs
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from refimpl.errors import KVFlashError, user_path

BYTE_ORDER_MARKS = {  # UTF-32's first, as one of them starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: str) -> str:
    """A file, or standard input for "-", with every line ending as "\\n"."""
    if path == "-" and sys.stdin is None:
        raise KVFlashError("cannot read standard input: it is closed")
    try:
        data = sys.stdin.buffer.read() if path == "-" else user_path(path).read_bytes()
    except OSError as error:
        raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
    name = "standard input" if path == "-" else path
    try:
        text = data.decode(guess_encoding(data))
    except UnicodeDecodeError as error:
        raise KVFlashError(
            f"the encoding of {name} is not UTF-8 or UTF-16 (byte {data[error.start]:#04x} at offset {error.start}); "
            "save it as UTF-8"
        ) from error
    if "\0" in text:
        raise KVFlashError(f"{name} holds NUL bytes, so it is binary or in another encoding; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def checked_text(text: str, name: str) -> str:
    """Python passes on an argument's undecodable bytes as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KVFlashError(f"the encoding of {name} is not UTF-8 (character {error.start}); use UTF-8") from error
    return text


def guess_encoding(data: bytes) -> str:
    """Of a file that starts with these bytes."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark gives itself away: every space and ASCII letter has a zero byte, always on one side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) // 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Around work on an output file, so that a failure names it."""
    try:
        yield
    except OSError as error:
        raise KVFlashError(f"cannot write {path}: {error.strerror}") from error


def private(path: str, flags: int) -> int:
    """An opener for a file that only its owner may read, even if it existed before."""
    descriptor = os.open(path, flags, 0o600)
    if os.path.isfile(path):  # and not a pipe or a device
        with suppress(PermissionError):  # it is someone else's, or the file system has no modes
            os.chmod(path, 0o600)
    return descriptor
