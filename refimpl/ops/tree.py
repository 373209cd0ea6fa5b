"""Tree attention and tree DeltaNet, to verify a tree of guesses in one pass. Each node sees only its ancestors.

`paths` is int32 [T, T]: row i lists the nodes from the root down to node i, then -1s. The cache is not written,
as the accepted path is known only afterwards.
"""

from collections.abc import Iterator

import numpy as np

from refimpl.ops.attention import masked_attention, visible
from refimpl.ops.delta import causal_conv, delta_rule
from refimpl.ops.partial_attention import attend_alone, join
from refimpl.ops.rows import get_rows
from refimpl.ops.types import Attended, BlockTable, Rows


def tree_attend(
    q: np.ndarray,
    keys: Rows,
    values: Rows,
    table: BlockTable,
    node_keys: Rows,
    node_values: Rows,
    paths: np.ndarray,
    positions: np.ndarray,
    scale: float,
    window: int | None = None,
    so_far: Attended | None = None,
) -> np.ndarray:
    """Each node attends to the text before the root, and to the nodes on its own path. q [T, H, D] -> [T, H, D].

    Node i is at positions[i], the root's plus its depth. Its key and value are row i of one scratch block.
    In exact mode, `so_far` is the attention to the absent chunks, and the answer is joined onto it.
    """
    nodes, used = np.arange(len(q)), table.blocks >= 0
    key_positions = (table.starts[used, None] + np.arange(keys.codes.shape[2])).ravel()
    past = visible(key_positions, positions, window) & (key_positions < positions[0])
    on_path = visible(positions, positions, window) & (paths[:, :, None] == nodes).any(axis=1)

    seen = past.any(axis=0)  # other slots may hold NaN
    k, v = (
        np.concatenate([get_rows(rows, table.blocks[used])[seen], get_rows(scratch, nodes[:1])[nodes]])
        for rows, scratch in ((keys, node_keys), (values, node_values))
    )
    mask = np.concatenate([past[:, seen], on_path], axis=1)
    if so_far is None:
        return masked_attention(q, k, v, mask, scale)
    join(so_far, attend_alone(q, k, v, mask, scale))
    return so_far.mixed


def tree_conv(x: np.ndarray, weight: np.ndarray, history: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """`causal_conv` along each node's path. x [T, F] -> [T, F]."""
    return np.concatenate(
        [causal_conv(x[row], weight, before, after) for row, before, after in _branching(history, paths)]
    )


def tree_delta_rule(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    a_log: np.ndarray,
    dt_bias: np.ndarray,
    state: np.ndarray,
    paths: np.ndarray,
) -> np.ndarray:
    """`delta_rule` along each node's path, with its shapes -> [T, H, Dv]."""
    return np.concatenate(
        [
            delta_rule(q[row], k[row], v[row], a[row], b[row], a_log, dt_bias, before, after)
            for row, before, after in _branching(state, paths)
        ]
    )


def _branching(state: np.ndarray, paths: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each node in turn: its row of the batch, its parent's recurrent state, and a buffer for its own."""
    states = np.empty((len(paths), *state.shape), np.float32)
    for node, path in enumerate(paths):
        ancestors = path[path >= 0][:-1]
        yield slice(node, node + 1), states[ancestors[-1]] if len(ancestors) else state, states[node]
