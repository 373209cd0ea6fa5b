"""What every rung is given, and which of its rows a query may read."""

from typing import NamedTuple

from cuda_kernels.checks import INT32, expect, expect_groups, expect_rows, require
from cuda_kernels.dialect import device_function, int32, uint32
from cuda_kernels.ops.formats import Stored, stored
from refimpl.ops.types import Array, BlockTable, Rows
from refimpl.support.errors import whole_number

NO_WINDOW = 2**31  # wider than any text


class Problem(NamedTuple):
    q: Array  # [T, H, D]
    keys: Stored
    values: Stored
    table: BlockTable
    positions: Array  # [T]
    scale: float
    window: int


def checked_problem(
    q: Array, keys: Rows, values: Rows, table: BlockTable, positions: Array, scale: float, window: int | None
) -> Problem:
    _, kv_heads, _, size = shape = expect_rows("keys", keys)
    alike = expect_rows("values", values) == shape and values.format == keys.format
    require(alike, "keys and values must have the same format and shape")
    tokens, heads, _ = expect("q", q, (None, None, size))
    require(tokens > 0, "q must have at least one token")
    expect_groups(heads, kv_heads)
    expect("table.starts", table.starts, expect("table.blocks", table.blocks, (None,), INT32), INT32)
    if table.until is not None:
        expect("table.until", table.until, table.blocks.shape, INT32)
    expect("positions", positions, (tokens,), INT32)
    reach = NO_WINDOW if window is None else min(whole_number("window", window, 1), NO_WINDOW)

    return Problem(q, stored(keys), stored(values), table, positions, float(scale), reach)


def group_size(problem: Problem) -> int:
    """How many query heads read each KV head."""
    return problem.q.shape[1] // problem.keys.codes.shape[1]


@device_function
def kv_head_of(problem: Problem, head: int) -> int:
    """The KV head that a query head reads, under grouped-query attention."""
    return head * problem.keys.codes.shape[1] // problem.q.shape[1]


@device_function
def query_at(problem: Problem, kv_head: int, group: int, index: int) -> tuple[int, int]:
    """With a KV head's queries lined up, the token and head of number `index`. Past the last, the last again."""
    token, within = divmod(uint32(min(index, len(problem.q) * group - 1)), uint32(group))
    return token, kv_head * group + within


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
