"""`set_rows`, which quantises keys or values and writes them to their slots, as a ladder.

Every rung has `run(rows, x, slots, kv)` and writes the same bytes. The engine runs the last. Only that one stores
tq3_0, whose rotation needs the threads of a group to work together.
"""

from types import ModuleType

from cuda_kernels.checks import INT32, expect, expect_rows, require
from cuda_kernels.ops.formats import stored
from cuda_kernels.ops.storing import rung1_thread_per_row, rung2_thread_per_group, rung3_warp_per_group
from cuda_kernels.runtime import backend
from refimpl.ops.rows import check_slots
from refimpl.ops.types import Array, Rows

RUNGS: list[ModuleType] = [rung1_thread_per_row, rung2_thread_per_group, rung3_warp_per_group]


def set_rows(rows: Rows, x: Array, slots: Array, *, trusted: bool = False) -> None:
    """Store x [T, G, D] at slots [T].

    To refuse a slot outside the pool, the host has to wait for the device and read them. `trusted` skips that, as a
    CUDA graph requires. Such a slot is then left unwritten.
    """
    on_rung(RUNGS[-1], rows, x, slots, trusted=trusted)


def on_rung(rung: ModuleType, rows: Rows, x: Array, slots: Array, *, trusted: bool = False) -> None:
    _, heads, _, size = expect_rows("rows", rows)
    tokens, _, _ = expect("x", x, (None, heads, size))
    expect("slots", slots, (tokens,), INT32)
    require(rows.format in rung.WRITERS, f"this rung does not store {rows.format}; use the last")
    if not trusted:
        check_slots(rows, backend().read(slots))
    rung.run(stored(rows), x, slots, rows.format)
