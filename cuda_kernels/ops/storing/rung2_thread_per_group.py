"""Rung 2: a thread for each group, since groups share nothing.

Saves no bytes, but cuts a thread's chain of loads from 2 * D to 64, and in f16 from D to 1.
"""

from cuda_kernels.dialect import Kernel, cuda, specialised
from cuda_kernels.ops.formats import Stored
from cuda_kernels.ops.storing.rung1_thread_per_row import WRITERS, place_of, units_in
from cuda_kernels.runtime import element, launch_per_element
from refimpl.ops.types import Array


@specialised
def make_kernel(kv: str) -> Kernel:
    write = WRITERS[kv]

    @cuda.jit
    def thread_per_group_kernel(rows: Stored, x: Array, slots: Array, units: int) -> None:
        token, column = element()
        head, unit = divmod(column, units)
        inside, place = place_of(rows, slots[token], head)
        if inside and head < x.shape[1]:
            write(rows, place, x[token, head], unit)

    return thread_per_group_kernel


def run(rows: Stored, x: Array, slots: Array, kv: str) -> None:
    tokens, heads, size = x.shape
    units = units_in(size, kv)
    launch_per_element(make_kernel(kv), tokens, heads * units, rows, x, slots, units)
