"""Matrix products and table look-ups. One token has kernels of its own, and a batch goes to cuBLAS."""

import numpy as np

from cuda_kernels.checks import INT32, WEIGHT_TYPES, expect, expect_choice, require
from cuda_kernels.dialect import NAN, Kernel, cuda, specialised
from cuda_kernels.ops.activations import ACTIVATIONS, gate
from cuda_kernels.ops.matvec import gated_matvec, matvecs
from cuda_kernels.ops.terms import gated_split, split
from cuda_kernels.primitives import WIDEN
from cuda_kernels.runtime import backend, element, empty, launch_per_element
from refimpl.ops.types import Activation, Array

FEW_TOKENS = 256  # up to here, reading the weights takes longer than multiplying by them


def linear(x: Array, weight: Array) -> Array:
    """x [T, in] times weight [out, in], transposed -> [T, out]."""
    return linears(x, weight)[0]


def linears(x: Array, *weights: Array) -> tuple[Array, ...]:
    """x [T, in], weights [out, in] -> each one's [T, out]."""
    tokens, inputs = expect("x", x, (None, None))
    for weight in weights:
        _expect_weight("weight", weight, (None, inputs))
    if len({weight.dtype for weight in weights}) != 1:
        return tuple(linear(x, weight) for weight in weights)
    if tokens == 1:
        return matvecs(x, weights)
    if weights[0].dtype == np.float32:
        x = backend().arrays.ascontiguousarray(x)
        return tuple(backend().matmul(x, weight) for weight in weights)
    terms = split(x, weights[0].dtype)
    return tuple(_product(terms, weight) for weight in weights)


def gated_mlp(x: Array, gate_proj: Array, up_proj: Array, down_proj: Array, activation: Activation) -> Array:
    """x [T, E], gate_proj and up_proj [F, E], down_proj [E, F] -> [T, E]."""
    tokens, width = expect("x", x, (None, None))
    inner, _ = _expect_weight("gate_proj", gate_proj, (None, width))
    _expect_weight("up_proj", up_proj, (inner, width))
    _expect_weight("down_proj", down_proj, (None, inner))
    expect_choice("activation", activation, ACTIVATIONS)
    if tokens == 1 and gate_proj.dtype == up_proj.dtype:
        return linear(gated_matvec(x, gate_proj, up_proj, activation), down_proj)
    up, gates = linears(x, up_proj, gate_proj)
    if down_proj.dtype == np.float32:
        return linear(gate(up, gates, activation), down_proj)
    return _product(gated_split(up, gates, activation, down_proj.dtype), down_proj)


def _expect_weight(name: str, weight: Array, shape: tuple[int | None, int]) -> tuple[int, ...]:
    expect(name, weight, shape, WEIGHT_TYPES)
    require(weight.size > 0 and weight.flags.c_contiguous, f"{name} must be contiguous and not empty")
    return weight.shape


def _product(terms: Array, weight: Array) -> Array:
    """terms [2, T, in], weight [out, in] -> [T, out]."""
    _, tokens, inputs = terms.shape
    if tokens > FEW_TOKENS:  # cuBLAS adds the second product as it writes it, which saves a pass over both
        return backend().matmul(terms[0], weight, onto=backend().matmul(terms[1], weight))
    both = backend().matmul(terms.reshape(2 * tokens, inputs), weight)
    return both[:tokens] + both[tokens:]


@specialised
def make_embed_kernel(dtype: str) -> Kernel:
    widen = WIDEN[dtype]

    @cuda.jit
    def embed_kernel(table: Array, ids: Array, out: Array) -> None:
        token, column = element()
        if column < out.shape[1]:
            out[token, column] = widen(table[ids[token], column]) if 0 <= ids[token] < len(table) else NAN

    return embed_kernel


def embed(table: Array, ids: Array) -> Array:
    """table [V, E], ids [T] -> float32 [T, E]."""
    _, width = expect("table", table, (None, None), WEIGHT_TYPES)
    (tokens,) = expect("ids", ids, (None,), INT32)
    out = empty(tokens, width)
    launch_per_element(make_embed_kernel(table.dtype.name), tokens, width, table, ids, out)
    return out
