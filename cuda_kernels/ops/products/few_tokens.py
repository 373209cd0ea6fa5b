"""Products for a round of guesses: up to 24 tokens, for little more than the time of one.

The weights are still read just once, and go from those loads straight to the tensor cores. cuBLAS does that too, but
needs a launch for each matrix, one before it to make the terms of `terms.py`, and one after it to add their products.
Here a thread block takes a few rows, its warps take turns along them, and each makes the terms that it needs.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from cuda_kernels.dialect import (
    WARP,
    ZERO,
    DeviceFunction,
    Kernel,
    Word,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.activations import ACTIVATIONS
from cuda_kernels.ops.products.matvec import own_rows
from cuda_kernels.primitives import (
    MMA,
    address,
    float_from_bits,
    issue_loads,
    keep,
    load_words,
    pack_bfloats,
    pack_halves,
    quad_and_member,
    unpack_bfloats,
    unpack_halves,
)
from cuda_kernels.runtime import allows_wide_loads, backend, ceil_div, empty, launch
from refimpl.ops.types import Activation, Array

MOST_TOKENS = 24  # every thread block reads all of x, which from there on takes longer than cuBLAS's extra launches
FEWEST_INPUTS = 1024  # shorter rows take too little time to be worth compiling a kernel for
STEP, AHEAD = 32, 2  # inputs that a quad loads at once, and such steps that it asks for before it uses the first
WARPS = 8
THREADS = WARPS * WARP
MOST_REGISTERS = {2: 128, 3: 255}  # by stacks; with 128 a multiprocessor holds two thread blocks

load_weights, load_activations = load_words(4, once=True), load_words(4)


class Tiling(NamedTuple):
    dtype: str
    eights: int  # of tokens
    stacks: int  # of 16 rows


def serves(x: Array, *weights: Array) -> bool:
    tokens, inputs = x.shape
    fits = tokens <= MOST_TOKENS and inputs >= FEWEST_INPUTS and inputs % (AHEAD * STEP) == 0
    fast = weights[0].itemsize == 2 and backend().capability >= (8, 0)
    return fits and fast and all(map(allows_wide_loads, (x, *weights)))


def _tiling(x: Array, weight: Array, rows: int) -> Tiling:
    """Two stacks, unless that would give just a few multiprocessors a second thread block to do."""
    stacks = 3 if 2 * 16 < rows / backend().multiprocessors <= 3 * 16 else 2
    return Tiling(weight.dtype.name, ceil_div(len(x), 8), stacks)


@cache
def _make_multiply(tiling: Tiling) -> DeviceFunction:
    """(x [T, in], upper [rows, in], lower [rows, in], tile [WARPS, tokens, 2, rows]): each warp's part of the products.

    An `mma` takes 8 rows of each matrix. The last row or token stands in for any that are missing.
    """
    dtype, eights, stacks = tiling
    pack, unpack = (pack_bfloats, unpack_bfloats) if dtype == "bfloat16" else (pack_halves, unpack_halves)
    mma = MMA[dtype]

    @device_function
    def load_step(x: Array, upper: Array, lower: Array, start: int, weights: Array, x_words: Array) -> None:
        """A lane loads 8 inputs side by side. A dot product does not mind their order, as both sides agree on it."""
        quad, member = quad_and_member()
        column = start + 8 * member
        for stack in range(stacks):
            row = 8 * stack + quad
            keep(load_weights(address(upper[min(row, len(upper) - 1)]) + 2 * column), weights[stack, 0])
            keep(load_weights(address(lower[min(row, len(lower) - 1)]) + 2 * column), weights[stack, 1])
        for eight in range(eights):
            own_x = address(x[min(8 * eight + quad, len(x) - 1)]) + 4 * column
            keep(load_activations(own_x) + load_activations(own_x + 16), x_words[eight])

    @device_function
    def terms_of(x_words: Array, pair: int) -> tuple[Word, Word]:
        even, odd = float_from_bits(x_words[2 * pair]), float_from_bits(x_words[2 * pair + 1])
        rounded = pack(even, odd)
        kept = unpack(rounded)
        return rounded, pack(even - kept[0], odd - kept[1])

    @device_function
    def add_step(weights: Array, x_words: Array, sums: Array) -> None:
        for eight in range(eights):
            for word in range(0, 4, 2):
                b0, b1 = terms_of(x_words[eight], word), terms_of(x_words[eight], word + 1)
                for stack in range(stacks):
                    upper, lower, c = weights[stack, 0], weights[stack, 1], sums[stack, eight]
                    a = upper[word], lower[word], upper[word + 1], lower[word + 1]
                    with_remainders = mma(*a, b0[1], b1[1], c[0], c[1], c[2], c[3])
                    keep(mma(*a, b0[0], b1[0], *with_remainders), c)

    @device_function
    def multiply(x: Array, upper: Array, lower: Array, tile: Array) -> None:
        weights, x_words = cuda.local.array((AHEAD, stacks, 2, 4), uint32), cuda.local.array((AHEAD, eights, 8), uint32)
        sums = cuda.local.array((stacks, eights, 4), float32)
        warp, (quad, member) = thread_index() // WARP, quad_and_member()
        for stack in range(stacks):
            for eight in range(eights):
                keep((ZERO, ZERO, ZERO, ZERO), sums[stack, eight])

        for start in range(warp * AHEAD * STEP, x.shape[1], WARPS * AHEAD * STEP):
            load_step(x, upper, lower, start, weights[0], x_words[0])
            load_step(x, upper, lower, start + STEP, weights[1], x_words[1])
            issue_loads()
            add_step(weights[0], x_words[0], sums)
            add_step(weights[1], x_words[1], sums)

        for stack in range(stacks):
            for eight in range(eights):
                for index in range(4):
                    token = 8 * eight + 2 * member + index % 2
                    tile[warp, token, index // 2, 8 * stack + quad] = sums[stack, eight, index]
        cuda.syncthreads()

    return multiply


@device_function
def _total(tile: Array, token: int, matrix: int, row: int) -> float:
    total = ZERO
    for warp in range(len(tile)):
        total += tile[warp, token, matrix, row]
    return total


@specialised
def make_kernel(tiling: Tiling) -> Kernel:
    multiply, half = _make_multiply(tiling), 8 * tiling.stacks
    tile_shape, rows = (WARPS, 8 * tiling.eights, 2, half), 2 * half

    @cuda.jit
    def few_tokens_kernel(x: Array, weights: tuple, out: Array) -> None:
        """`out` is flat, with one matrix's [T, outputs] after another."""
        tile = cuda.shared.array(tile_shape, float32)
        weight, first, before = own_rows(weights, rows)
        own, outputs = weight[first:], len(weight)
        multiply(x, own, own[min(half, len(own) - 1) :], tile)
        for place in range(thread_index(), len(x) * rows, THREADS):
            token, row = divmod(place, rows)
            if row < len(own):
                out[before * len(x) + token * outputs + first + row] = _total(tile, token, row // half, row % half)

    few_tokens_kernel.most_registers = MOST_REGISTERS[tiling.stacks]
    return few_tokens_kernel


def products(x: Array, weights: tuple[Array, ...]) -> tuple[Array, ...]:
    """x [T, in], and weights [out, in] of one type -> each one's [T, out]."""
    edges = [0, *accumulate(len(x) * len(weight) for weight in weights)]
    tiling, out = _tiling(x, weights[0], sum(map(len, weights))), empty(edges[-1])
    blocks = sum(ceil_div(len(weight), 16 * tiling.stacks) for weight in weights)
    launch(make_kernel(tiling), (blocks,), THREADS, x, weights, out)
    return tuple(out[first:stop].reshape(len(x), -1) for first, stop in pairwise(edges))


@specialised
def make_gated_kernel(tiling: Tiling, activation: Activation) -> Kernel:
    multiply, rows = _make_multiply(tiling), 8 * tiling.stacks
    tile_shape, activate = (WARPS, 8 * tiling.eights, 2, rows), ACTIVATIONS[activation]

    @cuda.jit
    def gated_few_tokens_kernel(x: Array, gate_proj: Array, up_proj: Array, out: Array) -> None:
        tile, first = cuda.shared.array(tile_shape, float32), rows * block_index()[0]
        multiply(x, gate_proj[first:], up_proj[first:], tile)
        for place in range(thread_index(), len(x) * rows, THREADS):
            token, row = divmod(place, rows)
            if first + row < len(up_proj):
                out[token, first + row] = _total(tile, token, 1, row) * activate(_total(tile, token, 0, row))

    gated_few_tokens_kernel.most_registers = MOST_REGISTERS[tiling.stacks]
    return gated_few_tokens_kernel


def gated_product(x: Array, gate_proj: Array, up_proj: Array, activation: Activation) -> Array:
    """The first half of a gated MLP. x [T, E], and weights [F, E] of one type -> [T, F]."""
    tiling, out = _tiling(x, up_proj, 2 * len(up_proj)), empty(len(x), len(up_proj))
    grid = (ceil_div(len(up_proj), 8 * tiling.stacks),)
    launch(make_gated_kernel(tiling, activation), grid, THREADS, x, gate_proj, up_proj, out)
    return out
