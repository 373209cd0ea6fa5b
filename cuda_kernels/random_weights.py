"""Random weights, for timing a model without its checkpoint."""

import math

from cuda_kernels.dialect import ONE, cuda, float32, uint64
from cuda_kernels.primitives import to_bfloat
from cuda_kernels.runtime import BFLOAT16, ceil_div, empty, launch, threads_for
from refimpl.ops.types import Array

# SplitMix64's constants.
STEP, FIRST_MIX, SECOND_MIX = uint64(0x9E3779B97F4A7C15), uint64(0xBF58476D1CE4E5B9), uint64(0x94D049BB133111EB)
TO_FRACTION = float32(2**-24)


@cuda.jit
def random_kernel(out: Array, deviation: float, seed: int) -> None:
    """Each element is a hash of the seed and its own index, so there is no generator state to keep."""
    index = cuda.grid(1)
    if index < len(out):
        bits = uint64(seed) * FIRST_MIX + uint64(index + 1) * STEP
        bits = (bits ^ bits >> uint64(30)) * FIRST_MIX
        bits = (bits ^ bits >> uint64(27)) * SECOND_MIX
        bits ^= bits >> uint64(31)
        # Box and Muller: two even draws make a normal one.
        radius = math.sqrt(float32(-2) * math.log(ONE - float32(bits >> uint64(40)) * TO_FRACTION))
        angle = float32(2 * math.pi) * float32(bits & uint64(0xFFFFFF)) * TO_FRACTION
        out[index] = to_bfloat(deviation * radius * math.cos(angle))


def random_weights(shape: tuple[int, ...], deviation: float, seed: int) -> Array:
    """Normal bfloat16 values around 0, written straight into place."""
    out = empty(math.prod(shape), dtype=BFLOAT16)
    threads = threads_for(out.size)
    launch(random_kernel, (ceil_div(out.size, threads),), threads, out, float(deviation), int(seed) % 2**63)
    return out.reshape(shape)
