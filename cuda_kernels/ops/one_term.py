"""The ops of `load_model(precise=False)`: a wide batch's activations are rounded to 16 bits for the tensor cores.

That leaves out the second of the two terms in `products/terms.py`, and so half of cuBLAS's work, as PyTorch does.
It also lets the delta rule take its chunked form.
A narrow batch, which waits mostly for its weights, keeps both terms. So guesses are still verified with the precision
of a plain step.
"""

from types import SimpleNamespace

from cuda_kernels import ops as precise
from cuda_kernels.checks import expect, expect_choice
from cuda_kernels.ops.activations import ACTIVATIONS, gate
from cuda_kernels.ops.delta import EXACT_KERNELS, by_first_of, chunked
from cuda_kernels.ops.linear import expect_weight, takes_terms
from cuda_kernels.ops.products.half_range import overflows, within_range
from cuda_kernels.ops.products.rounding import gated_rounded, rounded
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.runtime import backend
from refimpl.ops.types import Activation, Array

NARROW = 257  # tokens: the largest tree of guesses, with its root


def linear(x: Array, weight: Array) -> Array:
    """x [T, in] times weight [out, in], transposed -> [T, out]."""
    return linears(x, weight)[0]


def linears(x: Array, *weights: Array) -> tuple[Array, ...]:
    """x [T, in], weights [out, in] -> each one's [T, out]."""
    if not _serves(x, *weights):
        return precise.linears(x, *weights)
    for weight in weights:
        expect_weight("weight", weight, (None, x.shape[1]))

    def multiply(x: Array) -> list[Array]:
        narrow = rounded(x, weights[0].dtype)
        return [backend().matmul(narrow, weight) for weight in weights]

    return within_range(multiply, x, weights[0])


def gated_mlp(x: Array, gate_proj: Array, up_proj: Array, down_proj: Array, activation: Activation) -> Array:
    """x [T, E], gate_proj and up_proj [F, E], down_proj [E, F] -> [T, E]."""
    if not _serves(x, gate_proj, up_proj, down_proj):
        return precise.gated_mlp(x, gate_proj, up_proj, down_proj, activation)
    expect_weight("up_proj", up_proj, gate_proj.shape)
    expect_weight("down_proj", down_proj, (None, len(gate_proj)))
    expect_choice("activation", activation, ACTIVATIONS)
    up, gates = linears(x, up_proj, gate_proj)
    if overflows(down_proj):
        return linear(gate(up, gates, activation), down_proj)
    return backend().matmul(gated_rounded(up, gates, activation, down_proj.dtype), down_proj)


def delta_rule(
    q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array, new_state: Array
) -> Array:
    """q and k [T, G, Dk], v [T, H, Dv], a and b [T, H], a_log and dt_bias [H], states [H, Dk, Dv] -> [T, H, Dv]."""
    tokens, _, _ = expect("q", q, (None, None, None))
    kernels = [chunked, *EXACT_KERNELS] if tokens > NARROW else EXACT_KERNELS
    return by_first_of(kernels, (q, k, v, a, b, a_log, dt_bias, state), new_state)


def _serves(x: Array, *weights: Array) -> bool:
    tokens, _ = expect("x", x, (None, None))
    if tokens <= NARROW or any(isinstance(weight, PackedMatrix) for weight in weights):
        return False
    return len({weight.dtype for weight in weights}) == 1 and takes_terms(weights[0])


OPS = SimpleNamespace(**{name: getattr(precise, name) for name in precise.__all__})
OPS.linear, OPS.linears, OPS.gated_mlp, OPS.delta_rule = linear, linears, gated_mlp, delta_rule
