"""`scan`: let the latest queries attend to every chunk as if all were equally far away, and see where they look."""

import numpy as np

from refimpl.ops.types import Array
from refimpl.policies.host_rows import in_groups, with_room
from refimpl.policies.plain import alike_layers, turned
from refimpl.policies.policy import Evidence, Policy

DISTANCE = 2048  # positions from each chunk's start to the queries
SHARPNESS = 8  # the power that lets a few sharp retrieval heads outvote the many diffuse ones
RUN_ON = 0.9  # an answer often runs into the next chunk, which therefore inherits this much
FADING = 0.8  # a phrase's weight, per later phrase: an early one is likelier to be document than question
TINY = np.finfo(np.float64).tiny


def best_phrase(votes: np.ndarray) -> np.ndarray:
    """Combine votes [phrases, N], the latest phrase first, into one for each chunk [N]. One phrase's are unchanged.

    In a long question with instructions, only one phrase says what is wanted. Averaging would drown it, as some chunks
    draw a little attention from every phrase. So a vote counts by how much it stands out among that chunk's votes.
    """
    votes = votes * (votes / np.maximum(votes.sum(axis=0), TINY)) ** 2
    totals = np.maximum(votes.sum(axis=1), TINY)
    weights = np.sqrt(totals[0] / totals) * FADING ** np.arange(len(votes))  # sqrt partly evens out their totals
    return (votes * weights[:, None]).max(axis=0)


class Scan(Policy):
    def __init__(self) -> None:
        self._scratch = np.empty(0, np.float32)  # pinned host memory, kept between reselects as it is slow to allocate

    def interval(self, length: int) -> int:
        return length // 1024  # a scan reads every key, so its cost per token stays flat only if it gets rarer

    def scores(self, evidence: Evidence) -> np.ndarray:
        """Scan a *phrase* of `settings.recent` queries at a time, so the scratch does not grow with the question."""
        count, size = evidence.queries.shape[1], evidence.settings.recent
        phrases = [slice(max(stop - size, 0), stop) for stop in range(count, 0, -size)]
        by_phrase = [self._votes(evidence, part) * ((part.stop - part.start) / min(size, count)) for part in phrases]
        votes = np.zeros(evidence.chunks)
        votes[evidence.candidates] = best_phrase(np.array(by_phrase))
        return evidence.keeping_last_turn(np.maximum(votes, RUN_ON * np.concatenate([[0], votes[:-1]])))

    def _votes(self, evidence: Evidence, part: slice) -> np.ndarray:
        """One phrase's votes [N]. It takes two passes, as a chunk's share is known only once all have been seen."""
        device, (log_mass, log_totals) = evidence.device, self._attend(evidence, part)
        log_votes = [
            device.download(evidence.ops.scan_votes(group, log_totals, SHARPNESS))
            for group in in_groups(device, log_mass)
        ]
        return np.exp(np.concatenate(log_votes), dtype=np.float64)

    def _attend(self, evidence: Evidence, part: slice) -> tuple[np.ndarray, Array]:
        """The log of the attention that each query head would pay to each candidate [N, W, L * H], and to all.

        Only the distance between a query and a key matters to RoPE. So the queries are turned to position
        DISTANCE once, and `scan_chunks` turns each chunk back to position 0.
        """
        device, ops, (layers, recent, heads, size) = evidence.device, evidence.ops, evidence.queries[:, part].shape
        q = evidence.queries[:, part].swapaxes(0, 1).reshape(recent, layers * heads, size)  # laid out like the keys
        q = turned(device, evidence.frequencies, q, DISTANCE - evidence.query_positions[part])
        kv_heads, scale = evidence.paged.heads.kv_heads, evidence.paged.heads.scale
        runs = [  # of layers with the same RoPE. In most models there is one
            (q[:, run.start * heads // kv_heads : run.stop * heads // kv_heads], run, device.upload(own))
            for run, own in alike_layers(evidence.frequencies, kv_heads)
        ]

        self._scratch = with_room(self._scratch, evidence, (evidence.settings.recent, layers * heads))
        log_mass = np.ndarray((len(evidence.candidates), recent, layers * heads), np.float32, self._scratch)
        log_totals, done = device.upload(np.full(log_mass.shape[1:], -np.inf, np.float32)), 0
        for chunks, starts, keys in evidence.stored_keys(evidence.candidates):
            masses = [ops.scan_chunks(own_q, keys.of_heads(run), starts, own, scale) for own_q, run, own in runs]
            mass = masses[0] if len(runs) == 1 else np.concatenate(masses, axis=2)
            log_totals = ops.scan_totals(mass, log_totals)
            device.download(mass, log_mass[done : done + len(chunks)])
            done += len(chunks)
        return log_mass, log_totals
