"""A solution to the exercise of models lesson 4."""

import numpy as np

from refimpl.course.model_exercises import check_delta_rule
from refimpl.ops.activations import sigmoid, softplus


def unit(x):
    return x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


def delta_rule(q, k, v, a, b, a_log, dt_bias, state):
    (tokens, heads, _), (_, key_heads, key_size) = v.shape, k.shape
    q, k = unit(q) / np.sqrt(key_size), unit(k)
    decay, beta = np.exp(-np.exp(a_log) * softplus(a + dt_bias)), sigmoid(b)  # each [T, H]

    out, memory = np.empty_like(v), state.copy()
    for t in range(tokens):
        for h in range(heads):
            g = h // (heads // key_heads)
            memory[h] *= decay[t, h]
            memory[h] += np.outer(k[t, g], beta[t, h] * (v[t, h] - k[t, g] @ memory[h]))
            out[t, h] = q[t, g] @ memory[h]
    return out, memory


print(check_delta_rule(delta_rule))
