"""Gated DeltaNet's recurrent memory. `plain.py` serves every size, and `staged.py` the usual ones, faster.

`chunked.py` is faster still on a wide batch, but rounds to float16, so only `precise=False` runs it.
"""

from types import ModuleType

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
    return by_first_of([staged], (q, k, v, a, b, a_log, dt_bias, state), new_state)


def by_first_of(kernels: list[ModuleType], arguments: tuple[Array, ...], new_state: Array) -> Array:
    """The rule by the first of these that serves the call, or else by the plain one."""
    inputs = checked_inputs(*arguments)
    expect("new_state", new_state, inputs.state.shape)
    out = empty(*inputs.v.shape)
    next((kernel for kernel in kernels if kernel.serves(inputs)), plain).run(inputs, new_state, out)
    return out
