"""Products with weights that stay quantised. The one-token product is a ladder, whose rungs have `run(x, weight)`.

Start with rung 1. `formats.py` and `pieces.py` hide the formats from every kernel.
"""

from collections.abc import Sequence
from types import ModuleType

from cuda_kernels.checks import expect
from cuda_kernels.ops.activations import gate
from cuda_kernels.ops.products.rounding import gated_rounded, rounded
from cuda_kernels.ops.quantised import (
    bands,
    rung1_thread_per_row,
    rung2_warp_per_row,
    rung3_several_rows,
    rung4_integer_dots,
    rung5_head_start,
    rung6_persistent_blocks,
    tensor_cores,
)
from cuda_kernels.ops.quantised.activations import as_fragments
from cuda_kernels.ops.quantised.dequantise import by_slabs
from cuda_kernels.ops.quantised.packing import PackedMatrix, expect_packed
from cuda_kernels.runtime import BFLOAT16, backend
from refimpl.ops.types import Activation, Array

RUNGS: list[ModuleType] = [
    rung1_thread_per_row,
    rung2_warp_per_row,
    rung3_several_rows,
    rung4_integer_dots,
    rung5_head_start,
    rung6_persistent_blocks,
]
FEW_TOKENS = 96  # up to here, decoding the weights again for each 16 tokens is quicker than writing them out once


def on_rung(rung: ModuleType, x: Array, weight: PackedMatrix) -> Array:
    """x [1, in], weight [out, in] -> [1, out]."""
    _, inputs = expect("x", x, (1, None))
    expect_packed("weight", weight, (None, inputs))
    return rung.run(x[0], weight)[None]


def may_use_tensor_cores(*weights: PackedMatrix) -> bool:
    return backend().capability >= (8, 0) and not any(weight.unrounded for weight in weights)


def products(x: Array, weights: Sequence[PackedMatrix]) -> list[Array]:
    """x [T, in], weights [out, in] in any formats -> each one's [T, out]."""
    if len(x) == 1:
        return [product[None] for product in _of_one_token(x[0], weights)]
    if not may_use_tensor_cores(*weights):
        x = backend().arrays.ascontiguousarray(x)
        return [by_slabs(x, weight) for weight in weights]
    if len(x) <= FEW_TOKENS:
        fragments = as_fragments(x)
        return [tensor_cores.run(fragments, weight) for weight in weights]
    narrow = rounded(x, BFLOAT16)
    return [by_slabs(narrow, weight) for weight in weights]


def down_product(up: Array, gates: Array, activation: Activation, weight: PackedMatrix) -> Array:
    """The second half of a gated MLP: up and gates [T, F], weight [E, F] -> [T, E]."""
    if len(up) > FEW_TOKENS and may_use_tensor_cores(weight):
        return by_slabs(gated_rounded(up, gates, activation, BFLOAT16), weight)
    return products(gate(up, gates, activation), [weight])[0]


def _of_one_token(x: Array, weights: Sequence[PackedMatrix]) -> list[Array]:
    if any(weight.unrounded for weight in weights):
        return [rung3_several_rows.run(x, weight) for weight in weights]
    if not bands.serves(len(x)):
        return [rung5_head_start.run(x, weight) for weight in weights]
    return rung6_persistent_blocks.run_together(x, weights)
