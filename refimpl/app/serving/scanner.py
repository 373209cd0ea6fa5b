"""Reading a text while it is still being written."""

from collections.abc import Iterator, Sequence

SPACE = " \t\r\n"


class Scanner:
    """A text that arrives in pieces. It never takes a piece early, and reads the same however the text is cut.

    `at` is how much has been read. Set it back to read a part again.
    """

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self.text, self.at = pieces, "", 0
        self.found: str | None = None  # the marker that ended the last `until`
        self.exhausted = False  # it has looked for a piece beyond the last

    def until(self, markers: Sequence[str]) -> Iterator[str]:
        """The text before the first marker, which is read too. What may be the start of one is held back."""
        longest = max(map(len, markers), default=0)
        while True:
            held = self.text[self.at :]
            if hits := [(start + len(marker), start) for marker in markers if (start := held.find(marker)) >= 0]:
                stop, start = min(hits)  # the first to be complete
                self.at += stop
                yield from filter(None, [held[:start]])
                self.found = held[start:stop]
                return
            starts = range(max(len(held) - longest, 0), len(held))
            safe = next((start for start in starts if any(m.startswith(held[start:]) for m in markers)), len(held))
            self.at += safe
            yield from filter(None, [held[:safe]])
            if not self._fetch():
                self.at, self.found = len(self.text), None
                yield from filter(None, [held[safe:]])
                return

    def take(self, *markers: str, after: str = SPACE) -> str | None:
        """Read the marker that comes next, after any of those characters. If there is none, nothing is read."""
        start = self.at
        self.skip(after)
        while not (found := next((marker for marker in markers if self.text.startswith(marker, self.at)), None)):
            held = self.text[self.at : self.at + max(map(len, markers), default=0)]
            if not any(marker.startswith(held) for marker in markers) or not self._fetch():
                self.at = start
                return None
        self.at += len(found)
        return found

    def sees(self, *markers: str, after: str = SPACE) -> bool:
        start, found = self.at, self.take(*markers, after=after)
        self.at = start
        return found is not None

    def at_end(self) -> bool:
        """Is only white space left?"""
        start = self.at
        self.skip(SPACE)
        ended, self.at = not self.peek(), start
        return ended

    def peek(self) -> str:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and self._fetch():
            pass
        return self.text[self.at : self.at + 1]

    def read(self, count: int = 1) -> str:
        """Fewer characters at the end."""
        start = self.at
        while self.at < start + count and self.peek():
            self.at += 1
        return self.text[start : self.at]

    def skip(self, characters: str) -> None:
        while characters and (character := self.peek()) and character in characters:
            self.at += 1

    def _fetch(self) -> bool:
        piece = next(self._pieces, None)
        self.text += piece or ""
        self.exhausted = piece is None
        return piece is not None
