"""Gated DeltaNet's recurrent memory. `plain.py` serves every size, and the others the usual ones, faster.

`one_token.py` decodes and `staged.py` takes a batch. `chunked.py` is faster still on a wide one, but rounds to float16,
so only `precise=False` runs it.
"""

from types import ModuleType

from cuda_kernels.checks import expect
from cuda_kernels.ops.delta import one_token, plain, staged
from cuda_kernels.ops.delta.inputs import checked_inputs
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array

EXACT_KERNELS: list[ModuleType] = [one_token, staged]  # in float32 throughout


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
    return by_first_of(EXACT_KERNELS, (q, k, v, a, b, a_log, dt_bias, state), new_state)


def by_first_of(kernels: list[ModuleType], arguments: tuple[Array, ...], new_state: Array) -> Array:
    """The rule by the first of these that serves the call, or else by the plain one."""
    inputs = checked_inputs(*arguments)
    expect("new_state", new_state, inputs.state.shape)
    out = empty(*inputs.v.shape)
    next((kernel for kernel in kernels if kernel.serves(inputs, new_state)), plain).run(inputs, new_state, out)
    return out
