"""Gated DeltaNet's recurrent memory. `plain.py` serves every size, and `staged.py` the usual ones, faster."""

from cuda_kernels.checks import expect
from cuda_kernels.ops.delta import plain, staged
from cuda_kernels.ops.delta.inputs import checked_inputs
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    new_state: Array,
) -> Array:
    """q and k [T, G, Dk], v [T, H, Dv], a and b [T, H], a_log and dt_bias [H], states [H, Dk, Dv] -> [T, H, Dv]."""
    inputs = checked_inputs(q, k, v, a, b, a_log, dt_bias, state)
    expect("new_state", new_state, state.shape)
    out = empty(*v.shape)
    (staged if staged.serves(inputs) else plain).run(inputs, new_state, out)
    return out
