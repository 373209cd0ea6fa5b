"""A solution to the exercise of paging lesson 4."""

import numpy as np

from refimpl.course.exercises import check_relocation


def my_attention(query, position, keys, values, held, scale):
    slots = np.flatnonzero((held >= 0) & (held <= position))
    slots = slots[np.argsort(held[slots])]  # text order, before any arithmetic
    scores = scale * keys[slots] @ query
    weights = np.exp(scores - scores.max())
    return weights @ values[slots] / weights.sum()


print(check_relocation(my_attention))
