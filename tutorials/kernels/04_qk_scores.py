# %% [markdown]
# # 4. Reductions and reuse: QK scoring
#
# When the pool is full, something must choose which chunks of the text stay in it. The `qk`
# [policy](../paging/07_choosing_what_to_keep.py) keeps each chunk's mean key as a *summary*, and scores the chunk by
# the cosine between that summary and the latest query. A cosine is made of sums, and every chunk meets the same
# queries. **How do threads work on one sum together, and how do they avoid reading the same numbers again?**

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from numba import cuda, float32

from cuda_kernels.dialect import FLOATS
from cuda_kernels.ops import LADDERS
from refimpl import ops
from refimpl.course.kernel_diffs import show_rung
from refimpl.course.kernel_exercises import check_cosines_kernel
from refimpl.course.kernel_stepper import step_through
from refimpl.course.kernel_watcher import Race, watching
from refimpl.course.pictures import canvas, show

# %% [markdown]
# ## A sum as a tree
#
# If one thread adds up 32 numbers, that takes 31 additions in a row while the other threads wait. A *parallel
# reduction* adds them as a tree: in each round, the lower half of the threads add the upper half's sums to their own.
# Lesson 2 did this with shuffles, which reach only within a warp. In shared memory it works for a thread block of any
# size, but each round must begin with a barrier, because it reads what other threads wrote in the round before.


# %%
@cuda.jit
def tree_sum(x, out):
    sums, thread = cuda.shared.array(32, float32), cuda.threadIdx.x
    sums[thread] = x[thread]
    for half in (16, 8, 4, 2, 1):
        cuda.syncthreads()
        if thread < half:
            sums[thread] += sums[thread + half]
    if thread == 0:
        out[0] = sums[0]


x, out = np.arange(32, dtype=np.float32), np.zeros(1, np.float32)

# %% [markdown]
# **Predict.** How many additions are made in all? And why does the last `if` need no barrier before it?

# %% tags=["answer"]
with watching() as traffic:
    tree_sum[1, 32](x, out)
additions = [access for access in traffic.to("shared") if access.writes and access.barriers]
print(f"{len(additions)} additions give {out[0]:g}")
assert out[0] == x.sum() and len(additions) == 31

# %% [markdown] tags=["answer"]
# Still 31, but in 5 rounds: 16 at once, then 8, 4, 2 and 1. At the end thread 0 reads a cell that it wrote itself, and
# a thread always sees its own writes.

# %% [markdown]
# Step through the rounds, and watch the threads fall idle.

# %%
step_through(traffic)

# %% [markdown]
# ## Break it: a barrier under an `if`
#
# The idle threads seem to have no reason to wait.


# %%
@cuda.jit
def thrifty_sum(x, out):
    sums, thread = cuda.shared.array(32, float32), cuda.threadIdx.x
    sums[thread] = x[thread]
    for half in (16, 8, 4, 2, 1):
        if thread < 2 * half:  # only the threads that have a part in this round
            cuda.syncthreads()
        if thread < half:
            sums[thread] += sums[thread + half]
    if thread == 0:
        out[0] = sums[0]


# %% [markdown]
# **Predict.** Does the simulator get the right sum? Is the kernel right?

# %% tags=["answer"]
out[0] = 0
try:
    with watching():
        thrifty_sum[1, 32](x, out)
except Race as race:
    print(f"The sum is {out[0]:g}, but {race}")
else:
    raise AssertionError("the watcher finds this every time")
assert out[0] == x.sum()

# %% [markdown] tags=["answer"]
# The sum is right, and the kernel is wrong. CUDA allows a barrier under an `if` only when the whole thread block takes
# the same branch. Otherwise the behaviour is undefined: it may work on one card, and hang on the next.

# %% [markdown]
# ## The ladder
#
# The whole op takes `query [L, H, D]` and `summaries [N, L, G, D]`, for `L` layers, `H` query heads, `G` KV heads and
# `N` chunks. A chunk's score is the best cosine of any head, averaged over the layers. Rung 1 follows that definition,
# with a thread for each chunk. It has two new names of the engine's:
#
# - `empty(...)` makes an array on the device, as `cuda.device_array` does.
# - `ZERO` and `ONE` are float32. A Python `0.0` is a float64, and would turn a whole sum into float64, which is slow.

# %%
show_rung("qk", 1)

# %% [markdown]
# Each thread has a very long chain of loads, and none of them is coalesced. Rung 2 gives each cosine a whole warp. Its
# lanes read neighbouring dimensions, and `warp_sum`, which is lesson 2's butterfly, joins their parts. Thread blocks
# cannot wait for each other, so the maximum over heads has to be a second kernel: the end of a launch is the one
# barrier that the whole grid shares.

