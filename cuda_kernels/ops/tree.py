"""The ops that look back in time, for a tree of guesses. Row i of `paths` [T, T] leads from the root to node i.

NumPy takes the nodes in order and hands each one its parent's state. Here every node has threads of its own, which
walk its whole path: that repeats a little arithmetic, but no node waits for another and no state is stored.
"""

from cuda_kernels.checks import INT32, expect, expect_rows, require
from cuda_kernels.dialect import (
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.activations import silu
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials
from cuda_kernels.ops.attention.problem import (
    Problem,
    checked_problem,
    launch_per_head,
    look_up,
    visible_rows,
    visible_span,
)
from cuda_kernels.ops.attention.rung2_online_softmax import before_any_key
from cuda_kernels.ops.attention.rung3_shared_scores import make_absorb
from cuda_kernels.ops.attention.rung4_warp_reductions import warp_per_key
from cuda_kernels.ops.attention.rung5_split_keys import hand_in, splits_for
from cuda_kernels.ops.delta.inputs import checked_inputs
from cuda_kernels.ops.delta.plain import COLUMNS, QUAD, Steps, make_column_functions, my_column, prepare_steps
from cuda_kernels.ops.formats import stored
from cuda_kernels.runtime import ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Array, BlockTable, Rows


@device_function
def _length(path: Array) -> int:
    """The nodes on a path. Anything that is no node ends it."""
    length = 0
    while length < len(path) and 0 <= path[length] < len(path):
        length += 1
    return length


@specialised
def make_tree_attention_kernel(kv: str, on_path: bool) -> Kernel:
    """The portable attention kernel, in two forms: for the table's rows before the root, and for a node's path."""
    absorb = make_absorb(kv, warp_per_key)

    @cuda.jit
    def tree_attention_kernel(problem: Problem, paths: Array, partials: Partials) -> None:
        (node, _, split), root, running = block_index(), int(problem.positions[0]), before_any_key()
        if on_path:
            oldest, _ = visible_span(problem, node)
            for depth in range(max(oldest - root, 0), _length(paths[node])):
                row = int(paths[node, depth])
                running = absorb(problem, (0, row, row + 1), running)
        else:
            for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
                (block, first, stop), (_, start) = visible_rows(problem, node, entry), look_up(problem.table, entry)
                running = absorb(problem, (block, first, min(stop, root - int(start))), running)
        hand_in(running, partials)

    return tree_attention_kernel


def tree_attend(
    q: Array,
    keys: Rows,
    values: Rows,
    table: BlockTable,
    node_keys: Rows,
    node_values: Rows,
    paths: Array,
    positions: Array,
    scale: float,
    window: int | None = None,
) -> Array:
    """q [T, H, D] -> [T, H, D]. A node's path is one more split, which `combine` weighs like the others."""
    past = checked_problem(q, keys, values, table, positions, scale, window)
    nodes, _, size = q.shape
    expect("paths", paths, (nodes, nodes), INT32)
    for name, scratch in (("node_keys", node_keys), ("node_values", node_values)):
        _, kv_heads, rows, scratch_size = expect_rows(name, scratch)
        alike = (scratch.format, kv_heads, scratch_size) == (keys.format, keys.codes.shape[1], size)
        require(alike and rows >= nodes, f"{name} must be like keys, with a row for each of {nodes} nodes")
    path = past._replace(keys=stored(node_keys), values=stored(node_values))

    splits = splits_for(past)
    partials = empty_partials(past, splits + 1)
    last_split = Partials(*(part[:, :, splits:] for part in partials))
    launch_per_head(make_tree_attention_kernel(keys.format, False), past, splits, paths, partials)
    launch_per_head(make_tree_attention_kernel(keys.format, True), path, 1, paths, last_split)
    return combine(partials)


@cuda.jit
def tree_conv_kernel(x: Array, weight: Array, history: Array, paths: Array, out: Array) -> None:
    node, channel = element()
    if channel >= x.shape[1]:
        return
    total, taps, length = ZERO, weight.shape[1], _length(paths[node])
    for tap in range(taps):
        depth = length - taps + tap  # above the root, the path goes on into the history
        value = x[paths[node, depth], channel] if depth >= 0 else history[len(history) + depth, channel]
        total += value * weight[channel, tap]
    out[node, channel] = silu(total)


def tree_conv(x: Array, weight: Array, history: Array, paths: Array) -> Array:
    """x [T, F], float32 weight [F, taps], history [taps - 1, F] -> [T, F]."""
    nodes, channels = expect("x", x, (None, None))
    _, taps = expect("weight", weight, (channels, None))
    expect("history", history, (taps - 1, channels))
    expect("paths", paths, (nodes, nodes), INT32)
    out = empty(nodes, channels)
    launch_per_element(tree_conv_kernel, nodes, channels, x, weight, history, paths, out)
    return out


@specialised
def make_tree_delta_rule_kernel(key_size: int) -> Kernel:
    share, load_share, advance = make_column_functions(key_size)

    @cuda.jit
    def tree_delta_rule_kernel(steps: Steps, v: Array, state: Array, paths: Array, out: Array) -> None:
        _, head, node = block_index()
        column, is_real = my_column(v.shape[2])
        memory, recalled = cuda.local.array(share, float32), ZERO
        load_share(state[head, :, column], memory)
        for depth in range(_length(paths[node])):
            ancestor = paths[node, depth]
            recalled = advance(memory, steps, ancestor, head, v[ancestor, head, column])
        if is_real and thread_index() % QUAD == 0:
            out[node, head, column] = recalled

    return tree_delta_rule_kernel


def tree_delta_rule(
    q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array, paths: Array
) -> Array:
    """With `delta_rule`'s shapes -> [T, H, Dv]."""
    steps = prepare_steps(checked_inputs(q, k, v, a, b, a_log, dt_bias, state))
    nodes, heads, value_size = v.shape
    expect("paths", paths, (nodes, nodes), INT32)
    out, grid = empty(*v.shape), (ceil_div(value_size, COLUMNS), heads, nodes)
    launch(make_tree_delta_rule_kernel(k.shape[2]), grid, WARP, steps, v, state, paths, out)
    return out
