"""A solution to the exercise of paging lesson 8."""

import numpy as np

from refimpl import Policy
from refimpl.course.exercises import check_policy


class ScaledSignBits(Policy):
    def __init__(self):
        self.index = {}

    def reset(self):
        self.index = {}

    def summarise(self, keys):
        return np.packbits(keys > 0, axis=1), np.abs(keys).mean(axis=1, keepdims=True).astype(np.float16)

    def guess_keys(self, summary):
        signs, scales = summary
        return (2.0 * np.unpackbits(signs, axis=1) - 1) * scales

    def scores(self, evidence):
        """As in the lesson."""
        new = [chunk for chunk in evidence.candidates if chunk not in self.index]
        for chunk, keys in zip(new, evidence.plain_keys(new, rope=False)[0], strict=True):
            self.index[chunk] = self.summarise(keys[:, 0])
        query = evidence.plain_queries(rope=False)[0, -1, 0]
        return evidence.spread([(self.guess_keys(self.index[chunk]) @ query).max() for chunk in evidence.candidates])


print(check_policy(ScaledSignBits()))
