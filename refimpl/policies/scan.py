"""`scan`: let the latest queries attend to every chunk as if all were equally far away, and see where they look."""

import numpy as np

from refimpl.policies.policy import Evidence, Policy

DISTANCE = 2048  # positions from each chunk's start to the queries
SHARPNESS = 8  # the power that lets a few sharp retrieval heads outvote the many diffuse ones
RUN_ON = 0.9  # an answer often runs into the next chunk, which therefore inherits this much


class Scan(Policy):
    def interval(self, length: int) -> int:
        return length // 1024  # a scan reads every key, so its cost per token stays flat only if it gets rarer

    def scores(self, evidence: Evidence) -> np.ndarray:
        log_mass = self._log_mass(evidence)
        votes = np.zeros(evidence.chunks)
        for layer in log_mass:
            mass = np.exp(layer - layer.max(axis=0), dtype=np.float64)  # float32 would underflow at this power
            share = mass / mass.sum(axis=0)
            votes[evidence.candidates] += (share**SHARPNESS).mean(axis=(1, 2)) / len(log_mass)
        return np.maximum(votes, RUN_ON * np.concatenate([[0], votes[:-1]]))

    def _log_mass(self, evidence: Evidence) -> np.ndarray:
        """The log of the attention that each query head would pay to each candidate: [L, N, W, H].

        Only the distance between a query and a key matters to RoPE. So the queries are turned to position
        DISTANCE once, and `scan_chunks` turns each chunk back to position 0.
        """
        device, ops = evidence.device, evidence.ops
        frequencies = device.upload(np.array(evidence.paged.frequencies, np.float32))
        turn = device.upload(DISTANCE - evidence.query_positions)
        queries = [ops.rope(layer, turn, frequencies) for layer in evidence.queries]

        batches = []
        for chunks, layers in evidence.stored_keys(evidence.candidates):
            starts = device.upload(np.array(chunks, np.int32) * evidence.settings.chunk)
            masses = [
                ops.scan_chunks(q, keys, starts, frequencies, evidence.paged.heads.scale)
                for q, keys in zip(queries, layers, strict=True)
            ]
            batches.append([device.download(mass) for mass in masses])
        return np.concatenate(batches, axis=1)
