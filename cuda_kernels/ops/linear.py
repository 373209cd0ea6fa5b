"""Matrix products and table look-ups. One token has kernels of its own, and a batch goes to cuBLAS.

Quantised weights are handed on to `quantised/`.
"""

import numpy as np

from cuda_kernels.checks import INT32, WEIGHT_TYPES, expect, expect_choice, require
from cuda_kernels.dialect import NAN, Kernel, cuda, specialised
from cuda_kernels.ops import quantised
from cuda_kernels.ops.activations import ACTIVATIONS, gate
from cuda_kernels.ops.products import few_tokens
from cuda_kernels.ops.products.half_range import overflows, within_range
from cuda_kernels.ops.products.matvec import gated_matvec, matvecs
from cuda_kernels.ops.products.terms import gated_split, split
from cuda_kernels.ops.quantised import dequantise, fused
from cuda_kernels.ops.quantised.packing import PackedMatrix, expect_packed
from cuda_kernels.primitives import WIDEN
from cuda_kernels.runtime import BFLOAT16, backend, element, empty, launch_per_element
from refimpl.ops.types import Activation, Array

FEW_TOKENS = 256  # up to here, reading the weights takes longer than multiplying by them
SLAB_BYTES = 64 << 20  # the most that is widened to float32 at a time


def linear(x: Array, weight: Array) -> Array:
    """x [T, in] times weight [out, in], transposed -> [T, out]."""
    return linears(x, weight)[0]


def linears(x: Array, *weights: Array) -> tuple[Array, ...]:
    """x [T, in], weights [out, in] -> each one's [T, out]."""
    tokens, inputs = expect("x", x, (None, None))
    for weight in weights:
        expect_weight("weight", weight, (None, inputs))
    if packed := [weight for weight in weights if isinstance(weight, PackedMatrix)]:
        plain = [weight for weight in weights if not isinstance(weight, PackedMatrix)]
        of_packed, of_plain = iter(quantised.products(x, packed)), iter(linears(x, *plain))
        return tuple(next(of_packed if isinstance(weight, PackedMatrix) else of_plain) for weight in weights)
    if len({weight.dtype for weight in weights}) != 1:
        return tuple(linear(x, weight) for weight in weights)
    if tokens == 1:
        return matvecs(x, weights)
    return within_range(lambda x: _of_a_batch(x, weights), x, weights[0])


def _of_a_batch(x: Array, weights: tuple[Array, ...]) -> tuple[Array, ...]:
    if few_tokens.serves(x, *weights):
        return few_tokens.products(x, weights)
    if not takes_terms(weights[0]):
        x = backend().arrays.ascontiguousarray(x)
        return tuple(_float32_product(x, weight) for weight in weights)
    terms = split(x, weights[0].dtype)
    return tuple(_product(terms, weight) for weight in weights)


def gated_mlp(x: Array, gate_proj: Array, up_proj: Array, down_proj: Array, activation: Activation) -> Array:
    """x [T, E], gate_proj and up_proj [F, E], down_proj [E, F] -> [T, E]."""
    tokens, width = expect("x", x, (None, None))
    inner, _ = expect_weight("gate_proj", gate_proj, (None, width))
    expect_weight("up_proj", up_proj, (inner, width))
    expect_weight("down_proj", down_proj, (None, inner))
    expect_choice("activation", activation, ACTIVATIONS)
    if tokens == 1 and fused.can_gate(gate_proj, up_proj):
        return linear(fused.gated_product(x, gate_proj, up_proj, activation), down_proj)
    packed = any(isinstance(weight, PackedMatrix) for weight in (gate_proj, up_proj, down_proj))
    if gate_proj.dtype == up_proj.dtype and not packed:
        if tokens == 1:
            return linear(gated_matvec(x, gate_proj, up_proj, activation), down_proj)
        if few_tokens.serves(x, gate_proj, up_proj) and not overflows(up_proj):
            return linear(few_tokens.gated_product(x, gate_proj, up_proj, activation), down_proj)
    up, gates = linears(x, up_proj, gate_proj)
    if isinstance(down_proj, PackedMatrix):
        return quantised.down_product(up, gates, activation, down_proj)
    if packed or overflows(down_proj) or not takes_terms(down_proj):
        return linear(gate(up, gates, activation), down_proj)
    return _product(gated_split(up, gates, activation, down_proj.dtype), down_proj)


def expect_weight(name: str, weight: Array, shape: tuple[int | None, int]) -> tuple[int, ...]:
    if isinstance(weight, PackedMatrix):
        return expect_packed(name, weight, shape)
    expect(name, weight, shape, WEIGHT_TYPES)
    require(weight.size > 0 and weight.flags.c_contiguous, f"{name} must be contiguous and not empty")
    return weight.shape


def takes_terms(weight: Array) -> bool:
    """Do the card's tensor cores multiply this type?"""
    return weight.dtype == np.float16 or (weight.dtype == BFLOAT16 and backend().capability >= (8, 0))


def _float32_product(x: Array, weight: Array) -> Array:
    """Contiguous x [T, in], weight [out, in] -> [T, out].

    bfloat16 is widened, a slab at a time. Float16 would be quicker, but some models' activations overflow it.
    """
    if weight.dtype == np.float32:
        return backend().matmul(x, weight)
    out, rows = empty(len(x), len(weight)), max(1, SLAB_BYTES // (4 * weight.shape[1]))
    ids = backend().arrays.arange(len(weight), dtype=np.int32)
    for first in range(0, len(weight), rows):
        out[:, first : first + rows] = backend().matmul(x, embed(weight, ids[first : first + rows]))
    return out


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
    (tokens,) = expect("ids", ids, (None,), INT32)
    if isinstance(table, PackedMatrix):
        expect_packed("table", table, (None, None))
        return dequantise.embed(table, ids)
    _, width = expect("table", table, (None, None), WEIGHT_TYPES)
    out = empty(tokens, width)
    launch_per_element(make_embed_kernel(table.dtype.name), tokens, width, table, ids, out)
    return out
