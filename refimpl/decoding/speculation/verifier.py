"""Running a token and the guesses after it through a model in one pass, and keeping the right ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from refimpl.cache.shares import faded
from refimpl.decoding.speculation.guess_caches import Call, ChainCache, TreeCache, repeat_calls
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.models.model import Model
from refimpl.ops.types import Array
from refimpl.sequence import Sequence
from refimpl.support.interrupts import uninterrupted


def _forward(model: Model, cache: ChainCache | TreeCache) -> tuple[Array, list[Call]]:
    """The logits after every node [T, V], and the calls to make again for the path that is kept."""
    cache.calls = []
    return model.logits(model.forward(cache.ids, cache)), cache.calls


def _repeat(cache: ChainCache | TreeCache, rows: slice | Array) -> None:
    repeat_calls(cache.calls, rows)


class Verifier:
    """Verifies guesses, and adds the accepted ones to a sequence. It runs the ordinary forward pass on another cache.

    Between `verify` and `forget` it holds the tree, and the path through it that has been accepted so far.
    """

    def __init__(self, sequence: Sequence, tree_nodes: int = 1) -> None:
        self._sequence, self._model, self._cache = sequence, sequence.model, sequence.cache
        self._chain_cache = ChainCache(self._cache)
        self._tree_cache = TreeCache(self._cache, self._model.layout, tree_nodes) if tree_nodes > 1 else None
        self._replayable: dict[tuple[object, ...], Callable[[], Any]] = {}
        self.forget()

    def forget(self) -> None:
        self._path: list[int] = []
        self._settled = 0  # how many nodes of the path the cache reflects

    def verify(self, tree: TokenTree) -> None:
        """Run a token and guesses after it in one pass, but keep only that token. `accept` may add more.

        A chain must end in the token's chunk. A tree may go further: a chunk opens only once a guess in it is accepted.
        """
        cache = self._chain_cache if tree.is_chain else self._tree_cache
        if cache is None:
            raise ValueError("this verifier was made with no scratch rows for a tree")
        self.drop_guesses()
        with self._sequence.atomic_batch(1):
            self._start, self._tree, self._guess_cache = len(self._sequence.tokens), tree, cache
            self._sequence.pager.append(1)
            cache.show_batch(self._start, tree)
            self._shape = "chain" if tree.is_chain else "tree", len(tree.tokens), self._cache.streams
            self._logits, cache.calls = self._replay(self._shape, partial(_forward, self._model, cache))
            self._shares = self._sequence.measured_shares()
            self._keep(0)

    def node_for(self, token: int) -> int | None:
        return self._tree.child(self._path[-1], token) if self._path else None

    def accept(self, token: int) -> bool:
        """If the last `verify` guessed this token, add it with no further pass."""
        if (node := self.node_for(token)) is not None:
            if self._sequence.table.opens_chunk(1):  # the chunk that this evicts must have all its rows
                self.settle()
            self._keep(node)
        return node is not None

    def settle(self) -> None:
        """Write the accepted tokens to the real cache. This is put off until needed, so that a round does it once."""
        while nodes := self._path[self._settled :]:
            size, guesses = len(self._tree.tokens), self._guess_cache
            if isinstance(guesses, TreeCache):  # each length is a graph of its own on a GPU, so only powers of two
                nodes = nodes[: 1 << len(nodes).bit_length() - 1]
            with uninterrupted():
                if guesses.calls and len(nodes) < size:  # a chain that is accepted whole has done it all
                    self._repeat_for(nodes)
                self._cache.recurrent.commit()
                self._settled += len(nodes)

    def _repeat_for(self, nodes: list[int]) -> None:
        guesses = self._guess_cache
        self._cache.show_batch(self._start + self._settled, [self._tree.tokens[node] for node in nodes])
        if isinstance(guesses, TreeCache):
            self._replay(("keep a path", *self._shape, len(nodes)), partial(_repeat, guesses, guesses.show_path(nodes)))
        else:
            self._replay(("keep", *self._shape, *nodes), partial(_repeat, guesses, slice(nodes[0], nodes[-1] + 1)))

    def drop_guesses(self) -> None:
        self.settle()
        self.forget()

    def _keep(self, node: int) -> None:
        sequence, logits = self._sequence, self._logits[node].copy()  # the next pass writes the same place
        with uninterrupted():
            sequence.pager.append(len(sequence.tokens) + 1 - sequence.table.length)  # the root has its place already
            self._path.append(node)
            sequence.tokens.append(self._tree.tokens[node])
            if self._shares is not None:
                sequence.shares = faded(sequence.shares, self._shares[node : node + 1])
            sequence.logits = logits

    def _replay(self, shape: tuple[object, ...], work: Callable[[], Any]) -> Any:
        """On a GPU, work of one shape becomes one CUDA graph."""
        if shape not in self._replayable:
            self._replayable[shape] = self._model.device.replayable(work)
        return self._replayable[shape]()
