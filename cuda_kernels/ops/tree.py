"""The ops that look back in time, for a tree of guesses. Row i of `paths` [T, T] leads from the root to node i.

NumPy takes the nodes in order and hands each one its parent's state. Here every node has threads of its own, which
walk its whole path: that repeats a little arithmetic, but no node waits for another and no state is stored.
Small trees have a faster delta rule, in `delta/warp_per_node.py`.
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
from cuda_kernels.ops.attention import best_rung
from cuda_kernels.ops.attention.absorb import before_any_key, hand_in, launch_per_head, make_absorb
from cuda_kernels.ops.attention.combine import Partials, empty_partials
from cuda_kernels.ops.attention.join import join
from cuda_kernels.ops.attention.problem import Problem, checked_problem, look_up, visible_rows, visible_span
from cuda_kernels.ops.delta import warp_per_node
from cuda_kernels.ops.delta.inputs import checked_inputs
from cuda_kernels.ops.delta.plain import COLUMNS, QUAD, Steps, make_column_functions, my_column, prepare_steps
from cuda_kernels.ops.formats import stored
from cuda_kernels.runtime import backend, ceil_div, element, empty, launch, launch_per_element
from refimpl.ops.types import Array, Attended, BlockTable, Rows


@device_function
def path_length(path: Array) -> int:
    """The nodes on a path. Anything that is no node ends it."""
    length = 0
    while length < len(path) and 0 <= path[length] < len(path):
        length += 1
    return length


@specialised
def make_tree_attention_kernel(kv: str) -> Kernel:
    absorb = make_absorb(kv)

    @cuda.jit
    def tree_attention_kernel(past: Problem, tree: Problem, paths: Array, common: int, own: Partials) -> None:
        """The few keys that differ between nodes: its path, and in a window those older than the `common` latest."""
        (node, _, _), root, running = block_index(), int(past.positions[0]), before_any_key()
        oldest, _ = visible_span(past, node)
        if max(oldest, 0) < root - common:
            for entry in range(len(past.table.blocks)):
                (block, first, stop), (_, start) = visible_rows(past, node, entry), look_up(past.table, entry)
                running = absorb(past, (block, first, min(stop, root - common - int(start))), running)
        for depth in range(max(oldest - root, 0), path_length(paths[node])):
            row = int(paths[node, depth])
            running = absorb(tree, (0, row, row + 1), running)
        hand_in(running, own)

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
    so_far: Attended | None = None,
) -> Array:
    """q [T, H, D] -> [T, H, D].

    Nearly all keys lie before the root, and every node sees them. For those the nodes are ordinary queries that all
    stand at the position before the root, so the tensor cores serve them. The rest are joined on.
    """
    past = checked_problem(q, keys, values, table, positions, scale, window)
    nodes, _, size = q.shape
    expect("paths", paths, (nodes, nodes), INT32)
    for name, scratch in (("node_keys", node_keys), ("node_values", node_values)):
        _, kv_heads, rows, scratch_size = expect_rows(name, scratch)
        alike = (scratch.format, kv_heads, scratch_size) == (keys.format, keys.codes.shape[1], size)
        require(alike and rows >= nodes, f"{name} must be like keys, with a row for each of {nodes} nodes")
    tree = past._replace(keys=stored(node_keys), values=stored(node_values))

    common, own = max(past.window - nodes, 0), empty_partials(past, splits=1)
    launch_per_head(make_tree_attention_kernel(keys.format), past, tree, paths, common, own)
    if so_far is None:
        so_far = Attended(own.mixed[:, :, 0], own.log_mass[:, :, 0])
    else:
        join(so_far, own)
    if common:
        before_root = past._replace(positions=backend().arrays.minimum(positions, positions[:1] - 1), window=common)
        join(so_far, best_rung(before_root, keys.format).run_splits(before_root, keys.format))
    return so_far.mixed


@cuda.jit
def tree_conv_kernel(x: Array, weight: Array, history: Array, paths: Array, out: Array) -> None:
    node, channel = element()
    if channel >= x.shape[1]:
        return
    total, conv_size, length = ZERO, weight.shape[1], path_length(paths[node])
    for offset in range(conv_size):
        depth = length - conv_size + offset  # above the root, the path goes on into the history
        value = x[paths[node, depth], channel] if depth >= 0 else history[len(history) + depth, channel]
        total += value * weight[channel, offset]
    out[node, channel] = silu(total)


def tree_conv(x: Array, weight: Array, history: Array, paths: Array) -> Array:
    """x [T, F], float32 weight [F, conv_size], history [conv_size - 1, F] -> [T, F]."""
    nodes, channels = expect("x", x, (None, None))
    _, conv_size = expect("weight", weight, (channels, None))
    expect("history", history, (conv_size - 1, channels))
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
        for depth in range(path_length(paths[node])):
            ancestor = paths[node, depth]
            recalled = advance(memory, steps, ancestor, head, v[ancestor, head, column])
        if is_real and thread_index() % QUAD == 0:
            out[node, head, column] = recalled

    return tree_delta_rule_kernel


def tree_delta_rule(
    q: Array, k: Array, v: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array, paths: Array
) -> Array:
    """With `delta_rule`'s shapes -> [T, H, Dv]."""
    inputs = checked_inputs(q, k, v, a, b, a_log, dt_bias, state)
    nodes, heads, value_size = v.shape
    expect("paths", paths, (nodes, nodes), INT32)
    out, grid = empty(*v.shape), (ceil_div(value_size, COLUMNS), heads, nodes)
    if warp_per_node.serves(inputs):
        warp_per_node.run(inputs, paths, out)
    else:
        launch(make_tree_delta_rule_kernel(k.shape[2]), grid, WARP, prepare_steps(inputs), v, state, paths, out)
    return out
