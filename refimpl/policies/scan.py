"""`scan`: let the latest queries attend to every chunk as if all were equally far away, and see where they look."""

import numpy as np

from refimpl.ops.types import Array
from refimpl.policies.host_rows import in_pieces, with_room
from refimpl.policies.policy import Evidence, Policy

DISTANCE = 2048  # positions from each chunk's start to the queries
SHARPNESS = 8  # the power that lets a few sharp retrieval heads outvote the many diffuse ones
RUN_ON = 0.9  # an answer often runs into the next chunk, which therefore inherits this much


class Scan(Policy):
    def __init__(self) -> None:
        self._scratch = np.empty(0, np.float32)  # no state: it is kept only because such memory is slow to get

    def interval(self, length: int) -> int:
        return length // 1024  # a scan reads every key, so its cost per token stays flat only if it gets rarer

    def scores(self, evidence: Evidence) -> np.ndarray:
        """Two passes, since a chunk's share of the attention is known only once every chunk has been seen."""
        device, votes = evidence.device, np.zeros(evidence.chunks)
        log_mass, log_totals = self._attend(evidence)
        log_votes = [
            device.download(evidence.ops.scan_votes(piece, log_totals, SHARPNESS))
            for piece in in_pieces(device, log_mass)
        ]
        votes[evidence.candidates] = np.exp(np.concatenate(log_votes), dtype=np.float64)
        return np.maximum(votes, RUN_ON * np.concatenate([[0], votes[:-1]]))

    def _attend(self, evidence: Evidence) -> tuple[np.ndarray, Array]:
        """The log of the attention that each query head would pay to each candidate [N, W, L * H], and to all.

        Only the distance between a query and a key matters to RoPE. So the queries are turned to position
        DISTANCE once, and `scan_chunks` turns each chunk back to position 0.
        """
        device, ops, (layers, recent, heads, size) = evidence.device, evidence.ops, evidence.queries.shape
        frequencies = device.upload(np.array(evidence.paged.frequencies, np.float32))
        q = evidence.queries.swapaxes(0, 1).reshape(recent, layers * heads, size)  # side by side, as the keys are
        q = ops.rope(q, device.upload(DISTANCE - evidence.query_positions), frequencies)

        self._scratch = with_room(self._scratch, evidence, (evidence.settings.lookahead, layers * heads))
        log_mass = np.ndarray((len(evidence.candidates), recent, layers * heads), np.float32, self._scratch)
        log_totals, done = device.upload(np.full(log_mass.shape[1:], -np.inf, np.float32)), 0
        for chunks, starts, keys in evidence.stored_keys(evidence.candidates):
            mass = ops.scan_chunks(q, keys, starts, frequencies, evidence.paged.heads.scale)
            log_totals = ops.scan_totals(mass, log_totals)
            device.download(mass, log_mass[done : done + len(chunks)])
            done += len(chunks)
        return log_mass, log_totals
