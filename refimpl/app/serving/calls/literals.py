"""Reading a value as models spell it, and writing it as JSON, piece by piece.

Besides JSON, they write Python's constants and single quotes, trailing commas, and Gemma's bare keys and quote tokens.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator

from refimpl.app.serving.calls.tools import Types, type_of
from refimpl.app.serving.scanner import SPACE, Scanner
from refimpl.checkpoints.markers import untagged

CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null", "nil": "null"}  # in either case
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class Garbled(ValueError):
    """A call that cannot be read for certain."""


def json_string(pieces: Iterable[str]) -> Iterator[str]:
    yield '"'
    yield from (json.dumps(untagged(piece), ensure_ascii=False)[1:-1] for piece in pieces)
    yield '"'


def json_key(key: str, seen: list[str], may_repeat: bool = False) -> str:
    """What comes before the value of an object's next member."""
    if key in seen and not may_repeat:
        raise Garbled
    seen.append(key)
    return f"{', ' * (len(seen) > 1)}{json.dumps(key, ensure_ascii=False)}: "


def from_bare(bare: str, types: Types) -> str:
    """The JSON for a text without quotes. It is a string, unless it spells a value of another type that is wanted."""
    text = Scanner(iter([bare]))
    try:
        written = "".join(Literals(text).value())
        kind = type_of(json.loads(written))
        if text.at_end() and kind != "string" and (kind in types or "string" not in types):
            return written
    except ValueError:
        pass
    return "".join(json_string([bare]))


class Literals:
    """Each method reads one thing from the text, or raises `Garbled`.

    raw_quote   encloses strings with no escapes
    held        a grammar wrote the text. It lets an undeclared key come twice, and either value fits the schema
    """

    def __init__(self, text: Scanner, raw_quote: str | None = None, held: bool = False) -> None:
        self._text, self._raw_quote, self._held = text, raw_quote, held
        self.quotes = ['"', "'", *filter(None, [raw_quote])]

    def value(self) -> Iterator[str]:
        text = self._text
        if text.take("{"):
            yield "{"
            yield from self.members(lambda key: self.value())
            yield "}"
        elif text.take("["):
            yield "["
            for index in self.items("]"):
                yield ", " * bool(index)
                yield from self.value()
            yield "]"
        elif text.sees(*self.quotes):
            yield from json_string(self.string())
        else:
            yield self._word()[1]

    def typed_value(self, types: Types) -> Iterator[str]:
        """As `value`. But quotes are taken off or put on, where only that gives one of these types."""
        if self._text.sees(*self.quotes) and "string" not in types:
            yield from_bare("".join(self.string()), types)
        elif self._text.sees("{", "[", *self.quotes):
            yield from self.value()
        else:
            spelling, written = self._word()
            yield written if written == "null" else from_bare(spelling, types)

    def members(self, value_of: Callable[[str], Iterator[str]]) -> Iterator[str]:
        """The inside of an object whose opening brace has been read."""
        seen: list[str] = []
        for _ in self.items("}"):
            yield json_key(key := self.key(), seen, may_repeat=self._held)
            yield from value_of(key)

    def items(self, closing: str) -> Iterator[int]:
        """Stops before each item of a list, for the caller to read it."""
        index = 0
        while not self._text.take(closing):
            yield index
            index += 1
            if not (self._text.take(",") or self._text.sees(closing)):
                raise Garbled

    def key(self) -> str:
        text = self._text
        if text.sees(*self.quotes):
            key, ended = "".join(self.string()), text.take(":")
        else:
            text.skip(SPACE)
            key, ended = "".join(text.until([*":,{}[]\n"])).strip(), text.found
        if ended != ":":
            raise Garbled
        return untagged(key)

    def string(self) -> Iterator[str]:
        text, quote = self._text, self._text.take(*self.quotes)
        while quote:
            yield from text.until([quote] if quote == self._raw_quote else [quote, "\\"])
            if text.found == quote:
                return
            if text.found is None:
                break
            yield self._escape()
        raise Garbled

    def _escape(self) -> str:
        """As in Python, a backslash that starts no escape stands for itself."""
        text = self._text
        if (letter := text.read()) not in HEX_DIGITS:
            return ESCAPES.get(letter, f"\\{letter}")
        if not re.fullmatch("[0-9a-fA-F]+", digits := text.read(HEX_DIGITS[letter])):
            raise Garbled
        if 0xD800 <= int(digits, 16) < 0xDC00 and text.take("\\u", after=""):  # UTF-16's two halves of a character
            return bytes.fromhex(digits + text.read(4)).decode("utf-16-be")
        return int(digits, 16).to_bytes(4).decode("utf-32-be")

    def _word(self) -> tuple[str, str]:
        """A number or a constant: as it is spelled, and in JSON."""
        text, word = self._text, ""
        text.skip(SPACE)
        while re.fullmatch(r"[\w.+-]", text.peek()):
            word += text.read()
        if word.lower() in CONSTANTS:
            return word, CONSTANTS[word.lower()]
        if NUMBER.fullmatch(word) and math.isfinite(float(word)):
            return word, word
        raise Garbled
