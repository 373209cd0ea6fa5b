"""A solution to the exercise of kernel lesson 6."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

from numba import cuda

from cuda_kernels.dialect import LOWEST, ZERO
from refimpl.course.kernel_exercises import check_combine_kernel


@cuda.jit
def combine_kernel(mixed, log_mass, out):
    head, dim = cuda.blockIdx.x, cuda.threadIdx.x
    top, total, weighted = LOWEST, ZERO, ZERO
    for split in range(log_mass.shape[1]):
        top = max(top, log_mass[head, split])
    for split in range(log_mass.shape[1]):
        weight = math.exp(log_mass[head, split] - top)
        total += weight
        weighted += weight * mixed[head, split, dim]
    out[head, dim] = weighted / total


print(check_combine_kernel(combine_kernel))
