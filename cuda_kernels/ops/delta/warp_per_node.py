"""The delta rule for a small tree of guesses, with a warp for each node and a lane for each column of the memory.

A node needs only what its key and its query read from its memory, and not that memory itself. A token j turns M into
decay * M + k_j correction_j, so whatever a vector x reads changes in the same way:

    x M  ->  decay * x M + (x . k_j) * correction_j

So every node reads the memory from before the root, all at once, and then follows its path with two numbers a column.
The nodes of one depth work out their corrections together, for those below them to use.
"""

import math

from cuda_kernels.dialect import (
    FLOATS,
    ONE,
    WARP,
    ZERO,
    Kernel,
    block_index,
    cuda,
    device_function,
    float32,
    int32,
    specialised,
    thread_index,
)
from cuda_kernels.ops.delta.inputs import Inputs, decay_and_strength, key_head_of, unit_gain
from cuda_kernels.primitives import address, in_shared, load_four, shuffle
from cuda_kernels.reductions import warp_max, warp_sum
from cuda_kernels.runtime import ceil_div, launch
from refimpl.ops.types import Array

MOST_NODES = 32  # the warps that a thread block can have
LARGEST_KEY = 128
GAP = 4  # floats after each vector in shared memory, so that the lanes' columns start in different banks


def serves(inputs: Inputs) -> bool:
    _, key_size, value_size = inputs.state.shape
    return len(inputs.v) <= MOST_NODES and key_size <= LARGEST_KEY and key_size % WARP == value_size % WARP == 0


@specialised
def make_kernel(key_size: int, warps: int) -> Kernel:
    share, turns, pitch = key_size // WARP, ceil_div(key_size, warps), key_size + GAP
    query_gain = float32(1 / math.sqrt(key_size))

    @device_function
    def stage_unit(x: Array, gain: float, vectors: Array, start: int) -> None:
        """A warp brings x [Dk] to length `gain`, and puts it in shared memory."""
        own, lane, squares = cuda.local.array(share, float32), thread_index() % WARP, ZERO
        for index in range(share):
            own[index] = x[index * WARP + lane]
            squares += own[index] * own[index]
        gain *= unit_gain(warp_sum(squares))
        for index in range(share):
            vectors[start + index * WARP + lane] = own[index] * gain

    @device_function
    def overlap(vectors: Array, left: int, right: int) -> float:
        """A warp takes the dot product of the vectors that start at these two places."""
        lane, total = thread_index() % WARP, ZERO
        for index in range(share):
            total += vectors[left + index * WARP + lane] * vectors[right + index * WARP + lane]
        return warp_sum(total)

    @device_function
    def read(vectors: Array, column: int, key: int, query: int) -> tuple[float, float]:
        """One lane takes the dot products of its column of the memory with both vectors."""
        at, by_key, by_query = in_shared(address(vectors)), ZERO, ZERO
        for _ in range(key_size // 4):
            held, of_key, of_query = load_four(at + 4 * column), load_four(at + 4 * key), load_four(at + 4 * query)
            for index in range(4):
                by_key += of_key[index] * held[index]
                by_query += of_query[index] * held[index]
            at = at + 16
        return by_key, by_query

    @cuda.jit
    def warp_per_node_kernel(inputs: Inputs, paths: Array, out: Array) -> None:
        vectors = cuda.shared.array(0, FLOATS)  # each node's key, then their queries, then the memory's columns
        corrections = cuda.shared.array((warps, WARP), float32)
        decays = cuda.shared.array(warps, float32)
        lengths = cuda.shared.array(warps, float32)
        (part, head, _), (warp, lane) = block_index(), divmod(thread_index(), WARP)
        node = min(warp, len(out) - 1)  # spare warps repeat the last
        column, key_head = part * WARP + lane, key_head_of(inputs, head)
        key, query, own_column = warp * pitch, (warps + warp) * pitch, (2 * warps + lane) * pitch  # in `vectors`

        # Stage the inputs. The warps share out the memory's rows, and each brings its own node's key and query.
        rows = cuda.local.array(turns, float32)
        for turn in range(turns):  # stored later, so that no other load waits for these
            rows[turn] = inputs.state[head, min(turn * warps + warp, key_size - 1), column]
        on_path = paths[node, lane] if lane < len(out) else -1  # a lane holds the ancestor of its own depth
        value, (decay, strength) = inputs.v[node, head, column], decay_and_strength(inputs, node, head)
        stage_unit(inputs.k[node, key_head], ONE, vectors, key)
        stage_unit(inputs.q[node, key_head], query_gain, vectors, query)
        for turn in range(turns):
            if turn * warps + warp < key_size:
                vectors[own_column + turn * warps + warp] = rows[turn]
        length = int32(-warp_max(-float32(WARP if 0 <= on_path < len(out) else lane)))  # the first lane with no node
        if lane == 0:
            decays[warp], lengths[warp] = decay, length
        cuda.syncthreads()

        # Read the old memory, and then go down the tree a depth at a time. A node's last step is its own.
        by_key, by_query = read(vectors, own_column, key, query)
        for depth in range(int32(warp_max(lengths[min(lane, warps - 1)]))):
            if depth == length - 1:
                corrections[warp, lane] = strength * (value - decay * by_key)
            cuda.syncthreads()
            if depth < length:
                above = int32(shuffle(float32(on_path), depth))
                its_key, correction = above * pitch, corrections[above, lane]
                by_key = decays[above] * by_key + overlap(vectors, key, its_key) * correction
                by_query = decays[above] * by_query + overlap(vectors, query, its_key) * correction
        if warp == node:
            out[node, head, column] = by_query

    warp_per_node_kernel.most_registers = 40  # so that a multiprocessor holds two thread blocks of 24 warps
    return warp_per_node_kernel


def run(inputs: Inputs, paths: Array, out: Array) -> None:
    heads, key_size, value_size = inputs.state.shape
    warps = 8 * ceil_div(len(paths), 8)  # so that trees of similar sizes share a kernel
    kernel, grid = make_kernel(key_size, warps), (value_size // WARP, heads)
    launch(kernel, grid, warps * WARP, inputs, paths, out, shared_bytes=4 * (2 * warps + WARP) * (key_size + GAP))
