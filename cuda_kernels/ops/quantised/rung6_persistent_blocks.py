"""Rung 6: each multiprocessor gets one thread block, which stays for a whole *band* of rows. The engine runs this one.

So few thread blocks can each afford to round x for themselves, which rung 5 needed a launch for. They can also finish
the op that follows, as `fused.py` shows. A band is cut into *patches* of 4 rows by 32 pieces, and the warps take
turns at them. On sm_90 the rows that come next are prefetched, the first of them before the last kernel has ended.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

from cuda_kernels.dialect import (
    FLOATS,
    WARP,
    ZERO,
    Address,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
    uint32,
)
from cuda_kernels.ops.quantised.activations import INTEGER_WORDS
from cuda_kernels.ops.quantised.formats import PIECE
from cuda_kernels.ops.quantised.own_rounding import PIECE_BYTES, load_rounded, make_round
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.ops.quantised.pieces import MOST_WORDS, make_load, make_prefetch
from cuda_kernels.ops.quantised.rung4_integer_dots import make_dot
from cuda_kernels.primitives import address, await_earlier_kernels, in_shared, let_next_kernel_start, shuffle_xor, sleep
from cuda_kernels.runtime import backend, ceil_div, empty, launch, wide_loadable
from refimpl.ops.types import Array

MOST_ROWS = 4  # in a patch
MOST_DOWN = 128  # patches one below the other in a band, as their sums wait in shared memory
TUNE = dict(warps=24, registers=80, per_sm=1, pre=0, pace=0, post=0, roll=0, burst=1, soon=0, hint=0, fit=1, few=8)


class Plan(NamedTuple):
    format: str
    pieces: int  # of x
    tall: int  # a patch's rows, which divide those of every matrix
    starts_early: bool
    warps: int
    registers: int
    hint: int = 0

    @property
    def strips(self) -> int:
        """Patches side by side in a band."""
        return ceil_div(self.pieces, WARP)

    def shared_bytes(self, rows: int) -> int:
        return PIECE_BYTES * self.pieces + 4 * MOST_ROWS * self.strips * (rows // self.tall)


def plan_for(format: str, inputs: int, *lengths: int) -> tuple[Plan, int]:
    """For matrices of these lengths. Also the fewest rows in a band with which one wave of thread blocks will do."""
    tall, room = math.gcd(MOST_ROWS, *lengths), backend().multiprocessors * TUNE["per_sm"]
    fewest, most = tall * ceil_div(sum(lengths), tall * room), tall * MOST_DOWN
    fitting = (rows for rows in range(fewest, most, tall) if sum(ceil_div(n, rows) for n in lengths) <= room)
    rows = min(next(fitting, most), max(lengths))
    patches = rows // tall * ceil_div(inputs, PIECE * WARP)
    warps = min(TUNE["few"] * ceil_div(patches, TUNE["few"] * TUNE["fit"]), TUNE["warps"]) if TUNE["fit"] else TUNE["warps"]
    warps = max(warps, TUNE["few"] * ceil_div(rows, TUNE["few"] * WARP))
    return Plan(format, inputs // PIECE, tall, backend().capability >= (9, 0), warps, TUNE["registers"], TUNE["hint"]), rows


def tuning(plan: Plan) -> tuple:
    return tuple(TUNE[key] for key in ["pre", "pace", "post", "roll", "burst", "soon"])


def serves(inputs: int) -> bool:
    """Is there shared memory for so many?"""
    return Plan("", inputs // PIECE, 1, False, 0, 0).shared_bytes(MOST_DOWN) <= backend().shared_bytes


@device_function
def _four_warp_sums(totals: Array) -> float:
    """Lane 8 * n gets the warp's sum of totals[n]. Lanes trade the sums that they drop: 6 shuffles, not 20."""
    upper, odd = thread_index() & 16, thread_index() & 8
    first = (totals[2] if upper else totals[0]) + shuffle_xor(totals[0] if upper else totals[2], 16)
    second = (totals[3] if upper else totals[1]) + shuffle_xor(totals[1] if upper else totals[3], 16)
    total = (second if odd else first) + shuffle_xor(first if odd else second, 8)
    for step in range(3):
        total += shuffle_xor(total, 4 >> step)
    return total


