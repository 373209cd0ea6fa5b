"""Prompt lookup: where the text's last words have occurred before, guess that it goes on in the same way."""

from typing import TYPE_CHECKING

import numpy as np

from refimpl.decoding.proposers.proposer import Proposer

if TYPE_CHECKING:
    from refimpl.context import Context

SHORTEST, LONGEST = 3, 12  # tokens that must match, and beyond which a longer match is no better


class Ngram(Proposer):
    def propose(self, context: "Context", seed: int, n: int) -> list[int]:
        text = np.array([*context.tokens, seed])
        ends, matched = np.arange(len(text) - 1), 0  # where earlier phrases that match so far end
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
