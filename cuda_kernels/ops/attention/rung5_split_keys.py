"""Rung 5: the keys are split among thread blocks, as in Flash-Decoding.

One token's 24 heads would keep 24 of an H100's 132 multiprocessors busy. So the table is dealt out to several
*splits*. Each attends to its own keys alone, and `combine` weighs their results by how much of the softmax each held.
This is the engine's portable kernel, for every format, shape and card.

Saves no reads, but cuts the longest walk from S keys to S / 32.
"""

from cuda_kernels.checks import MAX_HEAD_SIZE
from cuda_kernels.dialect import LOWEST, WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of, split_count
from cuda_kernels.ops.attention.problem import Problem, kv_head_of, visible_rows
from cuda_kernels.ops.formats import READERS
from cuda_kernels.primitives import fast_exp
from cuda_kernels.reductions import warp_sum
from cuda_kernels.runtime import backend, launch, threads_for
from refimpl.ops.types import Array

TILE = 64  # keys
BLOCKS_PER_MULTIPROCESSOR = 8  # enough that some can work while others wait for memory
MOST_SPLITS = 32


@specialised
def make_kernel(kv: str) -> Kernel:
    read = READERS[kv]

    @cuda.jit
    def split_keys_kernel(problem: Problem, partials: Partials) -> None:
        token, head, split = block_index()
        query, kv_head = problem.q[token, head], kv_head_of(problem, head)
        dim = min(thread_index(), len(query) - 1)  # the spare threads of the last warp repeat the last dimension
        warp, lane = divmod(thread_index(), WARP)
        scores = cuda.shared.array(TILE, float32)

        top = LOWEST  # the highest score so far
        total = weighted = ZERO  # the sums of exp(score - top), and of that times the value
        for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
            block, first, stop = visible_rows(problem, token, entry)
            for row in range(first, stop, TILE):
                count = min(TILE, stop - row)
                for key in range(warp, count, cuda.blockDim.x // WARP):  # a warp for each key
                    product = ZERO
                    for index in range(lane, len(query), WARP):
                        product += query[index] * read(problem.keys, (block, kv_head, row + key), index)
                    product = warp_sum(product)
                    if lane == 0:
                        scores[key] = product * problem.scale
                cuda.syncthreads()  # no thread reads a score before it is written
                for key in range(count):
                    score, value = scores[key], read(problem.values, (block, kv_head, row + key), dim)
                    new_top = max(top, score)
                    shrink, weight = fast_exp(top - new_top), fast_exp(score - new_top)
                    top, total, weighted = new_top, total * shrink + weight, weighted * shrink + weight * value
                cuda.syncthreads()  # nor writes the next tile's while another still reads these

        if thread_index() == dim:
            partials.mixed[token, head, split, dim] = ZERO if total == ZERO else weighted / total
        if thread_index() == 0:
            partials.log_mass[token, head, split] = log_mass_of(top, total)

    return split_keys_kernel


def splits_for(problem: Problem) -> int:
    tokens, heads, _ = problem.q.shape
    return split_count(BLOCKS_PER_MULTIPROCESSOR * backend().multiprocessors, tokens * heads, MOST_SPLITS)


def run_splits(problem: Problem, kv: str) -> Partials:
    tokens, heads, size = problem.q.shape
    splits = splits_for(problem)
    partials = empty_partials(problem, splits)
    launch(make_kernel(kv), (tokens, heads, splits), threads_for(size, most=MAX_HEAD_SIZE), problem, partials)
    return partials


def run(problem: Problem, kv: str) -> Array:
    return combine(run_splits(problem, kv))
