"""Reading arguments that are written as elements. Nothing in them is escaped, so a value may mention its own tags."""

from collections.abc import Iterator
from itertools import chain

from refimpl.app.serving.calls.forms import Form
from refimpl.app.serving.calls.literals import Garbled, Literals, from_bare, json_key, json_string
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.scanner import Scanner
from refimpl.checkpoints.markers import untagged


class Elements:
    """The arguments of one call. A tag ends a value only if what follows it can follow a value.

    A missing closing tag is made good where there is one way to do so. A call with two readings is garbled.
    """

    def __init__(self, text: Scanner, form: Form, tool: Tool) -> None:
        assert form.tags
        self._text, self._form, self._tags, self._tool = text, form, form.tags, tool
        self._endings = [*filter(None, [form.tags.end]), form.closing]
        self._seen: list[str] = []
        self._mended = False  # a closing tag was missing

    def members(self) -> Iterator[str]:
        text, tags = self._text, self._tags
        while text.take(tags.key):
            if (key := self._key()) is None:
                raise Garbled
            yield json_key(key, self._seen)
            yield from self._held_value(key) if self._tool.held else self._typed(key, self._value())
        if tags.end and not text.sees(*self._endings):
            raise Garbled
        while tags.end and text.take(tags.end):
            pass

    def check_nothing_is_left(self) -> None:
        """A closing tag after the call shows that the call's end was only mentioned in a value."""
        text, start = self._text, self._text.at
        list(text.until([self._form.opening, self._tags.value_end]))
        text.at = start
        if text.found == self._tags.value_end:
            raise Garbled

    def _key(self) -> str | None:
        """Read the rest of an opening tag."""
        text, tags = self._text, self._tags
        key = "".join(text.until([tags.key_end, "\n"]))
        return untagged(key) if text.found == tags.key_end and (not tags.value or text.take(tags.value)) else None

    def _held_value(self, key: str) -> Iterator[str]:
        """A grammar has fixed the layout, so nothing is in doubt."""
        text, padding = self._text, self._tags.padding
        text.take(padding, after="")
        if self._tool.bare_choices(key) is None:
            yield from Literals(text, held=True).value()
            list(text.until([self._tags.value_end]))
        else:
            yield from self._typed(key, text.until([padding + self._tags.value_end + padding]), nulls=["null"])
        if text.found is None:
            raise Garbled

    def _typed(self, key: str, pieces: Iterator[str], nulls: list[str] | None = None) -> Iterator[str]:
        """A string goes out as it comes, once it is too long to be a null. Any other type needs the whole value."""
        types, start = self._tool.types(key), ""
        if types - {"null"} != {"string"}:
            yield from_bare("".join(pieces), types)
            return
        while len(start) <= len("null") and (piece := next(pieces, None)) is not None:
            start += piece
        is_null = "null" in types and start in (nulls or ["null", "None"])
        yield from ["null"] if is_null else json_string(chain([start], pieces))

    def _value(self) -> Iterator[str]:
        text, tags, form = self._text, self._tags, self._form
        on_lines = bool(tags.padding and text.take(tags.padding, after=""))  # or else the tags hug the value
        markers = [tags.value_end, tags.key, *self._endings, *filter(None, [form.head])]
        markers += [tags.padding + marker for marker in markers]
        nested, doubtful = 0, False  # elements that the value opens; whether it has a closing tag with no opening
        while True:
            yield from text.until(markers)
            if (found := text.found) is None:
                raise Garbled
            tag, after = found.removeprefix(tags.padding), text.at
            stands_out = not on_lines or text.text[after - len(tag) - 1] == "\n"

            if tag == tags.value_end:
                if self._value_may_end():
                    if nested or (on_lines and self._stray_key_follows(stands_out)):
                        raise Garbled
                    return
                if not nested and (self._mended or (stands_out and text.sees(tags.value_end))):
                    raise Garbled
                nested, doubtful = max(nested - 1, 0), doubtful or not nested
                unclosed = False
            elif tag == tags.key:
                key = self._key()
                ends_line = text.peek() == "\n"
                awaited = key in self._tool.properties and key not in self._seen
                unclosed = awaited and not nested and (not on_lines or (stands_out and ends_line))
                nested += key is not None and not unclosed and (stands_out or ends_line)
            else:
                unclosed = tag != form.head and stands_out and (text.sees(form.closing, form.opening) or text.at_end())
                nested += tag == form.head and stands_out

            if unclosed:
                if nested or doubtful:
                    raise Garbled
                text.at, self._mended = after - len(found), True
                return
            text.at = after
            yield found

    def _value_may_end(self) -> bool:
        """Is another argument next, or the end of the call?"""
        text, start = self._text, self._text.at
        if text.take(self._tags.key):
            follows = self._key() is not None
        else:
            follows = bool(text.take(*self._endings, self._form.opening)) or text.at_end()
        text.at = start
        return follows

    def _stray_key_follows(self, after_own_line: bool) -> bool:
        """An argument that the tool lacks counts only in the template's exact layout. It may be part of the value."""
        text, start = self._text, self._text.at
        if not text.take(self._tags.key):
            return False
        laid_out = after_own_line and text.text[start : text.at] == self._tags.padding + self._tags.key
        key = self._key()
        laid_out, text.at = laid_out and text.peek() == "\n", start
        return not laid_out and key not in self._tool.properties
