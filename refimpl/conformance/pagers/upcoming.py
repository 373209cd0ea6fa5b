"""The lines of a trace that are still to be judged, with a look at the next one or two."""

from collections import deque
from collections.abc import Iterable

from refimpl.conformance.pagers.rules import BrokenRule, said
from refimpl.conformance.pagers.trace_format import Line


class Upcoming:
    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines, self._ahead = iter(lines), deque[Line]()

    def peek(self, skip: int = 0) -> Line:
        """It is empty at the end of the trace."""
        while len(self._ahead) <= skip and (line := next(self._lines, None)):
            self._ahead.append(line)
        return self._ahead[skip] if skip < len(self._ahead) else {}

    def is_next(self, event: str, skip: int = 0) -> bool:
        return self.peek(skip).get("event") == event

    def take(self) -> Line:
        self._last = self._ahead.popleft()
        return self._last

    def expect(self, event: str, rule: str, expected: str) -> Line:
        if not self.is_next(event):
            raise self.unexpected(rule, expected)
        return self.take()

    def unexpected(self, rule: str, expected: str) -> BrokenRule:
        if line := self.peek():
            return BrokenRule(line["line"], rule, said(line), expected)
        return BrokenRule(self._last["line"], rule, "no further move", expected)
