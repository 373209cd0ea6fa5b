"""What every attention kernel takes and gives."""

import math
from typing import NamedTuple

from cuda_kernels.dialect import LOWEST, ZERO, device_function, int32
from cuda_kernels.ops.formats import Stored
from cuda_kernels.runtime import empty
from refimpl.ops.types import Array, BlockTable

NO_WINDOW = 2**31  # wider than any text


class Problem(NamedTuple):
    q: Array  # [T, H, D]
    keys: Stored
    values: Stored
    table: BlockTable
    positions: Array  # [T]
    scale: float
    window: int


class Partials(NamedTuple):
    """Each split's answer. One that saw no key gives zeros, and a log mass of LOWEST."""

    mixed: Array  # [T, H, splits, D]: attention over that split's keys alone
    log_mass: Array  # [T, H, splits]: the log of its softmax's denominator


def empty_partials(problem: Problem, splits: int) -> Partials:
    tokens, heads, size = problem.q.shape
    return Partials(empty(tokens, heads, splits, size), empty(tokens, heads, splits))


@device_function
def look_up(table: BlockTable, entry: int) -> tuple[int, int]:
    """An entry's block and first position. Past its end, a table reads like its unused entries."""
    if entry < len(table.blocks):
        return table.blocks[entry], table.starts[entry]
    return int32(-1), int32(-1)


@device_function
def visible_span(problem: Problem, token: int) -> tuple[int, int]:
    """The oldest and the newest position that a token may read."""
    newest = int(problem.positions[token])
    return newest - problem.window + 1, newest


@device_function
def has_left(until: Array | None, entry: int, position: int) -> bool:
    """Was this entry's chunk evicted before the query at `position`? Without `until`, it compiles to nothing."""
    return False if until is None else position >= until[entry]


@device_function
def visible_rows(problem: Problem, token: int, entry: int) -> tuple[int, int, int]:
    """An entry's block, and the range of its rows that a token reads: (block, first, stop). It may be empty.

    The other rows may hold NaN, so they must be left out, and not weighed by 0.
    """
    capacity, _, chunk, _ = problem.keys.codes.shape
    (block, start), (oldest, newest) = look_up(problem.table, entry), visible_span(problem, token)
    if not 0 <= block < capacity or has_left(problem.table.until, entry, newest):
        return 0, 0, 0
    return int(block), max(oldest - int(start), 0), min(newest - int(start) + 1, chunk)


@device_function
def log_mass_of(top: float, total: float) -> float:
    """From a running softmax: the highest score, and the sum of exp(score - top)."""
    return LOWEST if total == ZERO else top + math.log(total)


def split_count(room: int, blocks_per_split: int, most: int) -> int:
    """As many splits as a card with `room` for so many thread blocks can run at once.

    From 8 on it is a power of two, which shares out the usual pool sizes evenly.
    """
    fitting = min(max(room // blocks_per_split, 1), most)
    return fitting if fitting < 8 else 1 << fitting.bit_length() - 1
