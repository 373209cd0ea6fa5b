"""Solutions to the exercises of kernel lesson 2."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

from numba import cuda, float32

from refimpl.course.kernel_puzzles import check_copies, check_device_function, check_shared_memory, check_shuffle


@cuda.jit
def halve(x):
    i = cuda.grid(1)
    if i < len(x):
        x[i] /= 2


def halve_often(x, times):
    on_device = cuda.to_device(x)
    blocks = (len(x) + 31) // 32  # rounded up
    for _ in range(times):
        halve[blocks, 32](on_device)
    return on_device.copy_to_host()


@cuda.jit(device=True)
def silu(x):
    return x / (1 + math.exp(-x))


@cuda.jit
def swiglu(gate, up, out):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = silu(gate[i]) * up[i]


@cuda.jit
def last_three(x, out):
    tile = cuda.shared.array(16, float32)
    i = cuda.threadIdx.x
    tile[i] = x[i]
    cuda.syncthreads()
    total = float32(0)
    for j in range(max(i - 2, 0), i + 1):
        total += tile[j]
    out[i] = total


@cuda.jit
def subtract_max(x, out):
    row, lane = cuda.blockIdx.x, cuda.threadIdx.x
    own = top = x[row, lane]
    for offset in (16, 8, 4, 2, 1):
        top = max(top, cuda.shfl_xor_sync(0xFFFFFFFF, top, offset))
    out[row, lane] = own - top


print(check_copies(halve_often))
print(check_device_function(swiglu))
print(check_shared_memory(last_three))
print(check_shuffle(subtract_max))
