"""A solution to the exercise of kernel lesson 3."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

from numba import cuda

from refimpl.course.kernel_exercises import check_set_rows_kernel


@cuda.jit
def set_rows_kernel(pool, x, slots):
    token, head, dim = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x
    blocks, _, chunk, _ = pool.shape
    slot = slots[token]
    if 0 <= slot < blocks * chunk:
        pool[slot // chunk, head, slot % chunk, dim] = x[token, head, dim]


print(check_set_rows_kernel(set_rows_kernel))
