"""Masked attention over a block table, with the keys split among thread blocks.

One token's query heads are too little work to fill a GPU. So the table is dealt out to several *splits*. Each
attends to its own keys alone, and `combine` weighs their results by how much of the softmax each one held.

Keys are dealt out by their place in the table, and the number of splits depends on the shape of q and on the card.
Block numbers, the table's spare entries and the pool's size play no part, so they cannot change a single bit.
"""

from cuda_kernels.checks import INT32, expect, expect_groups, expect_rows, require
from cuda_kernels.ops.attention import portable, tensor_cores
from cuda_kernels.ops.attention.combine import combine
from cuda_kernels.ops.attention.problem import NO_WINDOW, Problem
from cuda_kernels.ops.formats import stored
from refimpl.errors import whole_number
from refimpl.ops.types import Array, BlockTable, Rows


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
    method = tensor_cores if tensor_cores.serves(problem, keys.format) else portable
    return combine(method.attend_in_splits(problem, keys.format))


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
