# %% [markdown]
# # 12. A first kernel: `set_rows`
#
# `set_rows` quantises a token's keys and writes them to its slot. **It always moves the same bytes, so how can one
# kernel for it be several times as fast as another?**
#
# A *kernel* is a function that a GPU runs in many *threads* at once. They come in *thread blocks*, and each finds its
# share of the work from two numbers: its own within the thread block, and the thread block's within the *grid*. (A
# thread block has nothing to do with a block of the pool.) Numba's simulator runs kernels as plain Python, so you
# need no GPU, and `print` works inside them. But write them as a GPU needs them: loops, `if` and `math`, on one
# number at a time, with no NumPy. All data here is random.
#
# **Predict.** What does this one write?

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import numpy as np

from cuda_kernels.course.exercises import check_set_rows_kernel
from cuda_kernels.course.watcher import watching
from cuda_kernels.dialect import cuda
from cuda_kernels.ops import LADDERS
from cuda_kernels.runtime import launch
from refimpl import ops
from refimpl.course.pictures import canvas, show
from refimpl.ops.types import Rows


@cuda.jit
def introduce(out):
    out[cuda.blockIdx.x, cuda.threadIdx.x] = 10 * cuda.blockIdx.x + cuda.threadIdx.x


out = np.zeros((2, 4), np.int32)
launch(introduce, (2,), 4, out)  # a grid of 2 thread blocks, with 4 threads each
print(out)
assert out.tolist() == [[0, 1, 2, 3], [10, 11, 12, 13]]

# %% [markdown]
# ## What costs time
#
# The simulator's own time means nothing, so we count. Two counts explain most of a small kernel's speed:
#
# - **The longest chain.** A thread waits for each load that it needs. The more threads share the work, the more waits
#   overlap.
# - **Requests.** 32 neighbouring threads, a *warp*, run each instruction together. If their 32 loads lie side by
#   side, memory serves them as one request. If they lie far apart, as 32.
#
# `cuda_kernels/ops/storing/` has three kernels, a *ladder* with one new idea on each rung. Rung 1 has a thread for
# each row, rung 2 for each group of 32 numbers, and rung 3 for each number. We store one token, with 2 KV heads of
# 64, in `q8_0`.
#
# **Predict.** Rung 1 reads each number twice: once for its group's scale, and once for its code. What is its longest
# chain of reads? And rung 3's?

# %%
x, slots = np.random.default_rng(0).standard_normal((1, 2, 64), np.float32), np.array([9], np.int32)


def empty_pool():
    return Rows("q8_0", np.zeros((6, 2, 4, 64), np.int8), np.zeros((6, 2, 4, 2), np.float16))


expected, traffics = empty_pool(), {}
ops.set_rows(expected, x, slots)
for name, rung in LADDERS["set_rows"].items():
    rows = empty_pool()
    with watching() as traffic:
        rung(rows, x, slots)
    assert np.array_equal(rows.codes, expected.codes) and np.array_equal(rows.scales, expected.scales)
    print(f"{name:23} longest chain {traffic.longest_chain('x'):3}, requests {traffic.requests('x'):3}")
    traffics[name] = traffic
assert [traffic.longest_chain("x") for traffic in traffics.values()] == [128, 64, 1]
assert [traffic.requests("x") for traffic in traffics.values()] == [256, 256, 4]

panels = canvas(4.2, rows=3, sharex=True)
for axes, (name, traffic) in zip(panels, traffics.items(), strict=True):
    axes.plot(*zip(*[(access.cell, access.thread) for access in traffic.to("x")], strict=True), ".")
    axes.set(title=name, ylabel="thread")
    axes.locator_params(axis="y", integer=True)
panels[-1].set_xlabel("the element of x that it reads (rung 3 has a thread block for each head)")
show()

# %% [markdown]
# 128, and 1. In rung 3 a warp reads a whole group in one request. Its threads then find the largest number by
# *shuffles*, which pass values between the *registers* of a warp, where each thread keeps its own variables, without
# touching memory. The [measured times](../docs/performance.md#the-ladders) fall in the same order.
#
# ## Break it
#
# A pager that has run out of blocks may answer "slot -1".
#
# **Predict.** Where does this kernel put such a row?


# %%
@cuda.jit
def careless(pool, x, slots):
    token, head = cuda.blockIdx.x, cuda.blockIdx.y
    for dim in range(x.shape[2]):
        pool[slots[token] // 4, head, slots[token] % 4, dim] = x[token, head, dim]


pool = np.zeros((6, 2, 4, 64), np.float32)
launch(careless, (1, 2), 1, pool, x, np.array([-1], np.int32))
assert np.array_equal(pool[5, :, 3], x[0])

# %% [markdown]
# In the last slot of the pool, on top of some other token, and in silence. Numba wraps a negative index round as
# Python does. In C++ it would land outside the pool. A kernel cannot stop to ask, so it must check, and skip.
#
# ## Exercise
#
# Write `set_rows` for float32, with a thread for each number. The grid is (tokens, KV heads), and there are as many
# threads as a head has numbers. Skip any slot that is outside the pool.


# %%
@cuda.jit
def set_rows_kernel(pool, x, slots):
    """pool [blocks, KV heads, chunk, D], x [tokens, KV heads, D], slots [tokens]."""
    token, head, dim = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x
    blocks, _, chunk, _ = pool.shape
    # The gap: about three lines.


print(check_set_rows_kernel(set_rows_kernel))
