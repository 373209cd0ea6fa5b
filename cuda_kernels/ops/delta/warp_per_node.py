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


def serves(inputs: Inputs) -> bool:
    _, key_size, value_size = inputs.state.shape
    return len(inputs.v) <= MOST_NODES and key_size <= LARGEST_KEY and key_size % WARP == value_size % WARP == 0


@specialised
def make_kernel(key_size: int, warps: int) -> Kernel:
    share, turns, query_gain = key_size // WARP, ceil_div(key_size, warps), float32(1 / math.sqrt(key_size))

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
    def read(memory: Array, vectors: Array, key: int, query: int) -> tuple[float, float]:
        """What both vectors read from this lane's column of the memory [Dk, WARP]."""
        lane, first, by_key, by_query = thread_index() % WARP, in_shared(address(vectors)), ZERO, ZERO
        for row in range(0, key_size, 4):
            of_key, of_query = load_four(first + 4 * (key + row)), load_four(first + 4 * (query + row))
            for index in range(4):
                by_key += of_key[index] * memory[row + index, lane]
                by_query += of_query[index] * memory[row + index, lane]
        return by_key, by_query

    @cuda.jit
    def warp_per_node_kernel(inputs: Inputs, paths: Array, out: Array) -> None:
        vectors = cuda.shared.array(0, FLOATS)  # each node's key, then its query; sized at launch, so aligned
        memory = cuda.shared.array((key_size, WARP), float32)
        corrections = cuda.shared.array((warps, WARP), float32)
        decays = cuda.shared.array(warps, float32)
        lengths = cuda.shared.array(warps, float32)
        (part, head, _), (warp, lane) = block_index(), divmod(thread_index(), WARP)
        node, column, key_head = min(warp, len(out) - 1), part * WARP + lane, key_head_of(inputs, head)
        key, query = 2 * key_size * warp, 2 * key_size * warp + key_size  # spare warps repeat the last node

        rows = cuda.local.array(turns, float32)
        for turn in range(turns):  # stored later, so that no other load waits for these
            rows[turn] = inputs.state[head, min(turn * warps + warp, key_size - 1), column]
        on_path = paths[node, lane] if lane < len(out) else -1  # a lane holds the ancestor of its own depth
        value, (decay, strength) = inputs.v[node, head, column], decay_and_strength(inputs, node, head)
        stage_unit(inputs.k[node, key_head], ONE, vectors, key)
        stage_unit(inputs.q[node, key_head], query_gain, vectors, query)
        for turn in range(turns):
            if turn * warps + warp < key_size:
                memory[turn * warps + warp, lane] = rows[turn]
        length = int32(-warp_max(-float32(WARP if 0 <= on_path < len(out) else lane)))  # the first lane with no node
        if lane == 0:
            decays[warp], lengths[warp] = decay, length
        cuda.syncthreads()

        by_key, by_query = read(memory, vectors, key, query)
        for depth in range(int32(warp_max(lengths[min(lane, warps - 1)]))):
            if depth == length - 1:
                corrections[warp, lane] = strength * (value - decay * by_key)
            cuda.syncthreads()
            if depth < length:
                above = int32(shuffle(float32(on_path), depth))
                its_key, correction = 2 * key_size * above, corrections[above, lane]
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
    launch(kernel, grid, warps * WARP, inputs, paths, out, shared_bytes=4 * 2 * key_size * warps)
