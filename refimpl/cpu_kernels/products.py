"""Products with weights that stay in their stored type.

One token reads each weight once, and decodes it in registers. Unless the matrix is `unrounded`, its activations are
rounded to 16-bit integers, which halves the instructions. A batch rounds nothing: it decodes a panel of rows into the
cache, and multiplies that with all the tokens, a tile at a time.
"""

from typing import Any

import numpy as np
from numba import prange, types

from refimpl import ops
from refimpl.cpu_kernels.compiling import THREADS, WORTH_THREADS, aligned, kernel, reads, threaded, writes
from refimpl.cpu_kernels.elementwise import gate
from refimpl.cpu_kernels.rows import rounded, row_function
from refimpl.cpu_kernels.tiles import ROWS, TOKENS, dot_tile
from refimpl.cpu_kernels.vectors import LANES, Array, Index, call, vectorised
from refimpl.ops.experts import Stack
from refimpl.ops.formats.weights import Matrix, QuantisedMatrix
from refimpl.ops.types import Activation

PANEL = 32  # rows
FLOAT_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@vectorised
def _dot_rows(dot: Index, weights: Array, row: Index, gap: Index, x: Array, out: Array) -> None:
    call(dot, weights[row], weights[row + gap], x[0], out[0, row], gap, x.shape[1])


@vectorised
def _widen_row(widen: Index, weights: Array, row: Index, panel: Array, place: Index, size: Index) -> None:
    call(widen, weights[row], panel[place], size)


@kernel(
    types.int64,
    reads(np.uint8, 2),
    reads(np.float32, 2, "A"),
    writes(np.float32, 2),
    writes(np.float32, 3),
    types.int64,
)
def _multiply(
    function: int, weights: np.ndarray, x: np.ndarray, out: np.ndarray, panels: np.ndarray, thread: int
) -> None:
    """One thread's run of the rows. There is a panel for each thread. A batch's x and out are padded to whole tiles."""
    share, size = -(-len(weights) // (len(panels) * ROWS)) * ROWS, x.shape[1]
    start, stop = thread * share, min((thread + 1) * share, len(weights))
    if len(x) == 1:
        # A row from each half, so that memory is read in two rising streams. Neighbours would make it zigzag, which
        # defeats the processor's prefetching. The middle one of an odd number is done twice.
        gap = max(stop - start, 0) // 2
        for row in range(start, stop - gap):
            _dot_rows(function, weights, row, gap, x, out)
        return

    panel, offsets = panels[thread], np.empty(PANEL, np.int64)
    for row in range(PANEL):
        offsets[row] = row * panel.strides[0]
    for first in range(start, stop, PANEL):
        rows = min(PANEL, stop - first)
        for row in range(rows):
            _widen_row(function, weights, first + row, panel, row, size)
        for token in range(0, len(x), TOKENS):
            for row in range(0, rows, ROWS):
                dot_tile("f32", panel, offsets, row, x, token, size, out, first + row)


@threaded
def _multiply_on_threads(function: int, weights: Any, x: Any, out: Any, panels: Any) -> None:
    for thread in prange(len(panels)):
        _multiply(function, weights, x, out, panels, np.int64(thread))


def _padded(x: np.ndarray) -> np.ndarray:
    """[T, in] in whole tiles of tokens. Rows lie an odd number of lines apart, lest they fight for a cache's sets."""
    tokens, size = x.shape
    copy = aligned((-(-tokens // TOKENS) * TOKENS, size | LANES))[:, :size]
    copy[:tokens], copy[tokens:] = x, 0
    return copy


def _product(name: str, x: np.ndarray, weight: Matrix, panels: np.ndarray) -> np.ndarray:
    """With the row function of this name. The result may have more columns than the weight has rows."""
    rows, size = weight.shape
    if size != x.shape[1]:  # a kernel would read past its arrays
        raise ValueError(f"cannot multiply {x.shape[1]} inputs by weights of shape {weight.shape}")
    if isinstance(weight, QuantisedMatrix):
        format, stored = weight.format, np.ascontiguousarray(weight.blocks)
    else:
        format, stored = FLOAT_FORMATS[weight.dtype.name], np.ascontiguousarray(weight).view(np.uint8)
    function, out = row_function(name, format).address, np.empty((len(x), -(-rows // ROWS) * ROWS), np.float32)
    if THREADS == 1 or rows * size < WORTH_THREADS:
        _multiply(function, stored, x, out, panels[:1], 0)
    else:
        _multiply_on_threads(function, stored, x, out, panels)
    return out


def linears(x: np.ndarray, *weights: Matrix, may_round: bool = True) -> tuple[np.ndarray, ...]:
    tokens, size = x.shape
    if size % LANES or not tokens:
        return ops.linears(x, *weights)
    if tokens > 1:
        x, panels = _padded(x), aligned((THREADS, PANEL, size | LANES))
        return tuple(_product("widen", x, weight, panels)[:tokens, : len(weight)] for weight in weights)

    x, no_panels, products = np.ascontiguousarray(x), np.empty((THREADS, 0, 0), np.float32), []
    whole = None
    for weight in weights:
        if may_round and isinstance(weight, QuantisedMatrix) and not weight.unrounded and weight.shape[1] == size:
            whole = rounded(x[0]) if whole is None else whole
            products.append(_product("dot_rounded", whole, weight, no_panels)[:, : len(weight)])
        else:
            products.append(_product("dot", x, weight, no_panels)[:, : len(weight)])
    return tuple(products)


def linear(x: np.ndarray, weight: Matrix) -> np.ndarray:
    return linears(x, weight)[0]


def gated_mlp(
    x: np.ndarray, gate_proj: Matrix, up_proj: Matrix, down_proj: Matrix, activation: Activation
) -> np.ndarray:
    up, gates = linears(x, up_proj, gate_proj)
    return linear(gate(up, gates, activation), down_proj)


def mix_experts(
    x: np.ndarray,
    chosen: np.ndarray,
    shares: np.ndarray,
    gate_proj: Stack,
    up_proj: Stack,
    down_proj: Stack,
    activation: Activation,
) -> np.ndarray:
    if x.shape[1] % LANES or down_proj[0].shape[1] % LANES:
        return ops.mix_experts(x, chosen, shares, gate_proj, up_proj, down_proj, activation)
    out = np.zeros(x.shape, np.float32)
    for expert in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == expert)
        may_round = len(x) == 1  # in a batch, a token's bits must not depend on whether it has an expert to itself
        up, gates = linears(x[tokens], up_proj[expert], gate_proj[expert], may_round=may_round)
        (mixed,) = linears(gate(up, gates, activation), down_proj[expert], may_round=may_round)
        out[tokens] += shares[tokens, ranks, None] * mixed
    return out