def make_multiply(plan: Plan, load: DeviceFunction, prefetch: DeviceFunction) -> tuple[DeviceFunction, DeviceFunction]:
    """`multiply(x, band, rows, planes, memory)`, which every thread calls, and then `product(memory, row)`.

    Only `load(band, first row, piece, words [MOST_ROWS, ...])` and `prefetch(band, first row, piece)` know where a
    patch's rows lie. `planes` are those of any matrix in the format, for its codebook.
    """
    pieces, tall, strips, early, warps = plan.pieces, plan.tall, plan.strips, plan.starts_early, plan.warps
    dot, round_all, sums_at = make_dot(plan.format), make_round(pieces, warps * WARP), PIECE_BYTES * pieces // 4

    @device_function
    def place_of(patch: int) -> tuple[int, int]:
        """A patch's first row, and this lane's piece. Lanes past the end of a row repeat its last."""
        down, strip = divmod(patch & 0xFFFF, strips)
        return down * tall, min(strip * WARP + thread_index() % WARP, pieces - 1)

    @device_function
    def prefetch_to(band: tuple, asked: int, patch: int, rows: int) -> int:
        stop = min(place_of(patch)[0], rows)
        if asked < stop:
            prefetch(band, asked, stop)
        return max(asked, stop)

    @device_function
    def multiply_patch(x: Address, planes: tuple, patch: int, words: Array, totals: Array) -> None:
        own_x, (_, piece) = cuda.local.array(INTEGER_WORDS, uint32), place_of(patch)
        step, sums = load_rounded(x, piece, pieces, own_x)
        step = step if piece % WARP == thread_index() % WARP else ZERO
        for row in range(MOST_ROWS):
            totals[row] = step * dot(planes, piece, words[row], own_x, sums) if row < tall else ZERO

    @device_function
    def multiply(x: Array, band: tuple, rows: int, planes: tuple, memory: Array, tune: tuple) -> None:
        words, totals = cuda.local.array((MOST_ROWS, MOST_WORDS), uint32), cuda.local.array(MOST_ROWS, float32)
        (patch, lane), patches = divmod(thread_index(), WARP), (rows & 0xFFFF) // tall * strips
        pre, pace, post, roll, burst = tune[0] & 255, tune[1], tune[2] & 255, tune[3] & 255, tune[4]
        first, piece = place_of(min(patch, patches - 1))
        if burst:
            load(band, first, piece, words)
        asked = place_of(warps if burst else 0)[0]
        if early:
            if thread_index() == 0 and patches > warps:
                for turn in range(pre):
                    if pace:
                        sleep(pace)
                    asked = prefetch_to(band, asked, (4 * (burst & 1) + turn + 1) * warps // 4, rows)
            await_earlier_kernels()
        if not burst:
            load(band, first, piece, words)
        if early and thread_index() == 0 and tune[5]:
            asked = prefetch_to(band, asked, (4 + post) * warps // 4, rows)
        round_all(address(x), in_shared(address(memory)))
        if early and thread_index() == 0:
            asked = prefetch_to(band, asked, (4 + post) * warps // 4, rows)
        cuda.syncthreads()
        while patch < patches:
            if early and thread_index() == 0 and roll:
                asked = prefetch_to(band, asked, patch + (4 + roll) * warps // 4, rows)
            multiply_patch(in_shared(address(memory)), planes, patch, words, totals)
            place = sums_at + (patch & 0xFFFF) * MOST_ROWS + lane // 8
            patch += warps
            if patch < patches:
                first, piece = place_of(patch)
                load(band, first, piece, words)
            total = _four_warp_sums(totals)
            if lane % 8 == 0:
                memory[place] = total
        if early:
            let_next_kernel_start()
        cuda.syncthreads()

    @device_function
    def product(memory: Array, row: int) -> float:
        (down, within), total = divmod(row & 0xFFFF, tall), ZERO
        for strip in range(strips):
            total += memory[sums_at + (down * strips + strip) * MOST_ROWS + within]
        return total

    return multiply, product


def make_band_functions(format: str, pieces: int, tall: int, hint: int) -> tuple[DeviceFunction, DeviceFunction]:
    """`make_multiply`'s `load` and `prefetch`, where a band is a matrix's planes and its first row there."""
    load_piece, prefetch_rows = make_load(format, pieces, hint=hint), make_prefetch(format, pieces)

    @device_function
    def load(band: tuple, first: int, piece: int, words: Array) -> None:
        for row in range(tall):
            load_piece(band[0], band[1] + first + row, piece, words[row])

    @device_function
    def prefetch(band: tuple, first: int, stop: int) -> None:
        prefetch_rows(band[0], band[1] + first, band[1] + stop)

    return load, prefetch


@specialised
def make_kernel(plan: Plan) -> Kernel:
    multiply, product = make_multiply(plan, *make_band_functions(plan.format, plan.pieces, plan.tall, plan.hint))

    @cuda.jit
    def persistent_kernel(x: Array, matrices: tuple, starts: tuple, bands: tuple, rows: int, out: Array, tune: tuple) -> None:
        """Each matrix has the outputs from its entry in `starts`, and the thread blocks from that in `bands`."""
        memory, block = cuda.shared.array(0, FLOATS), block_index()[0]
        planes, first, start, stop = matrices[0], block * rows, 0, starts[1]
        for index in range(1, len(matrices)):
            if block >= bands[index]:
                planes, first = matrices[index], (block - bands[index]) * rows
                start, stop = starts[index], starts[index + 1]
        own_rows = min(rows, stop - start - first)
        multiply(x, (planes, first), own_rows, planes, memory, tune)
        if thread_index() < own_rows:
            out[start + first + thread_index()] = product(memory, thread_index())

    persistent_kernel.most_registers = plan.registers
    return persistent_kernel


def run_together(x: Array, weights: list[PackedMatrix]) -> list[Array]:
    """x [in], and matrices of one format -> each one's [out]."""
    lengths = [len(weight) for weight in weights]
    (plan, rows), starts = plan_for(weights[0].format, len(x), *lengths), (0, *accumulate(lengths))
    out = empty(starts[-1])
    bands = (0, *accumulate(ceil_div(length, rows) for length in lengths))
    arguments = wide_loadable(x), tuple(weight.planes for weight in weights), starts, bands, rows, out, tuning(plan)
    launch(make_kernel(plan), (bands[-1],), plan.warps * WARP, *arguments, shared_bytes=plan.shared_bytes(rows))
    return [out[start:stop] for start, stop in pairwise(starts)]


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    return run_together(x, [weight])[0]
