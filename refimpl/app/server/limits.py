"""Reading JSON that a client sent, in bounded time and memory. A few megabytes of `[],` would take gigabytes."""

from typing import Any

import numpy as np
from pydantic_core import from_json

from refimpl.support.errors import KVFlashError

MOST_DEPTH = 64
MOST_PARTS = 100_000  # strings, lists and objects
MOST_VALUES = 200_000  # numbers too
MOST_IDS = 1_500_000  # the same, where a prompt may come as ids


def read_json(data: bytes, name: str, most_values: int = MOST_VALUES) -> Any:
    check_shape(data, name, most_values)
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise KVFlashError(f"{name} is not valid JSON in UTF-8: {error}") from error


def check_shape(data: bytes, name: str, most_values: int = MOST_VALUES) -> None:
    """Refuse JSON that has too many parts or is too deep, from its bytes alone."""
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # every quote that is left starts or ends a string
    strings = bare.count(b'"') // 2
    skeleton = b"".join(bare.split(b'"')[::2]) if strings <= MOST_PARTS else b""
    del bare
    if strings + skeleton.count(b"[") + skeleton.count(b"{") > MOST_PARTS:
        raise KVFlashError(f"{name} has over {MOST_PARTS:,} strings, lists and objects")
    if skeleton.count(b",") > most_values:
        raise KVFlashError(f"{name} has over {most_values:,} values")
    opened = np.frombuffer(skeleton.translate(_STEPS, _NO_BRACKET)[: 2 * MOST_PARTS], np.int8).cumsum()
    if opened.max(initial=0) > MOST_DEPTH:
        raise KVFlashError(f"{name} is nested more than {MOST_DEPTH} deep{_deepest_place(data)}")


def _deepest_place(data: bytes) -> str:
    """The first keys on the way to where JSON first gets too deep."""
    parts, depth, keys = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"'), 0, dict[int, bytes]()
    for string, between in zip([b"", *parts[1::2]], parts[::2], strict=False):
        keys = {level: key for level, key in keys.items() if level < depth} | {depth: string[:40]}
        for step in np.frombuffer(between.translate(_STEPS, _NO_BRACKET)[: 2 * MOST_PARTS], np.int8).tolist():
            if (depth := depth + step) > MOST_DEPTH:
                path = b".".join([*filter(None, keys.values())][:6]).decode(errors="replace")
                return f", in {path}" if path else ""
    return ""


_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as int8, +1 and -1
_NO_BRACKET = bytes(byte for byte in range(256) if byte not in b"[{]}")
