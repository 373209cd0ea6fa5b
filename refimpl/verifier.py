"""Running a token and the guesses after it through a model in one pass, and keeping the right ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refimpl.models.model import Model
from refimpl.ops.types import Array
from refimpl.paging.cache import ModelCache
from refimpl.paging.guesses import Call, ChainCache, TreeCache, repeat_calls
from refimpl.token_tree import TokenTree


def _forward(model: Model, cache: ChainCache | TreeCache) -> tuple[Array, list[Call]]:
    """The logits after every node [T, V], and the calls to make again for the path that is kept."""
    cache.calls = []
    return model.logits(model.forward(cache.ids, cache)), cache.calls


def _repeat_for_chain(cache: ChainCache, rows: slice) -> None:
    repeat_calls(cache.calls, rows)


class Verifier:
    """The forward pass is the ordinary one. Only the cache that it is handed differs.

    Between `run` and `forget` it holds the tree, and the path through it that has been accepted so far.
    """

    def __init__(self, model: Model, cache: ModelCache, tree_nodes: int) -> None:
        self._model, self._cache = model, cache
        self._chain_cache = ChainCache(cache)
        self._tree_cache = TreeCache(cache, model.layout, tree_nodes) if tree_nodes > 1 else None
        self._replayable: dict[tuple[object, ...], Callable[[], Any]] = {}
        self.forget()

    def forget(self) -> None:
        self._path: list[int] = []
        self._settled = 0  # how many nodes of the path the cache reflects

    def run(self, start: int, tree: TokenTree) -> None:
        """The root is at position `start`, whose chunk is open. No node is accepted yet, not even the root."""
        cache = self._chain_cache if tree.is_chain else self._tree_cache
        if cache is None:
            raise ValueError("this sequence was made with no scratch rows for a tree")
        cache.show_batch(start, tree)
        shape = "chain" if tree.is_chain else "tree", len(tree.tokens)
        self._logits, cache.calls = self._replay(shape, partial(_forward, self._model, cache))
        self._start, self._tree, self._calls = start, tree, cache.calls

    def node_for(self, token: int) -> int | None:
        """The node that continues the path with this token, if it was guessed."""
        return self._tree.child(self._path[-1], token) if self._path else None

    def logits_after(self, node: int) -> Array:
        """[V], in a copy that outlasts the next pass."""
        return self._logits[node].copy()

    def accept(self, node: int) -> None:
        self._path.append(node)

    def settle(self) -> None:
        """Bring the cache up to the end of the path. It is put off until needed, so that a round does it once."""
        nodes = self._path[self._settled :]
        if not nodes:
            return
        size = len(self._tree.tokens)
        if self._calls and len(nodes) < size:  # a chain that is accepted whole has done it all
            self._cache.show_batch(self._start + self._settled, [self._tree.tokens[node] for node in nodes])
            if self._tree.is_chain:
                rows = slice(nodes[0], nodes[-1] + 1)
                self._replay(("keep", size, *nodes), partial(_repeat_for_chain, self._chain_cache, rows))
            else:
                repeat_calls(self._calls, self._cache.device.upload(np.array(nodes)))
        self._cache.recurrent.commit()
        self._settled = len(self._path)

    def _replay(self, shape: tuple[object, ...], work: Callable[[], Any]) -> Any:
        """On a GPU, work of one shape becomes one CUDA graph."""
        if shape not in self._replayable:
            self._replayable[shape] = self._model.device.replayable(work)
        return self._replayable[shape]()
