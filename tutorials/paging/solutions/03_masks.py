"""A solution to the exercise of paging lesson 3."""

import numpy as np

from refimpl.course.exercises import check_masked_attention


def my_attention(query, position, keys, values, held, scale):
    slots = np.flatnonzero((held >= 0) & (held <= position))
    scores = scale * keys[slots] @ query
    weights = np.exp(scores - scores.max())
    return weights @ values[slots] / weights.sum()


print(check_masked_attention(my_attention))
