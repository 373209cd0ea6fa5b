"""`combine`, for keys that arrive a piece at a time: a piece's splits are joined onto the answer so far."""

import math

from cuda_kernels.checks import MAX_HEAD_SIZE, expect
from cuda_kernels.dialect import block_index, cuda, thread_index
from cuda_kernels.ops.attention.combine import Partials
from cuda_kernels.runtime import launch, threads_for
from refimpl.ops.types import Attended


@cuda.jit
def join_kernel(so_far: Attended, partials: Partials) -> None:
    """A thread block for each token and head, and a thread for each dimension."""
    (token, head, _), (_, _, splits, size) = block_index(), partials.mixed.shape
    dim = min(thread_index(), size - 1)
    top = before = so_far.log_mass[token, head]
    for split in range(splits):
        top = max(top, partials.log_mass[token, head, split])
    total = math.exp(before - top)
    weighted = total * so_far.mixed[token, head, dim]
    for split in range(splits):
        weight = math.exp(partials.log_mass[token, head, split] - top)
        total += weight
        weighted += weight * partials.mixed[token, head, split, dim]
    cuda.syncthreads()  # every thread has read what is about to be overwritten
    if thread_index() < size:
        so_far.mixed[token, head, dim] = weighted / total
    if thread_index() == 0:
        so_far.log_mass[token, head] = top + math.log(total)


def join(so_far: Attended, partials: Partials) -> None:
    tokens, heads, _, size = partials.mixed.shape
    expect("so_far.mixed", so_far.mixed, (tokens, heads, size))
    expect("so_far.log_mass", so_far.log_mass, (tokens, heads))
    launch(join_kernel, (tokens, heads), threads_for(size, most=MAX_HEAD_SIZE), so_far, partials)
