"""Elementwise functions."""

import math

from cuda_kernels.checks import expect, expect_choice, require
from cuda_kernels.dialect import ONE, ZERO, Kernel, block_index, cuda, device_function, float32, specialised
from cuda_kernels.primitives import fast_exp, fast_reciprocal
from cuda_kernels.runtime import EACH, backend, element, empty, launch_per_element, launch_per_few, load_own, own_column
from refimpl.ops.types import Activation, Array

GELU_SLOPE, GELU_CUBIC = float32(math.sqrt(2 / math.pi)), float32(0.044715)


@device_function
def sigmoid(x: float) -> float:
    return fast_reciprocal(ONE + fast_exp(-x))  # 1 / infinity is the right answer


@device_function
def silu(x: float) -> float:
    return x * sigmoid(x)


@device_function
def gelu(x: float) -> float:
    return float32(0.5) * x * (ONE + math.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x)))


@device_function
def softplus(x: float) -> float:
    return max(x, ZERO) + math.log1p(math.exp(-abs(x)))


ACTIVATIONS = {"silu": silu, "gelu": gelu, "sigmoid": sigmoid, "softplus": softplus}


def as_matrix(x: Array) -> Array:
    """[..., F] -> [rows, F]. A slice of the last axis stays a view."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@specialised
def make_gate_kernel(activation: Activation) -> Kernel:
    activate = ACTIVATIONS[activation]

    @cuda.jit
    def gate_kernel(x: Array, gates: Array, out: Array) -> None:
        values, own_gates = cuda.local.array(EACH, float32), cuda.local.array(EACH, float32)
        load_own(x, values)
        load_own(gates, own_gates)
        for turn in range(EACH):
            if own_column(turn) < out.shape[1]:
                out[block_index()[0], own_column(turn)] = values[turn] * activate(own_gates[turn])

    return gate_kernel


def gate(x: Array, gates: Array, activation: Activation) -> Array:
    """x [..., F], gates [..., F] or [..., 1] -> [..., F]."""
    shape = expect("x", x, None)
    width = expect("gates", gates, (*shape[:-1], None))[-1]
    require(width in (1, shape[-1]), f"a row of {shape[-1]} needs that many gates or one, not {width}")
    expect_choice("activation", activation, ACTIVATIONS)
    if gates.shape == shape and x.flags.c_contiguous and gates.flags.c_contiguous and x.ndim > 2 and x.size:
        x, gates = x.reshape(len(x), -1), gates.reshape(len(x), -1)  # a token's heads as one row: fewer thread blocks
    x = as_matrix(x)
    gates, out = backend().arrays.broadcast_to(as_matrix(gates), x.shape), empty(*x.shape)
    launch_per_few(make_gate_kernel(activation), *out.shape, x, gates, out)
    return out.reshape(shape)


@cuda.jit
def soft_cap_kernel(x: Array, cap: float, out: Array) -> None:
    row, column = element()
    if column < out.shape[1]:
        out[row, column] = math.tanh(x[row, column] / cap) * cap


def soft_cap(x: Array, cap: float) -> Array:
    """[..., F] -> [..., F]."""
    shape = expect("x", x, None)
    x = as_matrix(x)
    out = empty(*x.shape)
    launch_per_element(soft_cap_kernel, *out.shape, x, float(cap), out)
    return out.reshape(shape)
