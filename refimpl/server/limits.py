"""Reading JSON that a client sent, in bounded time and memory. A few megabytes of `[],` would take gigabytes."""

from typing import Any

import numpy as np
from pydantic_core import from_json

from refimpl.support.errors import KVFlashError

MOST_DEPTH = 64
MOST_PARTS = 100_000  # strings, lists and objects
MOST_VALUES = 1_500_000  # numbers too: a prompt may come as ids


def read_json(data: bytes, name: str) -> Any:
    """Its shape is measured on the bytes, before anything is built from them."""
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # every quote that is left starts or ends a string
    strings = bare.count(b'"') // 2
    skeleton = b"".join(bare.split(b'"')[::2]) if strings <= MOST_PARTS else b""
    del bare
    if strings + skeleton.count(b"[") + skeleton.count(b"{") > MOST_PARTS:
        raise KVFlashError(f"{name} has over {MOST_PARTS:,} strings, lists and objects")
    if skeleton.count(b",") > MOST_VALUES:
        raise KVFlashError(f"{name} has over {MOST_VALUES:,} values")
    opened = np.frombuffer(skeleton.translate(_STEPS, _NO_BRACKET)[: 2 * MOST_PARTS], np.int8).cumsum()
    if opened.max(initial=0) > MOST_DEPTH:
        raise KVFlashError(f"{name} is nested more than {MOST_DEPTH} deep")
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise KVFlashError(f"{name} is not valid JSON in UTF-8: {error}") from error


_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as int8, +1 and -1
_NO_BRACKET = bytes(byte for byte in range(256) if byte not in b"[{]}")
