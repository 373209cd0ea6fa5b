"""Masked attention over a block table, as a ladder: each rung adds one idea to the one below.

Every rung has `run(problem, kv)`, which `problem.py` describes. The engine runs the highest that serves a call.

Each walks the table in order, and shares out keys by their place in it. Block numbers, the table's spare entries
and the pool's size play no part, so they cannot change a single bit.
"""

from types import ModuleType

from cuda_kernels.ops.attention import (
    rung1_thread_per_output,
    rung2_online_softmax,
    rung3_shared_scores,
    rung4_warp_reductions,
    rung5_split_keys,
    rung6_grouped_queries,
    rung7_wide_loads,
    rung8_tensor_cores,
    rung9_shared_tiles,
    rung10_warpgroups,
    rung11_ping_pong,
)
from cuda_kernels.ops.attention.join import join
from cuda_kernels.ops.attention.problem import Problem, checked_problem
from refimpl.ops.types import Array, Attended, BlockTable, Rows

RUNGS: list[ModuleType] = [
    rung1_thread_per_output,
    rung2_online_softmax,
    rung3_shared_scores,
    rung4_warp_reductions,
    rung5_split_keys,
    rung6_grouped_queries,
    rung7_wide_loads,
    rung8_tensor_cores,
    rung9_shared_tiles,
    rung10_warpgroups,
    rung11_ping_pong,
]


def attend(
    q: Array,
    keys: Rows,
    values: Rows,
    table: BlockTable,
    positions: Array,
    scale: float,
    window: int | None = None,
) -> Array:
    """Queries [T, H, D] at consecutive positions [T] read the table's chunks -> [T, H, D]."""
    problem = checked_problem(q, keys, values, table, positions, scale, window)
    return best_rung(problem, keys.format).run(problem, keys.format)


def attend_more(
    so_far: Attended, q: Array, keys: Rows, values: Rows, table: BlockTable, positions: Array, scale: float
) -> None:
    """Take the table's chunks into `so_far`, in place. To a rung's splits, `so_far` is just one more."""
    problem = checked_problem(q, keys, values, table, positions, scale, None)
    join(so_far, best_rung(problem, keys.format).run_splits(problem, keys.format))


def best_rung(problem: Problem, kv: str) -> ModuleType:
    if rung9_shared_tiles.serves(problem, kv) and rung9_shared_tiles.pays(problem):
        if not rung10_warpgroups.serves(problem, kv):
            return rung9_shared_tiles
        return rung11_ping_pong if rung11_ping_pong.pays(problem, kv) else rung10_warpgroups
    return rung8_tensor_cores if rung8_tensor_cores.serves(problem, kv) else rung5_split_keys  # 5 serves every case


def on_rung(
    rung: ModuleType,
    q: Array,
    keys: Rows,
    values: Rows,
    table: BlockTable,
    positions: Array,
    scale: float,
    window: int | None = None,
) -> Array:
    return rung.run(checked_problem(q, keys, values, table, positions, scale, window), keys.format)