# %%
show_rung("qk", 2)

# %% [markdown]
# Rung 2 still fetches both vectors for every cosine. Rung 3 *reuses* them: the queries are put in shared memory once
# for many chunks, and a summary stays in registers while all of its queries meet it. That takes two new kinds of array.
#
# - **Shared memory that is sized at launch,** or *dynamic* shared memory. The queries' size depends on the model, and a
#   shape must be a constant. So the kernel asks for the shape 0, and the launch gives the bytes:
#   `kernel[blocks, threads, stream, shared_bytes]`, where the stream is 0, the default queue of work. The array has one
#   axis. `FLOATS` is the engine's name for its type, float32.
# - **`cuda.local.array`** is an array private to one thread. It can live in registers if its size and indices are
#   constants, which is why `make_kernel` takes the sizes.
#
# Here is the first of those by itself. One kernel reverses an array of any length that a thread block can cover.


# %%
@cuda.jit
def reverse(x, out):
    tile, i = cuda.shared.array(0, FLOATS), cuda.threadIdx.x
    tile[i] = x[i]
    cuda.syncthreads()
    out[i] = tile[len(x) - 1 - i]


for length in (5, 12):
    numbers, backwards = np.arange(length, dtype=np.float32), np.zeros(length, np.float32)
    reverse[1, length, 0, numbers.nbytes](numbers, backwards)
    assert np.array_equal(backwards, numbers[::-1])

# %% [markdown]
# In rung 3, find the barrier first. Above it, the warps fill `directions` with the queries, each divided by its length.
# Below it, each warp loads one summary into `own`, and meets every query with it.

# %%
show_rung("qk", 3, only=["make_kernel", "run"])

# %% [markdown]
# We score 6 chunks, with one layer in which 3 query heads of 32 share a KV head. So there are 96 numbers in the
# queries, and 192 in the summaries. They are random.
#
# **Predict.** How many loads from each array does rung 2 make, and how many does rung 3?

# %% tags=["answer"]
rng = np.random.default_rng(0)
query, summaries = rng.standard_normal((1, 3, 32), np.float32), rng.standard_normal((6, 1, 1, 32), np.float32)
counts = {}
for name, rung in list(LADDERS["qk_scores"].items())[1:]:
    with watching() as traffic:
        scores = rung(query, summaries)
    assert np.allclose(scores, ops.qk_scores(query, summaries), atol=1e-6)
    counts[name] = [traffic.loads("query"), traffic.loads("summaries")]
assert list(counts.values()) == [[576, 576], [96, 192]]

# %% tags=["answer", "plot"]
for axes, (name, loads) in zip(canvas(2.4, columns=2, sharey=True), counts.items(), strict=True):
    axes.bar_label(axes.bar(["queries", "summaries"], loads))
    axes.set(title=f"Loads in {name}", yticks=[], ylim=(0, 680))
show()

# %% [markdown] tags=["answer"]
# Rung 2 computes 18 cosines, and loads 32 numbers of each vector for each: 576. Rung 3 loads 96 and 192, which is each
# number once, and cannot be beaten. (When a thread reads the same cell twice, as in `q[dim] * q[dim]`, that counts as
# one load: the compiler keeps it in a register.)

# %% [markdown]
# ## Exercise
#
# Write the cosine between one query $q$ and each summary $k$:
#
# $$\cos(q, k) = \frac{\sum_i q_i k_i}{\sqrt{\sum_i q_i^2 \cdot \sum_i k_i^2}}$$
#
# There is a thread block for each chunk, with a thread for each of the 32 dimensions. Each thread reads its own element
# of `q` and of `k`, and puts its three products in the three rows of `sums`. Add up all three rows as trees, as
# `tree_sum` does, and let one thread write the result. Use `math.sqrt`.


# %%
@cuda.jit
def cosines_kernel(query, summaries, out):
    """query [32], summaries [chunks, 32] -> out [chunks]."""
    chunk, dim = cuda.blockIdx.x, cuda.threadIdx.x
    sums = cuda.shared.array((3, 32), float32)
    # The gap: about ten lines.


print(check_cosines_kernel(cosines_kernel))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/scoring.py`](../../refimpl/ops/scoring.py): `qk_scores` in NumPy, which every rung must match.
# - [`refimpl/policies/qk.py`](../../refimpl/policies/qk.py): the policy that calls it.
# - Harris, [Optimizing Parallel Reduction in
#   CUDA](https://developer.download.nvidia.com/assets/cuda/files/reduction.pdf): a ladder of seven kernels for one sum.
# - Tang et al., [Quest](https://arxiv.org/abs/2406.10774), 2024: another way to score pages of keys against a query.
