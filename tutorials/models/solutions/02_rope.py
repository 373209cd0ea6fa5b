"""A solution to the exercise of models lesson 2."""

import numpy as np

from refimpl.course.model_exercises import check_rope


def rope(x, position, frequencies, gain):
    pairs, angles = len(frequencies), position * frequencies
    a, b, out = x[:, :pairs], x[:, pairs : 2 * pairs], x.copy()
    out[:, :pairs] = gain * (a * np.cos(angles) - b * np.sin(angles))
    out[:, pairs : 2 * pairs] = gain * (b * np.cos(angles) + a * np.sin(angles))
    return out


print(check_rope(rope))
