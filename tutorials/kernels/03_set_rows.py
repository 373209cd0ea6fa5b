# %% [markdown]
# # 3. Coalescing: storing keys with `set_rows`
#
# Now a real op. As a model reads a token, `set_rows` quantises that token's keys (or values) and writes them into the
# KV cache. **It always moves the same bytes, so how can one kernel for it be several times as fast as another?**
#
# You need to know only this about the KV cache. It is a *pool* of equal *blocks*, each with room for a *chunk* of a few
# tokens. (A block of the pool has nothing to do with a thread block.) Each token is given a *slot*, which is row
# `slot % chunk` of block `slot // chunk`. [The page table](../paging/02_page_table.py) chooses the slots.
#
# A token has a row of `D` numbers for each of a few *KV heads*, the parts of attention that keep keys of their own. To
# *quantise* a row in the format `q8_0`, each *group* of 32 numbers is stored as 32 small integers, its *codes*, and one
# scale.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import numpy as np
from numba import cuda

from cuda_kernels.ops import LADDERS
from refimpl import ops
from refimpl.course.kernel_diffs import show_rung
from refimpl.course.kernel_exercises import check_set_rows_kernel
from refimpl.course.kernel_watcher import watching
from refimpl.course.pictures import canvas, show
from refimpl.ops.types import Rows

# %% [markdown]
# ## What costs time
#
# We begin with the plainest such op, in ordinary Numba: copy a matrix of 32 rows of 32 numbers. One kernel gives each
# row a thread, and the other gives each number a thread.


# %%
@cuda.jit
def thread_per_row(x, out):
    row = cuda.threadIdx.x
    for column in range(x.shape[1]):
        out[row, column] = x[row, column]


@cuda.jit
def thread_per_number(x, out):
    row, column = cuda.blockIdx.x, cuda.threadIdx.x
    out[row, column] = x[row, column]


# %% [markdown]
# The simulator's own speed says nothing about a GPU's, so we count. Two counts explain most of a small kernel's time:
#
# - **The longest chain** of loads in any one thread. A load from global memory takes hundreds of clock cycles, and a
#   thread must wait for each that it needs. A GPU hides that *latency* by running other warps meanwhile, so work
#   should be spread over many threads.
# - **Requests.** A warp's 32 lanes run a load together, and the hardware cache of lesson 2 serves it in *lines* of 128
#   bytes. If the lanes read 32 neighbouring floats, that is one request, and the load is *coalesced*. If they read far
#   apart, it is 32.
#
# **Predict.** Each kernel reads all 1,024 numbers once, and a row is just one line. How many requests does each make?

# %% tags=["answer"]
matrix, counts = np.arange(1024, dtype=np.float32).reshape(32, 32), []
for kernel, blocks in [(thread_per_row, 1), (thread_per_number, 32)]:
    with watching() as traffic:
        kernel[blocks, 32](matrix, np.zeros_like(matrix))
    counts.append((traffic.requests("x"), traffic.longest_chain("x")))
    print(f"{kernel.__name__:17} requests {counts[-1][0]:4}, longest chain {counts[-1][1]:2}")
assert counts == [(1024, 32), (32, 1)]

# %% [markdown] tags=["answer"]
# 1,024 and 32. With a thread for each row, at each turn of the loop the 32 lanes read one *column*, which touches 32
# lines. That is the best order for a CPU, whose one thread walks along a row, and the worst for a GPU.

# %% [markdown]
# ## A ladder of three kernels
#
# The engine keeps a *ladder* for `set_rows`: several kernels with the same result, with one new idea on each *rung*. It
# climbs from the first of our two copies to the second, and quantises on the way.
#
# Its kernels are `@cuda.jit` functions like yours, with a few helpers of their own. You only need to read those, as
# your exercises stay in ordinary Numba. We meet them a few at a time, starting with the host code of rung 1:

# %%
show_rung("storing", 1, only=["run"])

# %% [markdown]
# - `launch(kernel, grid, threads, x)` is `kernel[grid, threads](x)`, with less work in Python for each launch.
# - `threads_for(n)` rounds `n` up to whole warps, and `ceil_div` divides, rounding up.
# - `Stored` is a pair of arrays, the pool's `codes` and its `scales`. `Array` is any array on the device.
# - A *unit* is what is stored in one go: a group, or in a format with no scales, one number.
#
# So there is a thread for each token and KV head. This is what it runs:

# %%
show_rung("storing", 1, only=["make_kernel"])

# %% [markdown]
# - `block_index()` and `thread_index()` are `cuda.blockIdx` and `cuda.threadIdx.x`. They also tell the compiler that
#   the number is not negative, which saves it some checks.
# - `@specialised` makes one kernel for each value of `kv`, so the choice among the `WRITERS` is made before compiling.
#
# The thread turns its slot into a `Place`, which is a block, a head and a row, and writes its units one after another.
# Here is the writer for `q8_0`. `@device_function` is lesson 2's `@cuda.jit(device=True)`, and `GROUP` is 32. A group's
# scale depends on its largest number, its *peak*, so the group is read twice.

# %%
show_rung("storing", 1, only=["write_q8_0", "_peak"])

# %% [markdown]
# Groups share nothing, so rung 2 gives each its own thread. Lines with `-` go, and lines with `+` come:

