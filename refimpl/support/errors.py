"""The one exception that bad input raises, and the checks that most callers share."""

import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path

FilePath = str | os.PathLike[str]


class KVFlashError(Exception):
    """Something the caller can put right. The message is one line: the cause, then the cure."""


def whole_number(name: str, value: object, least: int) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise KVFlashError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def token_ids(ids: object, vocab_size: int) -> list[int]:
    """Return `ids` as a list of ints, or refuse the first that is no token."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) == 0:
        raise KVFlashError(f"expected a sequence of token ids, not {type(ids).__name__}; encode text first")
    checked = []
    for index, id_ in enumerate(ids):
        if isinstance(id_, bool) or not isinstance(id_, Integral):
            raise KVFlashError(f"token ids are whole numbers, and item {index} is a {type(id_).__name__}")
        if not 0 <= int(id_) < vocab_size:
            raise KVFlashError(f"token id {id_} (item {index}) is out of range: the vocabulary is 0..{vocab_size - 1}")
        checked.append(int(id_))
    return checked


def user_path(path: object) -> Path:
    """Return `path` with any leading ~ expanded, or refuse what is no path."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise KVFlashError(f"expected a path, not {path!r}")
    return Path(os.path.expanduser(path))  # unlike pathlib's, this leaves an unknown ~name alone
