"""Solutions to the exercises of kernel lesson 1."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

from numba import cuda

from refimpl.course.kernel_puzzles import check_guard, check_map, check_stride_loop, check_two_axes


@cuda.jit
def add(x, y, out):
    i = cuda.threadIdx.x
    out[i] = x[i] + y[i]


@cuda.jit
def relu(x, out):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = max(x[i], 0)


@cuda.jit
def causal_mask(scores, out):
    key, query = cuda.grid(2)
    if query < scores.shape[0] and key < scores.shape[1]:
        out[query, key] = scores[query, key] if key <= query else -math.inf


@cuda.jit
def scale(x, factor, out):
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        out[i] = x[i] * factor


print(check_map(add))
print(check_guard(relu))
print(check_two_axes(causal_mask))
print(check_stride_loop(scale))
