"""A token and the guesses that may follow it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class TokenTree(NamedTuple):
    """A tree of guesses. Node 0, the root, is a token that is already chosen, and parents come before children."""

    tokens: list[int]
    parents: list[int]  # -1 for the root

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "TokenTree":
        return cls(list(tokens), list(range(-1, len(tokens) - 1)))

    @property
    def is_chain(self) -> bool:
        return self == self.chain(self.tokens)

    def child(self, node: int, token: int) -> int | None:
        return next((i for i, parent in enumerate(self.parents) if parent == node and self.tokens[i] == token), None)

    def paths(self) -> np.ndarray:
        """int32 [T, T]: row i lists the nodes from the root down to node i, then -1s."""
        paths = np.full((len(self.tokens),) * 2, -1, np.int32)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                paths[node] = paths[parent]
            paths[node, (paths[node] >= 0).sum()] = node
        return paths
