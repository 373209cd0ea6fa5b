"""A solution to the exercise of kernel lesson 5."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

from numba import cuda, float32

from cuda_kernels.dialect import LOWEST, ZERO
from refimpl.course.kernel_exercises import check_attention_kernel


@cuda.jit
def attention_kernel(q, keys, values, blocks, starts, position, scale, out):
    head, dim = cuda.blockIdx.x, cuda.threadIdx.x
    kv_head = head // (q.shape[0] // keys.shape[1])
    scores = cuda.shared.array(4, float32)
    top, total, weighted = LOWEST, ZERO, ZERO
    for entry in range(len(blocks)):
        block, visible = blocks[entry], min(4, position - starts[entry] + 1)
        if dim < visible:
            product = ZERO
            for index in range(q.shape[1]):
                product += q[head, index] * keys[block, kv_head, dim, index]
            scores[dim] = scale * product
        cuda.syncthreads()  # no score is read before it is written
        for row in range(visible):
            new_top = max(top, scores[row])
            shrink, weight = math.exp(top - new_top), math.exp(scores[row] - new_top)
            top, total = new_top, total * shrink + weight
            weighted = weighted * shrink + weight * values[block, kv_head, row, dim]
        cuda.syncthreads()  # nor overwritten while it is still being read
    if total > 0:
        out[head, dim] = weighted / total


print(check_attention_kernel(attention_kernel))
