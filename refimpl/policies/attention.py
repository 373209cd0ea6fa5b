"""`attention`: keep the chunks that the latest tokens really attended to. Only exact mode can know that.

There the resident chunks change no answer. They are what the pool's drafts read, so a good choice makes drafts last.
"""

import numpy as np

from refimpl.policies.policy import Evidence, Policy

RUN_ON = 0.3  # copying runs on into the next chunk, which therefore scores at least this much of the one before


class Attention(Policy):
    every_pass = True

    def scores(self, evidence: Evidence) -> np.ndarray | None:
        if not evidence.shares.size:
            return None
        shares = np.pad(evidence.shares, (0, evidence.chunks - len(evidence.shares)))
        inherited = RUN_ON * np.concatenate([[0], shares[:-1]])
        inherited[: evidence.settings.sinks + 1] = 0  # a sink's share says nothing of the text after it
        return np.maximum(shares, inherited)