# %%
show_rung("storing", 2)

# %% [markdown]
# Rung 3 has a thread for each number, as `thread_per_number` has. The 32 threads of a group must now find its peak
# together. They are exactly one warp, so they use lesson 2's shuffles: `warp_max` is the butterfly of your
# `subtract_max`, and `shuffle(value, lane)` is `cuda.shfl_sync`. `WARP` is 32. Both loops are gone:

# %%
show_rung("storing", 3, only=["write_q8_0", "_peak"])

# %% [markdown]
# We store one token, with 2 KV heads of 64 random numbers each, in `q8_0`.
#
# **Predict.** Rung 1 reads each number twice: once to find the peak, and once to quantise it. What is its longest chain
# of reads of `x`? What is rung 3's, and how many requests does rung 3 make for all 128 numbers?

# %% tags=["answer"]
x, slots = np.random.default_rng(0).standard_normal((1, 2, 64), np.float32), np.array([9], np.int32)


def empty_pool():
    return Rows("q8_0", np.zeros((6, 2, 4, 64), np.int8), np.zeros((6, 2, 4, 2), np.float16))


expected, traffics = empty_pool(), {}
ops.set_rows(expected, x, slots)  # the definition, in NumPy
for name, rung in LADDERS["set_rows"].items():
    rows = empty_pool()
    with watching() as traffic:
        rung(rows, x, slots)
    assert np.array_equal(rows.codes, expected.codes) and np.array_equal(rows.scales, expected.scales)
    print(f"{name:23} longest chain {traffic.longest_chain('x'):3}, requests {traffic.requests('x'):3}")
    traffics[name] = traffic
assert [traffic.longest_chain("x") for traffic in traffics.values()] == [128, 64, 1]
assert [traffic.requests("x") for traffic in traffics.values()] == [256, 256, 4]

# %% tags=["answer", "plot"]
panels = canvas(4.2, rows=3, sharex=True)
for axes, (name, traffic) in zip(panels, traffics.items(), strict=True):
    axes.plot(*zip(*[(access.cell, access.thread) for access in traffic.to("x")], strict=True), ".")
    axes.set(title=name, ylabel="thread")
    axes.locator_params(axis="y", integer=True)
panels[-1].set_xlabel("the element of x that it reads (rung 3 has a thread block for each head)")
show()

# %% [markdown] tags=["answer"]
# The chain falls from 128 to 1, and the requests from 256 to 4. In the picture, a flat line is one thread reading many
# numbers in turn. A diagonal is neighbouring threads reading neighbouring numbers, which is what coalescing looks like.
# The [measured times](../../docs/performance.md#the-ladders) fall in the same order.

# %% [markdown]
# ## Break it: a slot of -1
#
# Many engines use slot -1 to mean "do not store this token", for padding.


# %%
@cuda.jit
def careless(pool, x, slots):
    token, head, dim = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x
    pool[slots[token] // 4, head, slots[token] % 4, dim] = x[token, head, dim]


# %% [markdown]
# **Predict.** The pool has 6 blocks of 4 rows. Where does this kernel put a token whose slot is -1?

# %% tags=["answer"]
pool = np.zeros((6, 2, 4, 64), np.float32)
careless[(1, 2), 64](pool, x, np.array([-1], np.int32))
print("written:", np.argwhere(pool.any(axis=(1, 3))).tolist())
assert np.array_equal(pool[5, :, 3], x[0])

# %% [markdown] tags=["answer"]
# In row 3 of block 5, the last slot of the pool, on top of some other token's key. There is no error, because Numba
# wraps a negative index around as Python does, on a GPU too. So a guard needs both ends: `0 <= slot < capacity`.

# %% [markdown]
# ## Exercise
#
# Write `set_rows` for float32, which needs no quantising, with a thread for each number. The grid is (tokens, KV
# heads), and a thread block has a thread for each of a head's `D` numbers. Skip any slot that is outside the pool,
# however far.


# %%
@cuda.jit
def set_rows_kernel(pool, x, slots):
    """pool [blocks, KV heads, chunk, D], x [tokens, KV heads, D], slots [tokens]."""
    token, head, dim = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x
    blocks, _, chunk, _ = pool.shape
    # The gap: about three lines.


print(check_set_rows_kernel(set_rows_kernel))

# %% [markdown]
# ## Read next
#
# - [`cuda_kernels/dialect.py`](../../cuda_kernels/dialect.py) and
#   [`cuda_kernels/runtime.py`](../../cuda_kernels/runtime.py): the engine's helpers.
# - [`rung3_warp_per_group.py`](../../cuda_kernels/ops/storing/rung3_warp_per_group.py): the whole of the kernel that
#   the engine runs.
# - [`cuda_kernels/ops/formats.py`](../../cuda_kernels/ops/formats.py): the quantisers' arithmetic, which gives the same
#   bytes as NumPy's. [Quantised KV](../paging/05_quantised_kv.py) explains the formats.
# - Kwon et al., [PagedAttention](https://arxiv.org/abs/2309.06180), 2023: a KV cache in blocks, and a kernel that
#   writes to it.
# - Williams, Waterman and Patterson, [Roofline](https://doi.org/10.1145/1498765.1498785), 2009: how to tell whether
#   memory or arithmetic limits a kernel.
