"""Reading a user's text, however their editor saved it."""

import logging
import sys
from contextlib import nullcontext

import chardet

from refimpl.support.errors import KVFlashError, user_path
from refimpl.support.memory import format_bytes

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def read_text(path: str, most_bytes: int | None = None) -> str:
    """A file, or standard input for "-", with every line ending as "\\n". Reading stops beyond `most_bytes`."""
    if path == "-" and sys.stdin is None:
        raise KVFlashError("cannot read standard input: it is closed")
    name, data = "standard input" if path == "-" else path, bytearray()
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else user_path(path).open("rb") as file:
            while piece := file.read(1 << 20):
                data += piece
                if most_bytes is not None and len(data) > most_bytes:
                    raise KVFlashError(f"{name} has over {format_bytes(most_bytes)}, which is too long for max-ctx")
    except OSError as error:
        raise KVFlashError(f"cannot read {path}: {error.strerror}") from error
    return decoded(data, name).replace("\r\n", "\n").replace("\r", "\n")


def decoded(data: bytes | bytearray, name: str) -> str:
    """As text, from one of `ENCODINGS`. A document or a binary is refused."""
    uncoloured = data.replace(b"\x1b", b" ")  # escape codes would make a log look binary
    encoding = chardet.detect(uncoloured, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise KVFlashError(f"{name} is not plain text in a known encoding; save or export it as UTF-8 text")
    if encoding == "Windows-1252":
        logging.getLogger("kvflash").warning("%s is not UTF-8, so it is read as Windows-1252", name)
    return text


def checked_text(text: str, name: str) -> str:
    """Python passes on an argument's undecodable bytes as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KVFlashError(f"the encoding of {name} is not UTF-8 (character {error.start}); use UTF-8") from error
    return text
