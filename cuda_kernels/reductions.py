"""Sums and maxima over threads. Every thread must call them, and every thread gets the result.

The order is fixed, so the bits are the same on every run. An atomic addition would not give that.
"""

from cuda_kernels.dialect import WARP, ZERO, cuda, device_function, float32, thread_index
from cuda_kernels.primitives import shuffle_xor

MAX_WARPS = 32  # in a thread block


@device_function
def warp_sum(x: float) -> float:
    for step in range(5):  # lanes 16, 8, 4, 2 and 1 apart swap their sums
        x += shuffle_xor(x, 16 >> step)
    return x


@device_function
def warp_max(x: float) -> float:
    for step in range(5):
        x = max(x, shuffle_xor(x, 16 >> step))
    return x


@device_function
def quad_sum(x: float) -> float:
    """Over four neighbouring lanes."""
    x += shuffle_xor(x, 1)
    return x + shuffle_xor(x, 2)


@device_function
def quad_max(x: float) -> float:
    x = max(x, shuffle_xor(x, 1))
    return max(x, shuffle_xor(x, 2))


@device_function
def block_sum(x: float) -> float:
    """Over a thread block of whole warps.

    Within a kernel, call it from one function only: Numba would otherwise link its shared array twice, and fail.
    """
    of_warp = cuda.shared.array(MAX_WARPS, float32)
    of_warp[thread_index() // WARP] = warp_sum(x)
    cuda.syncthreads()
    lane = thread_index() % WARP
    total = warp_sum(of_warp[lane] if lane * WARP < cuda.blockDim.x else ZERO)
    cuda.syncthreads()  # so that the next call may write `of_warp`
    return total
