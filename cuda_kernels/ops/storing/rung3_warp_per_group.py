"""Rung 3: a warp for each group. A group has 32 elements and a warp 32 lanes, which find the peak by shuffles.

Saves requests to the cache, by coalescing: a group is read in 1, where it took 64, and its codes are written in 1,
not 32.
"""

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import (
    INFINITY,
    WARP,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    int32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.formats import Place, Stored, q4_0_code, q4_0_scale, q8_0_code, q8_0_scale
from cuda_kernels.ops.storing.tq3_writer import write_tq3_0
from cuda_kernels.primitives import shuffle, shuffle_xor
from cuda_kernels.reductions import warp_max
from cuda_kernels.runtime import launch, threads_for
from refimpl.ops.formats.kv import GROUP
from refimpl.ops.types import Array


@device_function
def _peak(value: float) -> float:
    """A group's first element of largest magnitude. A NaN wins, so that the scale passes it on."""
    magnitude = abs(value) if value == value else INFINITY
    is_largest = magnitude == warp_max(magnitude)
    first_lane = -warp_max(-float32(thread_index() % WARP) if is_largest else -INFINITY)
    return shuffle(value, int32(first_lane))


# A writer stores this lane's element of a row.


@device_function
def write_float(rows: Stored, place: Place, dim: int, value: float) -> None:
    rows.codes[place][dim] = value


@device_function
def write_q8_0(rows: Stored, place: Place, dim: int, value: float) -> None:
    scale = q8_0_scale(_peak(value))
    rows.codes[place][dim] = q8_0_code(value, scale)
    if dim % GROUP == 0:
        rows.scales[place][dim // GROUP] = scale


@device_function
def write_q4_0(rows: Stored, place: Place, dim: int, value: float) -> None:
    scale, neighbour = q4_0_scale(_peak(value)), shuffle_xor(value, 1)
    if dim % 2 == 0:
        rows.codes[place][dim // 2] = q4_0_code(value, scale) | q4_0_code(neighbour, scale) << 4
    if dim % GROUP == 0:
        rows.scales[place][dim // GROUP] = scale


WRITERS = {"f32": write_float, "f16": write_float, "q8_0": write_q8_0, "q4_0": write_q4_0, "tq3_0": write_tq3_0}


@specialised
def make_kernel(kv: str) -> Kernel:
    write = WRITERS[kv]

    @cuda.jit
    def warp_per_group_kernel(rows: Stored, x: Array, slots: Array) -> None:
        (token, head, _), dim = block_index(), thread_index()
        if dim < x.shape[2]:  # a quantised row is whole groups, so no lane misses a shuffle
            value = x[token, head, dim]
            (blocks, _, chunk, _), slot = rows.codes.shape, slots[token]
            place = slot // chunk, head, slot % chunk
            if 0 <= slot < blocks * chunk:  # a slot of -1 would wrap around to the last block
                write(rows, place, dim, value)

    return warp_per_group_kernel


def run(rows: Stored, x: Array, slots: Array, kv: str) -> None:
    tokens, heads, size = x.shape
    launch(make_kernel(kv), (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), rows, x, slots)
