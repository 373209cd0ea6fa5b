"""Joining the splits: a softmax over their log masses gives each one's weight."""

import math

from cuda_kernels.dialect import LOWEST, ZERO, Kernel, cuda, float32, specialised
from cuda_kernels.ops.attention.problem import Partials
from cuda_kernels.runtime import ceil_div, empty, launch, threads_for
from refimpl.ops.types import Array


@specialised
def make_combine_kernel(splits: int) -> Kernel:
    @cuda.jit
    def combine_kernel(partials: Partials, out: Array) -> None:
        token, head = cuda.blockIdx.x, cuda.blockIdx.y
        dim = cuda.blockIdx.z * cuda.blockDim.x + cuda.threadIdx.x
        if dim >= out.shape[2]:
            return
        log_mass = cuda.local.array(splits, float32)
        mixed = cuda.local.array(splits, float32)
        top = LOWEST
        for split in range(splits):  # all the loads come first, so that their waits overlap
            log_mass[split] = partials.log_mass[split, token, head]
            mixed[split] = partials.mixed[split, token, head, dim]
            top = max(top, log_mass[split])
        total = weighted = ZERO
        for split in range(splits):
            weight = math.exp(log_mass[split] - top)
            total += weight
            weighted += weight * mixed[split]
        out[token, head, dim] = weighted / total

    return combine_kernel


def combine(partials: Partials) -> Array:
    """-> [T, H, D]."""
    splits, tokens, heads, size = partials.mixed.shape
    out, threads = empty(tokens, heads, size), threads_for(size, most=64)
    launch(make_combine_kernel(splits), (tokens, heads, ceil_div(size, threads)), threads, partials, out)
    return out
