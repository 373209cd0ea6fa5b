"""Rung 2: a thread for each group, since groups share nothing.

Saves no bytes, but cuts a thread's chain of loads from 2 * D to 64, and in f16 from D to 1.
"""

from cuda_kernels.dialect import Kernel, block_index, cuda, device_function, specialised, thread_index
from cuda_kernels.ops.formats import Place, Stored, q4_0_code, q4_0_scale, q8_0_code, q8_0_scale
from cuda_kernels.runtime import ceil_div, launch, threads_for
from refimpl.ops.formats.kv import FORMATS, GROUP
from refimpl.ops.types import Array


@device_function
def _peak(x: Array, first: int) -> float:
    """A group's first element of largest magnitude. A NaN wins, so that the scale passes it on."""
    peak = x[first]
    for offset in range(1, GROUP):
        value = x[first + offset]
        if abs(value) > abs(peak) or value != value:
            peak = value
    return peak


# A writer stores one *unit* of x [D] in a row: an element, or a group that shares a scale.


@device_function
def write_float(rows: Stored, place: Place, x: Array, dim: int) -> None:
    rows.codes[place][dim] = x[dim]


@device_function
def write_q8_0(rows: Stored, place: Place, x: Array, group: int) -> None:
    scale = q8_0_scale(_peak(x, group * GROUP))
    rows.scales[place][group] = scale
    for dim in range(group * GROUP, (group + 1) * GROUP):
        rows.codes[place][dim] = q8_0_code(x[dim], scale)


@device_function
def write_q4_0(rows: Stored, place: Place, x: Array, group: int) -> None:
    scale = q4_0_scale(_peak(x, group * GROUP))
    rows.scales[place][group] = scale
    for dim in range(group * GROUP, (group + 1) * GROUP, 2):
        rows.codes[place][dim // 2] = q4_0_code(x[dim], scale) | q4_0_code(x[dim + 1], scale) << 4


WRITERS = {"f32": write_float, "f16": write_float, "q8_0": write_q8_0, "q4_0": write_q4_0}


@specialised
def make_kernel(kv: str) -> Kernel:
    write = WRITERS[kv]

    @cuda.jit
    def thread_per_group_kernel(rows: Stored, x: Array, slots: Array, units: int) -> None:
        token, part, _ = block_index()
        head, unit = divmod(part * cuda.blockDim.x + thread_index(), units)
        (blocks, heads, chunk, _), slot = rows.codes.shape, slots[token]
        if head < heads and 0 <= slot < blocks * chunk:  # a slot of -1 would wrap around to the last block
            place = slot // chunk, head, slot % chunk
            write(rows, place, x[token, head], unit)

    return thread_per_group_kernel


def run(rows: Stored, x: Array, slots: Array, kv: str) -> None:
    tokens, heads, size = x.shape
    units = FORMATS[kv].scales_per_row(size) or size
    threads = threads_for(heads * units)
    launch(make_kernel(kv), (tokens, ceil_div(heads * units, threads)), threads, rows, x, slots, units)
