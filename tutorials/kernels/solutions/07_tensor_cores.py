"""A solution to the exercise of kernel lesson 7."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

from numba import cuda

from cuda_kernels.dialect import ZERO
from cuda_kernels.primitives import mma, pack_halves
from refimpl.course.kernel_exercises import check_scores_kernel


@cuda.jit
def scores_kernel(q, keys, out):
    quad, member = divmod(cuda.threadIdx.x, 4)
    c0 = c1 = c2 = c3 = ZERO
    for first in (0, 16):
        m = first + 2 * member
        a0 = pack_halves(q[quad, m], q[quad, m + 1])
        a1 = pack_halves(q[quad + 8, m], q[quad + 8, m + 1])
        a2 = pack_halves(q[quad, m + 8], q[quad, m + 9])
        a3 = pack_halves(q[quad + 8, m + 8], q[quad + 8, m + 9])
        b0 = pack_halves(keys[quad, m], keys[quad, m + 1])  # neighbours in memory: this is why B is dealt out so
        b1 = pack_halves(keys[quad, m + 8], keys[quad, m + 9])
        c0, c1, c2, c3 = mma(a0, a1, a2, a3, b0, b1, c0, c1, c2, c3)
    key = 2 * member
    out[quad, key], out[quad, key + 1] = c0, c1
    out[quad + 8, key], out[quad + 8, key + 1] = c2, c3


print(check_scores_kernel(scores_kernel))
