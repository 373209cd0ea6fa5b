"""A solution to the exercise of capstone lesson 1."""

import numpy as np

from refimpl.course.capstone_exercise import check_engine
from refimpl.course.engine_frame import Frame


def partial_attention(q, keys, values, scale):
    """Attention over one piece [H, D], and the logarithm of its mass [H, 1]."""
    keys, values = (rows.repeat(len(q) // rows.shape[1], axis=1) for rows in (keys, values))  # [rows, H, D]
    scores = scale * np.einsum("hd,shd->hs", q, keys)
    log_mass = np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return np.einsum("hs,shd->hd", np.exp(scores - log_mass), values), log_mass


class MyEngine(Frame):
    def page_out(self, chunk):
        self.host[chunk] = self.pool[self.block_of.pop(chunk)].copy()

    def page_in(self, chunk):
        block = self.block_of[chunk] = self.free_block()
        self.pool[block] = self.host[chunk]

    def attend_to(self, q, pieces, scale):
        mixed, log_mass = 0, -np.inf
        for keys, values in pieces:
            own, own_log_mass = partial_attention(q, keys, values, scale)
            both = np.logaddexp(log_mass, own_log_mass)
            mixed, log_mass = np.exp(log_mass - both) * mixed + np.exp(own_log_mass - both) * own, both
        return mixed

    def score(self, q, pieces, scale):
        log_masses = np.hstack([partial_attention(q, keys, values, scale)[1] for keys, values in pieces])  # [H, pieces]
        shares = np.exp(log_masses - np.logaddexp.reduce(log_masses, axis=1, keepdims=True))
        return shares.max(axis=0)


print(check_engine(MyEngine))
