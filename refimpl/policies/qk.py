"""`qk`: does the latest query point the same way as a chunk's mean key?

It is cheap, as each chunk's keys are read once. But queries and keys are compared after RoPE, so on a model
that turns the whole head it mostly measures how recent a chunk is.
"""

import numpy as np

from refimpl.policies.host_rows import in_groups, with_room
from refimpl.policies.policy import Evidence, Policy


class QK(Policy):
    summaries: np.ndarray  # by chunk: [N, L, G, D]
    summarised: set[int]

    def __init__(self) -> None:
        self.reset()

    def scores(self, evidence: Evidence) -> np.ndarray:
        self._summarise_new_chunks(evidence)
        device, query = evidence.device, evidence.queries[:, -1]
        groups = in_groups(device, self.summaries[: evidence.chunks])
        scores = np.concatenate([device.download(evidence.ops.qk_scores(query, group)) for group in groups])
        return evidence.spread(scores[evidence.candidates])

    def _summarise_new_chunks(self, evidence: Evidence) -> None:
        shape = len(evidence.queries), evidence.paged.heads.kv_heads, evidence.paged.heads.size
        self.summaries = with_room(self.summaries, evidence, shape)
        for chunks, _, keys in evidence.stored_keys([c for c in evidence.candidates if c not in self.summarised]):
            self.summaries[chunks] = evidence.device.download(evidence.ops.key_means(keys)).reshape(-1, *shape)
            self.summarised.update(chunks)

    def reset(self) -> None:
        self.summaries = np.empty(0, np.float32)
        self.summarised = set()

    def state(self) -> dict[str, np.ndarray]:
        chunks = np.array(sorted(self.summarised), np.int32)
        return {"chunks": chunks, "means": self.summaries[chunks]}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.summarised = set(state["chunks"].tolist())
        self.summaries = np.zeros((1 + max(self.summarised, default=-1), *state["means"].shape[1:]), np.float32)
        self.summaries[state["chunks"]] = state["means"]
