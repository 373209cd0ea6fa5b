"""What a policy is, and what it gets to look at."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.device import CpuDevice
from refimpl.ops.rotation import rotate
from refimpl.ops.rows import get_rows
from refimpl.ops.types import Array
from refimpl.paging.pager_state import chunk_bytes
from refimpl.paging.pool import Pool
from refimpl.paging.staging import Staged
from refimpl.policies.plain import decoded, positions_in, turned
from refimpl.sequence import Sequence
from refimpl.support.errors import KVFlashError


class Evidence:
    """What a policy may read at one reselect: the text, the latest queries and any chunk's keys."""

    def __init__(self, sequence: Sequence, queries: Array, upcoming: list[int]) -> None:
        self._sequence = sequence
        self.model, self.settings = sequence.model, sequence.settings
        self.vocab_size = sequence.model.vocab_size
        self.device = sequence.device
        self.ops = sequence.device.ops
        self.paged = sequence.cache.paged  # the paged layers' heads, and the first one's RoPE frequencies
        self.frequencies = sequence.cache.frequencies  # each paged layer's: [L, P]
        self.shares = sequence.shares  # of recent attention, for the first so many chunks; see `every_pass`

        self.chunks = sequence.table.chunks  # how many scores are wanted
        self.candidates = sequence.table.unprotected()  # the chunks whose scores count; all are complete
        # The last reselect's scores, for the chunks that are still resident:
        self.last_scores = {c: score for c, score in sequence.table.scores.items() if c in sequence.table.block_of}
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
        chunks = self._complete(chunks)
        keys, done = self._empty_rows(len(chunks)), 0
        for group, _, stored in self.stored_keys(chunks):
            k = decoded(self.device, stored)
            if not rope:
                k = turned(self.device, self.frequencies, k, -positions_in(group, self.settings.chunk))
            self.device.download(k, keys[done : done + len(group)].reshape(k.shape))
            done += len(group)
        return np.moveaxis(keys, 2, 0)

    def plain_values(self, chunks: list[int]) -> np.ndarray:
        """The values of complete chunks, on the host: float32 [L, N, C, G, D]."""
        chunks, pager = self._complete(chunks), self._sequence.pager
        values = self._empty_rows(len(chunks))
        block = Pool(CpuDevice(), 1, len(self.queries), self.paged.heads, self.settings.chunk, self.settings.format)
        for row, chunk in zip(values, chunks, strict=True):
            block.memory[0] = chunk_bytes(pager, chunk)
            row[:] = np.stack([get_rows(layer, np.zeros(1, np.int32)) for layer in block.values], axis=1)
        return np.moveaxis(rotate(values, self.settings.format.value_rotation, inverse=True), 2, 0)

    def plain_queries(self, rope: bool = True) -> np.ndarray:
        """The latest queries, on the host: float32 [L, W, H, D]. `rope=False` undoes RoPE."""
        layers = self.queries
        if not rope:
            layers = [
                turned(self.device, own[None], q, -self.query_positions)
                for own, q in zip(self.frequencies, layers, strict=True)
            ]
        return np.stack([self.device.download(q) for q in layers])

    def spread(self, candidate_scores: ArrayLike) -> np.ndarray:
        """One score per candidate -> one per chunk [N], with NaN for the protected chunks."""
        scores = np.full(self.chunks, np.nan)
        scores[self.candidates] = candidate_scores
        return scores

    def keeping_last_turn(self, scores: np.ndarray) -> np.ndarray:
        """Scores [N], changed so that in a lookahead half of the free blocks keep the last reselect's best chunks.

        A follow-up such as "And why?" does not name what it is about. So the old best is raised to just below the new
        best, the old second to just below the new second, and so on.
        """
        if not self.upcoming:
            return scores
        places = (self.settings.blocks - (self.chunks - len(self.candidates))) // 2
        known = [chunk for chunk in self.candidates if not np.isnan(self.last_scores.get(chunk, np.nan))]
        old_best = sorted(known, key=self.last_scores.__getitem__, reverse=True)[:places]
        new_best = -np.sort(-scores[self.candidates])[: len(old_best)]
        raised = scores.copy()
        raised[old_best] = np.fmax(scores[old_best], np.nextafter(new_best, -np.inf))
        return raised

    def _complete(self, chunks: list[int]) -> list[int]:
        chunks, complete = [int(number) for number in chunks], range(len(self.tokens) // self.settings.chunk)
        if wrong := [number for number in chunks if number not in complete]:
            raise KVFlashError(f"a policy asked for the rows of chunk {wrong[0]}, and {len(complete)} are complete")
        return chunks

    def _empty_rows(self, chunks: int) -> np.ndarray:
        """[N, C, L, G, D]."""
        heads = self.paged.heads
        return np.empty((chunks, self.settings.chunk, len(self.queries), heads.kv_heads, heads.size), np.float32)


class Policy:
    """An eviction policy: it scores chunks, and the best stay in the pool. Only `scores` has to be written."""

    scoring = True  # False promises that `scores` gives None, which saves the lookahead's probe
    every_pass = False  # True, in exact mode: measure `evidence.shares`, and reselect before each pass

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
        """Load what `state` returned."""
