"""A solution to the exercise of models lesson 7."""

import numpy as np

from refimpl.course.family_exercises import check_gated_attention
from refimpl.ops.activations import sigmoid


def norm(x, weight):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-3) * (1 + weight)


def gated_attention(x, w, turn, attend):
    q, gates = (w["q_proj.weight"] @ x).reshape(6, 2, 32).swapaxes(0, 1)
    k, v = (w["k_proj.weight"] @ x).reshape(2, 32), (w["v_proj.weight"] @ x).reshape(2, 32)
    mixed = attend(turn(norm(q, w["q_norm.weight"])), turn(norm(k, w["k_norm.weight"])), v)
    return w["o_proj.weight"] @ (mixed * sigmoid(gates)).ravel()


print(check_gated_attention(gated_attention))
