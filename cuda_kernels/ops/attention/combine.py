"""Joining the splits: a softmax over their log masses gives each one's weight."""

from cuda_kernels.dialect import LOWEST, WARP, ZERO, Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.attention.problem import Partials
from cuda_kernels.primitives import fast_exp
from cuda_kernels.runtime import ceil_div, empty, launch
from refimpl.ops.types import Array


@specialised
def make_combine_kernel(splits: int, size: int) -> Kernel:
    @cuda.jit
    def combine_kernel(mixed: Array, log_mass: Array, out: Array) -> None:
        """A thread for each output. mixed is [T, H, splits * D], so that its loads lie at constant distances."""
        token, head, part = block_index()
        dim = part * WARP + thread_index()
        if dim >= size:
            return
        logs, values = cuda.local.array(splits, float32), cuda.local.array(splits, float32)
        top = LOWEST
        for split in range(splits):  # all the loads come first, so that their waits overlap
            logs[split], values[split] = log_mass[token, head, split], mixed[token, head, split * size + dim]
            top = max(top, logs[split])
        total = weighted = ZERO
        for split in range(splits):
            weight = fast_exp(logs[split] - top)
            total += weight
            weighted += weight * values[split]
        out[token, head, dim] = weighted / total

    return combine_kernel


def combine(partials: Partials) -> Array:
    """-> [T, H, D]."""
    tokens, heads, splits, size = partials.mixed.shape
    mixed, out = partials.mixed.reshape(tokens, heads, -1), empty(tokens, heads, size)
    launch(
        make_combine_kernel(splits, size), (tokens, heads, ceil_div(size, WARP)), WARP, mixed, partials.log_mass, out
    )
    return out
