"""A solution to the exercise of models lesson 9."""

import numpy as np

from refimpl.course.family_exercises import check_mixture
from refimpl.ops.activations import sigmoid, silu


def mixture(x, w, top_k, routed_scale):
    def mlp(name):
        gate, up = w[f"{name}.gate_proj.weight"] @ x, w[f"{name}.up_proj.weight"] @ x
        return w[f"{name}.down_proj.weight"] @ (silu(gate) * up)

    scores = sigmoid(w["gate.weight"] @ x)
    chosen = np.argsort(-(scores + w["experts.e_score_correction_bias"]))[:top_k]
    routed = sum(scores[n] * mlp(f"experts.{n}") for n in chosen) / scores[chosen].sum()
    return routed_scale * routed + mlp("shared_expert")


print(check_mixture(mixture))
