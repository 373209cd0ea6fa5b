"""Reading a user's text, however their editor saved it."""

import logging
import sys
from contextlib import nullcontext

from bs4 import UnicodeDammit

from refimpl.support.errors import KVFlashError, user_path
from refimpl.support.memory import format_bytes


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
    """As text, in whichever encoding it has. A binary or a PDF is refused."""
    guess = UnicodeDammit(bytes(data), user_encodings=[] if b"\0" in data else ["utf-8"])  # UTF-16 passes for UTF-8
    text, encoding = guess.unicode_markup or "", guess.original_encoding or "utf-8"
    if (data and guess.contains_replacement_characters) or "\0" in text or text.startswith("%PDF-"):
        raise KVFlashError(f"{name} is not plain text in a known encoding; save or export it as UTF-8 text")
    if not encoding.startswith("utf"):
        logging.getLogger("kvflash").warning("%s is not UTF-8, so it is read as %s", name, encoding)
    return text


def checked_text(text: str, name: str) -> str:
    """Python passes on an argument's undecodable bytes as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KVFlashError(f"the encoding of {name} is not UTF-8 (character {error.start}); use UTF-8") from error
    return text
