"""The lines of a trace, and reading them. docs/conformance.md describes the format.

Whatever is refused here is unreadable. Whether readable lines make sense is for `judge.py` to say.
"""

import io
import json
import math
import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from refimpl.support.errors import FilePath, KVFlashError, user_path

FORMAT, VERSION = "kvflash-trace", 1
LONGEST_LINE = 1 << 24  # characters: room for the scores of over half a million chunks
MOST_BLOCKS = 1 << 20

Line: TypeAlias = dict[str, Any]  # an event's known keys, checked, and under "line" its number in the file


class Header(NamedTuple):
    blocks: int
    chunk: int
    sinks: int
    tail: int
    spare: int = 0
    full_cache: bool = False
    tau: int = 1
    title: str = ""
    victim: str = "ranked"  # or "any": the engine chooses which unprotected chunk makes room
    line: int = 1  # its number in the file


class Kind(NamedTuple):
    """A kind of value. `read` returns None for one that is not of this kind."""

    description: str
    read: Callable[[Any], Any]


def _whole(least: int, most: int = 2**53) -> Kind:
    def read(value: Any) -> int | None:
        value = int(value) if type(value) is float and value.is_integer() else value  # some languages print 3.0
        return value if type(value) is int and least <= value <= most else None

    return Kind(f"a whole number from {least} to {most:,}", read)


def _list_of(description: str, read_item: Callable[[Any], Any]) -> Kind:
    def read(value: Any) -> list[Any] | None:
        items = [read_item(item) for item in value] if type(value) is list else [None]
        return None if None in items else items

    return Kind(f"a list of {description}", read)


def _score(value: Any) -> float | None:
    if type(value) is float or (type(value) is int and abs(value) < 2**1000) or value in ("inf", "-inf", "nan"):
        return float(value)
    return math.nan if value is None else None


def written_score(score: float) -> float | str | None:
    """JSON has neither NaN nor infinity."""
    return score if math.isfinite(score) else None if math.isnan(score) else str(score)


NATURAL, POSITIVE = _whole(0), _whole(1)
INDEX = _whole(-(2**53))  # a block of -1 can be read, and is then a broken rule
TEXT = Kind("a string", lambda value: value if type(value) is str else None)
FLAG = Kind("true or false", lambda value: value if type(value) is bool else None)
VICTIM = Kind('"ranked" or "any"', lambda value: value if value in ("ranked", "any") else None)
SCORES = _list_of('numbers, null, "inf" or "-inf"', _score)
CHUNKS = _list_of("chunk numbers", NATURAL.read)

Keys: TypeAlias = tuple[dict[str, Kind], dict[str, Kind]]  # those that are required, and those that may be left out

HEADER: Keys = (
    {"blocks": _whole(1, MOST_BLOCKS), "chunk": POSITIVE, "sinks": NATURAL, "tail": NATURAL},
    {"spare": _whole(0, MOST_BLOCKS), "full_cache": FLAG, "tau": POSITIVE, "title": TEXT, "victim": VICTIM},
)
MOVE = {"position": NATURAL, "chunk": INDEX, "block": INDEX}
EVENTS: dict[str, Keys] = {
    "open": (MOVE, {}),
    "page_out": (MOVE, {"digest": TEXT}),
    "page_in": (MOVE, {"digest": TEXT}),
    "reselect": ({"position": NATURAL, "scores": SCORES}, {"lookahead": FLAG}),
    "pin": ({"position": NATURAL, "start": NATURAL, "stop": POSITIVE}, {}),
    "rewind": ({"position": NATURAL}, {}),
    "restore": ({"position": NATURAL}, {"pinned": CHUNKS, "scored": CHUNKS, "scores": SCORES}),
    "countdown": ({"position": NATURAL, "tokens": NATURAL}, {}),
    "generate": ({"position": NATURAL}, {}),
    "text": ({"chunk": NATURAL, "text": TEXT}, {}),
}


@contextmanager
def open_trace(path: FilePath) -> Iterator[tuple[Header, Iterator[Line]]]:
    """A file, or standard input for "-". Its events are read one at a time, inside the block."""
    try:
        if path == "-" and sys.stdin is None:
            raise KVFlashError("standard input is closed")
        source: Any = nullcontext(sys.stdin.buffer) if path == "-" else user_path(path).open("rb")
        with source as file:
            objects = _objects(io.BufferedReader(file))
            number, first = next(objects, (0, None))
            if first is None:
                raise KVFlashError("it is empty")
            yield read_header(number, first), (read_event(number, values) for number, values in objects)
    except OSError as error:
        raise KVFlashError(f"cannot read the trace {path}: {error.strerror}") from error
    except KVFlashError as error:
        raise KVFlashError(f"cannot read the trace {path}: {error}") from error


def read_header(number: int, values: dict[str, Any]) -> Header:
    if values.get("format") != FORMAT:
        raise KVFlashError(f'line {number} is not a header; a trace starts with {{"format": "{FORMAT}", ...}}')
    if POSITIVE.read(values.get("version")) != VERSION:
        raise KVFlashError(
            f"line {number}: the format's version is {_shown(values.get('version'))}, and this kvflash reads up to "
            f"{VERSION}; if a newer kvflash wrote it, upgrade"
        )
    return Header(**_known(number, "the header", HEADER, values), line=number)


def read_event(number: int, values: dict[str, Any]) -> Line:
    event = values.get("event")
    if type(event) is not str or event not in EVENTS:
        raise KVFlashError(f'line {number}: "event" must be one of {", ".join(EVENTS)}, not {_shown(event)}')
    line: Line = _known(number, event, EVENTS[event], values) | {"event": event, "line": number}
    if event == "pin" and line["start"] >= line["stop"]:
        raise KVFlashError(f'line {number}: the "start" of a pin must be below its "stop"')
    if event == "restore" and len(line.get("scored", [])) != len(line.get("scores", [])):
        raise KVFlashError(f'line {number}: "scored" and "scores" must be equally long')
    return line


def _objects(file: io.BufferedReader) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line that is not blank, with its number. A chunk's text may end in half a character, hence "replace"."""
    text, number = io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors="replace"), 0
    while line := text.readline(LONGEST_LINE + 1):
        number += 1
        if len(line.removesuffix("\n")) > LONGEST_LINE:
            raise KVFlashError(f"line {number} is longer than the limit of {LONGEST_LINE:,} characters")
        if line.isspace():
            continue
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise KVFlashError(f"line {number} is not JSON at column {error.pos + 1} ({cause})") from error
        except (ValueError, RecursionError) as error:
            raise KVFlashError(f"line {number} has a number that is too long, or is nested too deeply") from error
        if type(values) is not dict:
            raise KVFlashError(f"line {number} is not a JSON object")
        yield number, values


def _known(number: int, owner: str, keys: Keys, values: dict[str, Any]) -> dict[str, Any]:
    known, (required, optional) = {}, keys
    for key, kind in (required | optional).items():
        if (value := values.get(key)) is None:
            if key in required:
                raise KVFlashError(f'line {number}: {owner} needs "{key}", {kind.description}')
            continue
        known[key] = kind.read(value)
        if known[key] is None:
            raise KVFlashError(f'line {number}: "{key}" must be {kind.description}, not {_shown(value)}')
    return known


def _shown(value: Any) -> str:
    return reprlib.repr(value).encode("ascii", "backslashreplace").decode()
