"""What a policy is, and what it gets to look at."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refimpl.errors import KVFlashError
from refimpl.models.tokenizer import Tokenizer
from refimpl.ops.types import Array
from refimpl.paging.staging import Staged
from refimpl.policies.plain import decoded, positions_in, without_rope
from refimpl.sequence import Sequence


class Evidence:
    """A read-only view of the run at one reselect."""

    def __init__(self, sequence: Sequence, queries: Array, upcoming: list[int]) -> None:
        self._sequence = sequence
        self.model, self.settings = sequence.model, sequence.settings
        self.vocab_size = sequence.model.vocab_size
        self.device = sequence.device
        self.ops: Any = sequence.device.ops
        self.paged = sequence.cache.paged  # the paged layers' heads and RoPE frequencies

        self.chunks = sequence.table.chunks  # how many scores are wanted
        self.candidates = sequence.table.unprotected()  # the chunks whose scores count; all are complete
        self.upcoming = upcoming  # in a lookahead, the tokens that are about to be fed
        self.queries = queries  # the latest, after RoPE, on the device: [L, W, H, D]

    @property
    def tokens(self) -> list[int]:
        return list(self._sequence.tokens)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.model.tokenizer

    @property
    def query_positions(self) -> np.ndarray:
        """int32 [W]."""
        end = len(self.tokens) + len(self.upcoming)
        return np.arange(end - self.queries.shape[1], end, dtype=np.int32)

    def stored_keys(self, chunks: list[int]) -> Iterator[Staged]:
        """The keys of any chunks, on the device as they are stored, a few chunks at a time."""
        return self._sequence.cache.staging.keys_of(chunks)

    def plain_keys(self, chunks: list[int], rope: bool = True) -> np.ndarray:
        """The keys of complete chunks, on the host: float32 [L, N, C, G, D]. `rope=False` undoes RoPE."""
        chunks, chunk, heads = [int(number) for number in chunks], self.settings.chunk, self.paged.heads
        complete = range(len(self.tokens) // chunk)
        if wrong := [number for number in chunks if number not in complete]:
            raise KVFlashError(f"a policy asked for the keys of chunk {wrong[0]}, and {len(complete)} are complete")
        layers = len(self.queries)
        keys, done = np.empty((len(chunks), chunk, layers, heads.kv_heads, heads.size), np.float32), 0
        for batch, _, stored in self.stored_keys(chunks):
            k = decoded(self.device, stored)
            if not rope:
                k = without_rope(self.device, self.paged, k, positions_in(batch, chunk))
            self.device.download(k, keys[done : done + len(batch)].reshape(k.shape))
            done += len(batch)
        return np.moveaxis(keys, 2, 0)

    def plain_queries(self, rope: bool = True) -> np.ndarray:
        """The latest queries, on the host: float32 [L, W, H, D]. `rope=False` undoes RoPE."""
        layers = self.queries
        if not rope:
            layers = [without_rope(self.device, self.paged, q, self.query_positions) for q in layers]
        return np.stack([self.device.download(q) for q in layers])

    def spread(self, candidate_scores: ArrayLike) -> np.ndarray:
        """One score per candidate -> one per chunk [N], with NaN for the protected chunks."""
        scores = np.full(self.chunks, np.nan)
        scores[self.candidates] = candidate_scores
        return scores


class Policy:
    """Only `scores` has to be written."""

    scoring = True  # False promises that `scores` gives None, which saves the lookahead's probe

    def scores(self, evidence: Evidence) -> ArrayLike | None:
        """One score per chunk [N], higher to keep; NaN for "cannot tell". None leaves residency as it is."""
        raise NotImplementedError

    def interval(self, length: int) -> int:
        """Generated tokens between reselects, at this context length. Less than `tau` counts as `tau`."""
        return 0

    def reset(self) -> None:
        """Forget the text."""

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens. Forgetting everything will do, if `scores` can catch up."""
        self.reset()

    def state(self) -> dict[str, np.ndarray]:
        """What a snapshot must keep."""
        return {}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Take back what `state` gave."""
