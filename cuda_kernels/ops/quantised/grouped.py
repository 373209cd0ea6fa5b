"""A batch's experts on the tensor cores: a *grouped* product, with each expert's queue of picks as one group.

A thread block takes up to 64 picks of one queue, and 256 of that expert's rows. Each weight is decoded once for all
those picks, in registers as in `tensor_cores.py`. The picks' activations come through shared memory, two steps ahead.
"""

from typing import NamedTuple

import numpy as np

from cuda_kernels.dialect import (
    WARP,
    WORDS,
    ZERO,
    Address,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    int32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.activations import ACTIVATIONS
from cuda_kernels.ops.products.grouped_product import Queues
from cuda_kernels.ops.quantised.activations import STEP, Halves
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_decode_halves, make_load
from cuda_kernels.ops.quantised.tensor_cores import PAIRS
from cuda_kernels.primitives import (
    address,
    commit_copies,
    copy_async,
    in_shared,
    keep,
    load_shared,
    make_await_copies,
    mma,
    quad_and_member,
    store_two,
)
from cuda_kernels.runtime import backend, ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Activation, Array

THREADS, PICKS, STAGES = 8 * WARP, 64, 3  # of a thread block; its shared memory has the activations of so many steps
EIGHTHS, COPIES = PICKS // 8, PICKS * 16 // THREADS  # an `mma` takes 8 picks, and a pick's step is 16 copies
# In shared memory a step is [quarter of a piece, pick, piece], which a warp reads without bank conflicts.
PICK_BYTES = 4 * 16
QUARTER_BYTES = PICKS * PICK_BYTES + 32  # with the gap, it also writes without them
STAGE_BYTES = 4 * QUARTER_BYTES

await_copies = make_await_copies(STAGES - 2)


class Tiles(NamedTuple):
    """The queues, cut into runs of PICKS. Their order varies from call to call, and no result depends on it."""

    queues: Queues
    used: Array  # int32 [1]
    places: Array  # int32 [at least that many, 2]: each one's expert, and its start in that queue


@cuda.jit
def tiles_kernel(tiles: Tiles) -> None:
    _, expert = element()
    if expert < len(tiles.queues.lengths):
        for start in range(0, tiles.queues.lengths[expert], PICKS):
            tile = cuda.atomic.add(tiles.used, 0, 1)
            tiles.places[tile, 0], tiles.places[tile, 1] = expert, start


def cut_up(queues: Queues) -> Tiles:
    experts, picks = queues.picks.shape
    most = min(picks, picks // PICKS + experts)
    tiles = Tiles(queues, backend().arrays.zeros(1, np.int32), empty(most, 2, dtype=np.int32))
    launch_per_element(tiles_kernel, 1, experts, tiles)
    return tiles


@device_function
def _multiply(weights: Array, x: Address, sums: Array) -> None:
    """Four decoded pieces [4, PAIRS] times 16 picks, onto sums [half of the picks, stack, 4]."""
    for quarter in range(4):
        for half in range(2):
            b = load_shared(x + quarter * QUARTER_BYTES + half * 8 * PICK_BYTES)
            for stack in range(2):
                upper, lower = weights[2 * stack, 4 * quarter :], weights[2 * stack + 1, 4 * quarter :]
                c = sums[half, stack]
                keep(mma(upper[0], lower[0], upper[1], lower[1], b[0], b[1], c[0], c[1], c[2], c[3]), c)
                keep(mma(upper[2], lower[2], upper[3], lower[3], b[2], b[3], c[0], c[1], c[2], c[3]), c)


@specialised
def make_kernel(format: str, pieces: int, sharing: int, activation: Activation | None) -> Kernel:
    """`sharing` picks in a row have the same input. With an `activation`, the first matrix gates the second.

    A lane decodes four rows, as two *stacks* of an `mma`: neighbours in one matrix, or the same two of each.
    """
    load, decode, steps = make_load(format, pieces), make_decode_halves(format), ceil_div(pieces, 4)
    gated, activate = activation is not None, ACTIVATIONS[activation or "silu"]
    own_rows = 2 if gated else 4

    @device_function
    def start_copies(x: Address, sources: Array, step: int, memory: Address) -> None:
        """`sources` are the rows of x that this thread copies a sixteenth of, and -1 where there is no pick."""
        first, sixteenth = divmod(thread_index(), 16)
        target = memory + step % STAGES * STAGE_BYTES + sixteenth % 4 * QUARTER_BYTES + sixteenth // 4 * 16
        if step < steps:
            for turn in range(COPIES):
                if sources[turn] >= 0:
                    source = x + 2 * STEP * step + 16 * sixteenth + uint32(sources[turn]) * (2 * STEP * steps)
                    copy_async(target + PICK_BYTES * (turn * (THREADS // 16) + first), source)
        commit_copies()

    @device_function
    def load_step(matrices: tuple, row: int, step: int, words: Array) -> None:
        piece = min(4 * step + quad_and_member()[1], pieces - 1)  # past the end of a row, x is 0
        for index in range(4):
            load(matrices[index // own_rows], row + index % own_rows, piece, words[index])

    @device_function
    def write(sums: Array, side: int, gain: float, target: Address) -> None:
        """This lane's rows of one pick, from sums [stack, 4]."""
        first = gain * sums[0, side], gain * sums[0, 2 + side]
        second = gain * sums[1, side], gain * sums[1, 2 + side]
        if gated:
            store_two(target, activate(first[0]) * second[0], activate(first[1]) * second[1])
        else:
            store_two(target, *first)
            store_two(target + 8, *second)

    @cuda.jit
    def quantised_grouped_kernel(x: Halves, tiles: Tiles, matrices: tuple, out: Array) -> None:
        memory = in_shared(address(cuda.shared.array(0, WORDS)))
        picks = cuda.shared.array(PICKS, int32)
        gains = cuda.shared.array(PICKS, float32)
        words, weights = cuda.local.array((4, MOST_WORDS), uint32), cuda.local.array((4, PAIRS), uint32)
        sums, sources = cuda.local.array((EIGHTHS, 2, 4), float32), cuda.local.array(COPIES, int32)
        (part, tile, _), (quad, member), outputs = block_index(), quad_and_member(), out.shape[1]
        expert, start = tiles.places[tile, 0], tiles.places[tile, 1]
        if tile >= tiles.used[0]:
            return
        count = min(tiles.queues.lengths[expert] - start, PICKS)
        output = (part * THREADS + thread_index()) // 4 * own_rows
        row = expert * outputs + min(output, outputs - own_rows)
        load_step(matrices, row, 0, words)

        # Find this tile's picks, and start the first steps of their activations on their way.
        if thread_index() < count:
            picks[thread_index()] = pick = tiles.queues.picks[expert, start + thread_index()]
            gains[thread_index()] = x.gains[uint32(pick) // sharing]
        cuda.syncthreads()
        for turn in range(COPIES):
            own = turn * (THREADS // 16) + thread_index() // 16
            sources[turn] = uint32(picks[own]) // sharing if own < count else -1
        for early_step in range(STAGES - 1):
            start_copies(address(x.values), sources, early_step, memory)
        for eighth in range(EIGHTHS):
            for stack in range(2):
                keep((ZERO, ZERO, ZERO, ZERO), sums[eighth, stack])

        # At each step, decode the weights, ask for the next, and multiply them by every 16 picks that there are.
        step = 0
        while step < steps:
            decode(matrices[0], 4 * step + member, words[0], weights[0])  # a loop this long would not be unrolled
            decode(matrices[0], 4 * step + member, words[1], weights[1])
            decode(matrices[0], 4 * step + member, words[2], weights[2])
            decode(matrices[0], 4 * step + member, words[3], weights[3])
            if step + 1 < steps:
                load_step(matrices, row, step + 1, words)
            await_copies()
            cuda.syncthreads()  # this step's activations are there, and nobody still reads the last step's
            start_copies(address(x.values), sources, step + STAGES - 1, memory)
            own_x = memory + step % STAGES * STAGE_BYTES + PICK_BYTES * quad + 16 * member
            _multiply(weights, own_x, sums)
            if count > 16:
                _multiply(weights, own_x + 16 * PICK_BYTES, sums[2:])
            if count > 32:
                _multiply(weights, own_x + 32 * PICK_BYTES, sums[4:])
            if count > 48:
                _multiply(weights, own_x + 48 * PICK_BYTES, sums[6:])
            step = step + 1 & 0xFFFF  # the mask shows the compiler that it is small

        for eighth in range(EIGHTHS):
            for side in range(2):
                own = 8 * eighth + 2 * member + side
                if own < count and output < outputs:
                    write(sums[eighth], side, gains[own], address(out) + 4 * (picks[own] * outputs + output))

    return quantised_grouped_kernel


def serves(weights: PackedMatrix) -> bool:
    return weights.shape[1] % 4 == 0


def run(x: Halves, tiles: Tiles, *stacks: PackedMatrix, activation: Activation | None = None) -> Array:
    """x [T or T * K, in] times one stack [X, out, in], or times a gate's and an up-projection's -> [T * K, out]."""
    (_, outputs, inputs), picks = stacks[0].shape, tiles.queues.picks.shape[1]
    kernel, out = (
        make_kernel(stacks[0].format, inputs // PIECE, picks // len(x.gains), activation),
        empty(picks, outputs),
    )
    grid, matrices = (
        (ceil_div(outputs * len(stacks), THREADS), len(tiles.places)),
        tuple(each.planes for each in stacks),
    )
    launch(kernel, grid, THREADS, x, tiles, matrices, out, shared_bytes=STAGES * STAGE_BYTES)
    return out
