"""Rung 5: the keys are split among thread blocks. This is the portable kernel, for every format, shape and card.

One token's 24 heads would keep 24 of an H100's 132 multiprocessors busy. So the table is dealt out to several
*splits*. Each attends to its own keys alone, and `combine` weighs their results by how much of the softmax each held.

Saves no reads, but cuts the longest walk from S keys to S / 32.
"""

from cuda_kernels.dialect import ZERO, Kernel, block_index, cuda, device_function, specialised, thread_index
from cuda_kernels.ops.attention.combine import Partials, combine, empty_partials, log_mass_of, split_count
from cuda_kernels.ops.attention.problem import Problem, launch_per_head, visible_rows
from cuda_kernels.ops.attention.rung2_online_softmax import Running, before_any_key
from cuda_kernels.ops.attention.rung3_shared_scores import make_absorb
from cuda_kernels.ops.attention.rung4_warp_reductions import warp_per_key
from cuda_kernels.runtime import backend
from refimpl.ops.types import Array

BLOCKS_PER_MULTIPROCESSOR = 8  # enough that some can work while others wait for memory
MOST_SPLITS = 32


@device_function
def hand_in(running: Running, partials: Partials) -> None:
    """Write this thread block's split."""
    (token, head, split), dim = block_index(), thread_index()
    if dim < partials.mixed.shape[3]:
        partials.mixed[token, head, split, dim] = ZERO if running.total == ZERO else running.weighted / running.total
    if dim == 0:
        partials.log_mass[token, head, split] = log_mass_of(running.top, running.total)


@specialised
def make_kernel(kv: str) -> Kernel:
    absorb = make_absorb(kv, warp_per_key)

    @cuda.jit
    def split_keys_kernel(problem: Problem, partials: Partials) -> None:
        (token, _, split), running = block_index(), before_any_key()
        for entry in range(split, len(problem.table.blocks), cuda.gridDim.z):
            running = absorb(problem, visible_rows(problem, token, entry), running)
        hand_in(running, partials)

    return split_keys_kernel


def splits_for(problem: Problem) -> int:
    tokens, heads, _ = problem.q.shape
    return split_count(BLOCKS_PER_MULTIPROCESSOR * backend().multiprocessors, tokens * heads, MOST_SPLITS)


def run(problem: Problem, kv: str) -> Array:
    splits = splits_for(problem)
    partials = empty_partials(problem, splits)
    launch_per_head(make_kernel(kv), problem, splits, partials)
    return combine(partials)
