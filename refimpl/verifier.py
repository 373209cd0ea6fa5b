"""Running a token and the guesses after it through a model, in one pass."""

from collections.abc import Callable
from functools import partial

from refimpl.models.model import Model
from refimpl.ops.types import Array
from refimpl.paging.cache import ModelCache
from refimpl.paging.guesses import Call, ChainCache, TreeCache, Verified
from refimpl.token_tree import TokenTree


def _forward(model: Model, cache: ChainCache | TreeCache) -> tuple[Array, list[Call]]:
    """The logits after every node [T, V], and the calls to make again for the path that is kept."""
    cache.calls = []
    return model.logits(model.forward(cache.ids, cache)), cache.calls


class Verifier:
    """The forward pass is the ordinary one. Only the cache that it is handed differs."""

    def __init__(self, model: Model, cache: ModelCache, tree_nodes: int) -> None:
        self._model, self._cache = model, cache
        self._chain = ChainCache(cache)
        self._tree = TreeCache(cache, model.layout, tree_nodes) if tree_nodes > 1 else None
        self._passes: dict[tuple[bool, int], Callable[[], tuple[Array, list[Call]]]] = {}  # a CUDA graph per shape

    def run(self, start: int, tree: TokenTree) -> Verified:
        """The root is at position `start`, whose chunk is open."""
        cache = self._chain if tree.is_chain else self._tree
        if cache is None:
            raise ValueError("this sequence was made with no scratch rows for a tree")
        cache.show_batch(start, tree)
        shape = tree.is_chain, len(tree.tokens)
        if shape not in self._passes:
            self._passes[shape] = self._model.device.replayable(partial(_forward, self._model, cache))
        return Verified(self._cache, start, tree, *self._passes[shape]())
