# %% [markdown]
# # 2. Copies, shared memory and warps
#
# So far each thread has worked alone. But a sum, a maximum or a softmax needs numbers that other threads hold.
# **Where does a GPU keep its data, and how do threads pass it to each other?**
#
# There are five places, from far and large to near and small:
#
# | Place | Who can use it | On an H100 |
# |---|---|---|
# | Host memory, where NumPy's arrays are | the CPU | across the PCIe bus |
# | *Global* memory, on the GPU (the *device*) | every thread | 80 GB |
# | The *hardware cache*, which keeps recently used parts of global memory | every thread, without asking | 50 MB |
# | *Shared* memory | one thread block | up to 227 KiB |
# | *Registers*, which hold local variables | one thread | up to 255, of 4 bytes each |
#
# The hardware cache has nothing to do with a model's KV cache, which is an array in global memory.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from numba import cuda, float32

from refimpl.course.kernel_pictures import draw_shuffles, draw_warps
from refimpl.course.kernel_puzzles import check_copies, check_device_function, check_shared_memory, check_shuffle
from refimpl.course.kernel_stepper import step_through
from refimpl.course.kernel_watcher import Race, watching
from refimpl.course.pictures import canvas, show

# %% [markdown]
# ## Copies between host and device
#
# A kernel cannot work on a NumPy array where it lies. In lesson 1 Numba hid that: it copied each array to the device
# before the launch, and back after it.


# %%
@cuda.jit
def halve(x):
    i = cuda.grid(1)
    if i < len(x):
        x[i] /= 2


# %% [markdown]
# **Predict.** We launch `halve` three times on one NumPy array. How many copies cross the bus?

# %% tags=["answer"]
x = np.full(8, 80, np.float32)
with watching() as traffic:
    for _ in range(3):
        halve[1, 8](x)
print(x, traffic.copies)
assert len(traffic.copies) == 6

# %% [markdown] tags=["answer"]
# Six, and four of them are wasted. The bus is some fifty times slower than the GPU's own memory, so the copies would
# take far longer than the kernel.

# %% [markdown]
# So real programs make their copies by hand, and leave data on the device between launches. A KV cache stays there for
# a whole conversation.
#
# - `cuda.to_device(array)` copies a NumPy array to the device, and returns a *device array*.
# - `cuda.device_array(shape, dtype)` makes room there for an output, and copies nothing.
# - `device_array.copy_to_host()` returns a NumPy array. A launch returns at once, while the GPU is still working; this
#   call waits for it.

# %%
with watching() as traffic:
    on_device = cuda.to_device(np.full(8, 80, np.float32))
    halve[1, 8](on_device)
    print(on_device.copy_to_host(), traffic.copies)

# %% [markdown]
# ## Exercise 5: copies
#
# This time you write the *host code*: an ordinary function that launches `halve` a number of times, with only one copy
# each way. Use thread blocks of 32, and enough of them for `x`, whatever its length.


# %%
def halve_often(x, times):
    """Return a new NumPy array, x / 2 ** times. Leave x as it is."""
    # The gap: about five lines.


print(check_copies(halve_often))

# %% [markdown]
# ## Device functions
#
# A kernel is compiled for the GPU, so it cannot call ordinary Python functions. It can call a *device function*, which
# is marked `@cuda.jit(device=True)` and is compiled along with it. Unlike a kernel, a device function is called in the
# usual way, by one thread, and may return a value.


# %%
@cuda.jit(device=True)
def clamp(value, limit):
    return min(max(value, -limit), limit)


@cuda.jit
def clip(x):
    i = cuda.grid(1)
    if i < len(x):
        x[i] = clamp(x[i], 2)


x = np.float32([-5, -1, 1, 5])
clip[1, 4](x)
print(x)

# %% [markdown]
# ## Exercise 6: a device function
#
# The MLPs of Llama and Qwen use *SwiGLU*: `silu(gate) * up`, where `silu(x)` is `x / (1 + exp(-x))`. Make `silu` a
# device function, and call it from the kernel. Use `math.exp`, and remember the guard.


# %%
def silu(x):
    """One number -> one number."""
    # The gap: one line here, and one above the `def`.


@cuda.jit
def swiglu(gate, up, out):
    """out = silu(gate) * up."""
    # The gap: three lines.


print(check_device_function(swiglu))

# %% [markdown]
# ## Shared memory and barriers
#
# `cuda.shared.array(shape, dtype)` gives each thread block one small, fast array that all of its threads see. The shape
# must be a constant, and the array starts with whatever was there before, not with zeros. (Lesson 4 shows how to choose
# a size at the launch.)
#
# Threads run in no fixed order, so a thread cannot just read what another is meant to have written. It must first wait
# at a *barrier*, `cuda.syncthreads()`, which no thread of the thread block passes until all have reached it. The usual
# pattern is: each thread loads one element, all meet at a barrier, and then each reads whichever elements it likes.


# %%
@cuda.jit
def reverse(x, out):
    tile = cuda.shared.array(8, float32)
    i = cuda.threadIdx.x
    tile[i] = x[i]
    cuda.syncthreads()
    out[i] = tile[7 - i]


x, out = np.arange(10, 90, 10, dtype=np.float32), np.zeros(8, np.float32)
with watching() as traffic:
    reverse[1, 8](x, out)
assert np.array_equal(out, x[::-1])

# %% [markdown]
# Step through it, from one barrier to the next. Click a thread to see what it reads and writes.

# %%
step_through(traffic, height=560)

