"""A solution to the exercise of models lesson 1."""

import numpy as np

from refimpl.course.model_exercises import check_attention


def attention(q, keys, values, scale):
    group, out = len(q) // keys.shape[1], np.empty_like(q)
    for head, query in enumerate(q):
        scores = scale * keys[:, head // group] @ query  # [S]
        weights = np.exp(scores - scores.max())
        out[head] = weights @ values[:, head // group] / weights.sum()
    return out


print(check_attention(attention))
