"""Prompt lookup: where the text's last words have occurred before, guess that it goes on in the same way."""

from array import array
from collections import defaultdict
from weakref import WeakKeyDictionary

import numpy as np

from refimpl.decoding.speculation.proposers.bookmark import Bookmark
from refimpl.decoding.speculation.proposers.proposer import ContextView, Proposer
from refimpl.sequence import Sequence

SHORTEST, LONGEST = 3, 12  # tokens: the shortest match that counts, and the longest that is looked for
BUCKETS, CANDIDATES = 1 << 16, 4096  # of the hash table; and how many of a bucket's latest phrases are compared


class Ngram(Proposer):
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, PhraseIndex] = WeakKeyDictionary()

    def propose(self, context: ContextView, root: int, n: int) -> list[int]:
        index = self._indexes.setdefault(context.sequence, PhraseIndex())
        index.follow(context.sequence, root)
        text, ends, matched = np.asarray(index.text), index.earlier_ends(), 0  # of the phrases that match so far
        while matched < min(LONGEST, len(text)):
            longer = ends[ends >= matched]
            longer = longer[text[longer - matched] == text[-1 - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched < SHORTEST:
            return []
        n = min(n, 2 ** (matched - SHORTEST))  # a short match is often chance, and a wrong guess is not free
        return np.resize(text[ends[-1] + 1 :][:n], n).tolist()  # a match that reaches the end repeats from there


class PhraseIndex:
    """A text, and a hash table of where each phrase of SHORTEST tokens ends in it."""

    def __init__(self) -> None:
        self.text, self._bookmark = array("i"), Bookmark()
        self._ends: defaultdict[int, array[int]] = defaultdict(lambda: array("i"))

    def follow(self, sequence: Sequence, root: int) -> None:
        """Update the index to the sequence's text followed by `root`."""
        kept = self._bookmark.unchanged(sequence, self.text)
        while len(self.text) > kept:
            self._last_bucket().pop()
            self.text.pop()
        for token in [*sequence.tokens[kept:], root]:
            self.text.append(token)
            self._last_bucket().append(len(self.text) - 1)

    def earlier_ends(self) -> np.ndarray:
        """The end positions of earlier 3-token phrases with the same hash as the latest one."""
        return np.array(self._last_bucket()[-1 - CANDIDATES : -1], int)

    def _last_bucket(self) -> "array[int]":
        return self._ends[hash(tuple(self.text[-SHORTEST:])) % BUCKETS]