# %% [markdown]
# ## Break it: no barrier
#
# **Predict.** We take the barrier out. Suppose the threads happen to run one after another, from 0 to 7. Which
# elements of `out` are wrong?


# %% tags=["answer"]
@cuda.jit
def reverse_in_a_hurry(x, out):
    tile = cuda.shared.array(8, float32)
    i = cuda.threadIdx.x
    tile[i] = x[i]
    out[i] = tile[7 - i]


try:
    with watching() as traffic:
        reverse_in_a_hurry[1, 8](x, out)
except Race as race:
    print(out, race, sep="\n")
assert np.isnan(out[:4]).all() and np.array_equal(out[4:], x[3::-1])
step_through(traffic, height=560)

# %% [markdown] tags=["answer"]
# The first four, whose threads read their cells before anyone has written them. (The watcher fills new shared memory
# with NaN, so that this shows.) This is a *data race*: the result depends on the order in which threads run.
#
# On a GPU these 8 threads would most likely run in step, and the kernel would give the right answer until the day it
# is launched with more. So the watcher does not go by answers. If one thread writes a cell and another touches it with
# no barrier between them, it reports a race, whichever came first.

# %% [markdown]
# ## Exercise 7: shared memory
#
# Write a short *causal convolution*, like the one in front of Qwen3.5's DeltaNet layers but with weights of 1:
# `out[i] = x[i] + x[i - 1] + x[i - 2]`, leaving out any term before `x[0]`. There is one thread block of 16 threads,
# and each may read only one element of `x`.


# %%
@cuda.jit
def last_three(x, out):
    """x and out are [16]."""
    tile = cuda.shared.array(16, float32)
    i = cuda.threadIdx.x
    # The gap: about six lines.


print(check_shared_memory(last_three))

# %% [markdown]
# ## Warps and shuffles
#
# The hardware cuts a thread block into *warps* of 32 threads, and issues each instruction to a whole warp at once. A
# thread's place in its warp is its *lane*, `cuda.laneid`. A thread block of 80 still takes three whole warps, which is
# why sizes are nearly always multiples of 32.

# %% tags=["plot"]
draw_warps(canvas(1.7), threads=80)
show()

# %% [markdown]
# The lanes of a warp can read each other's registers directly, with no shared memory and no barrier. That is a
# *shuffle*. Every lane offers a `value`, and gets back the one that another lane offered:
#
# | Call | Each lane gets the value of |
# |---|---|
# | `cuda.shfl_sync(mask, value, source)` | lane `source` |
# | `cuda.shfl_down_sync(mask, value, offset)` | lane `lane + offset`, or its own if there is no such lane |
# | `cuda.shfl_xor_sync(mask, value, offset)` | lane `lane ^ offset`, so that the lanes swap in pairs |
#
# The mask has a bit for each lane that takes part. Here it is always `0xFFFFFFFF`, so all 32 must reach the call.
# (Numba's own simulator has no shuffles. The course adds them when you import its checks.)
#
# Turning many numbers into one is a *reduction*. This one sums a warp, and keeps each round's sums for us to draw.


# %%
@cuda.jit
def warp_sum(x, rounds):
    lane = cuda.laneid
    total = rounds[0, lane] = x[lane]
    for turn in range(5):
        total += cuda.shfl_down_sync(0xFFFFFFFF, total, 16 >> turn)  # offsets of 16, 8, 4, 2 and 1
        rounds[turn + 1, lane] = total


# %% [markdown]
# **Predict.** After the five rounds, which lanes hold the sum of all 32 numbers?

# %% tags=["answer"]
x, rounds = np.arange(32, dtype=np.float32), np.zeros((6, 32), np.float32)
warp_sum[1, 32](x, rounds)
print(f"the sum is {x.sum():g}, and lane 0 has {rounds[5, 0]:g}")
assert np.flatnonzero(rounds[5] == x.sum()).tolist() == [0]

# %% tags=["answer", "plot"]
axes = canvas(3.4)
draw_shuffles(axes, rounds, offsets=(16, 8, 4, 2, 1))
axes.set(title="Each lane's total, round by round. Only the blue ones reach lane 0.")
show()

# %% [markdown] tags=["answer"]
# Only lane 0. Each round halves the number of lanes that matter, and the others compute sums that nobody uses.

# %% [markdown]
# Often *every* lane needs the result. Use `shfl_xor_sync` with the same offsets: both lanes of each pair then get the
# pair's result, and after five rounds all 32 agree. This pattern is called a *butterfly*.
#
# ## Exercise 8: shuffle
#
# The first step of a softmax subtracts the row's maximum from each element. Write that step. There is a thread block of
# one warp for each row. Each lane may read one element, and there is no shared memory.


# %%
@cuda.jit
def subtract_max(x, out):
    """x and out are [rows, 32]."""
    row, lane = cuda.blockIdx.x, cuda.threadIdx.x
    # The gap: about five lines.


print(check_shuffle(subtract_max))

# %% [markdown]
# ## Read next
#
# - [`cuda_kernels/reductions.py`](../../cuda_kernels/reductions.py): the engine's butterflies, and a sum over a whole
#   thread block that uses both shuffles and shared memory.
# - [`cuda_kernels/ops/norms.py`](../../cuda_kernels/ops/norms.py): RMSNorm, which is one such sum and one map.
# - [`refimpl/course/watching/kernel_races.py`](../../refimpl/course/watching/kernel_races.py): how the races are found.
# - Lindholm, Nickolls, Oberman and Montrym, [NVIDIA Tesla: A Unified Graphics and Computing
#   Architecture](https://doi.org/10.1109/MM.2008.31), 2008: the hardware behind warps and shared memory.
