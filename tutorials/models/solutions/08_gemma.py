"""A solution to the exercise of models lesson 8."""

import numpy as np

from refimpl.course.family_exercises import check_gemma_layer
from refimpl.ops.activations import gelu


def gemma_layer(h, w, attention):
    def norm(name, x):
        return x / np.sqrt(np.mean(x**2) + 1e-3) * w[f"{name}_layernorm.weight"]

    h = h + norm("post_attention", attention(norm("input", h)))
    x = norm("pre_feedforward", h)
    update = w["mlp.down_proj.weight"] @ (gelu(w["mlp.gate_proj.weight"] @ x) * (w["mlp.up_proj.weight"] @ x))
    h = h + norm("post_feedforward", update)
    return h * w["layer_scalar"]


print(check_gemma_layer(gemma_layer))
