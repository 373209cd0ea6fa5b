"""How far a proposer has read a text, so that it need not go over all of it for every token."""

from collections.abc import Sequence as Ids

from refimpl.checkpoints.tokenizer import shared_length
from refimpl.sequence import Mark, Sequence


class Bookmark:
    """Detects rewinds cheaply: it is an empty mark, which the sequence drops when a rewind or a reset passes it."""

    def __init__(self) -> None:
        self._mark = Mark(0, [], {}, None, {})

    def unchanged(self, sequence: Sequence, read: Ids[int]) -> int:
        """The length of the prefix that `read` still shares with the text. The bookmark then moves to its end."""
        sure = min(self._mark.length, len(read)) if self._mark in sequence.marks else 0
        self._mark = Mark(len(sequence.tokens), [], {}, None, {})
        sequence.marks.add(self._mark)
        return sure + shared_length(read[sure:], sequence.tokens[sure:])
