"""`qk`: does the latest query point the same way as a chunk's mean key?

It is cheap, as each chunk's keys are read once. But queries and keys are compared after RoPE, so on a model
that turns the whole head it mostly measures how recent a chunk is.
"""

import numpy as np

from refimpl.policies.policy import Evidence, Policy

SUMMARIES_AT_ONCE = 256  # on the device; the rest stay on the host, where growing is allowed


class QK(Policy):
    def __init__(self) -> None:
        self.summaries: dict[int, np.ndarray] = {}  # of each chunk: [L, G, D]

    def scores(self, evidence: Evidence) -> np.ndarray:
        self._summarise_new_chunks(evidence)
        device, query = evidence.device, evidence.queries[:, -1]
        scores = []
        for first in range(0, len(evidence.candidates), SUMMARIES_AT_ONCE):
            chunks = evidence.candidates[first : first + SUMMARIES_AT_ONCE]
            summaries = device.upload(np.stack([self.summaries[chunk] for chunk in chunks]))
            scores.append(device.download(evidence.ops.qk_scores(query, summaries)))
        return evidence.spread(np.concatenate(scores))

    def _summarise_new_chunks(self, evidence: Evidence) -> None:
        new = [chunk for chunk in evidence.candidates if chunk not in self.summaries]
        for chunks, layers in evidence.stored_keys(new):
            means = np.stack([evidence.device.download(evidence.ops.key_means(keys)) for keys in layers], axis=1)
            self.summaries |= zip(chunks, means, strict=True)

    def reset(self) -> None:
        self.summaries = {}

    def state(self) -> dict[str, np.ndarray]:
        return {"chunks": np.array(list(self.summaries), np.int32), "means": np.array(list(self.summaries.values()))}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.summaries = dict(zip(state["chunks"].tolist(), state["means"], strict=True))
