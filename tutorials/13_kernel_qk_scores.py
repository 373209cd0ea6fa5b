# %% [markdown]
# # 13. Shared memory and barriers: QK scoring
#
# The `qk` policy wants the cosine between each query head and each chunk's mean key, its *summary*. A cosine is a
# sum, and every chunk meets the same queries. **How do threads work on one sum together, and how do they avoid
# reading the same thing again?**
#
# By *shared memory*: a small, fast array that one thread block has to itself. All data here is random.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np

from cuda_kernels.course.exercises import check_cosines_kernel
from cuda_kernels.course.watcher import Race, watching
from cuda_kernels.dialect import cuda, float32
from cuda_kernels.ops import LADDERS
from cuda_kernels.runtime import launch
from refimpl import ops
from refimpl.course.pictures import canvas, show

rng = np.random.default_rng(0)


@cuda.jit
def tree_sum(x, out, with_barrier):
    sums, thread = cuda.shared.array(32, float32), cuda.threadIdx.x
    sums[thread] = x[thread]
    for half in (16, 8, 4, 2, 1):
        if with_barrier:
            cuda.syncthreads()
        if thread < half:
            sums[thread] += sums[thread + half]
    if thread == 0:
        out[0] = sums[0]


# %% [markdown]
# Each round, the lower half of the threads add the upper half's sums to their own. `cuda.syncthreads()` is a
# *barrier*: no thread of the thread block passes it until all have reached it.
#
# **Predict.** How many rounds does a sum of 32 take, and how many threads still work in the last?

# %%
x, out = rng.standard_normal(32, np.float32), np.zeros(1, np.float32)
with watching() as traffic:
    launch(tree_sum, (1,), 32, x, out, True)
assert np.isclose(out[0], x.sum(), atol=1e-5)

additions = [access for access in traffic.to("shared") if access.writes and access.barriers]
assert [sum(access.barriers == turn for access in additions) for turn in range(1, 6)] == [16, 8, 4, 2, 1]

axes = canvas()
for access in traffic.to("shared"):
    if access.writes:
        axes.plot(access.cell, access.barriers, "o", color="C0")
    else:
        axes.plot([access.cell, access.thread], [access.barriers - 1, access.barriers], color="0.7", zorder=0)
axes.set(
    xlabel="cell of shared memory",
    ylabel="barriers passed",
    title="A sum as a tree: writes (dots) and what they read (lines)",
)
axes.invert_yaxis()
show()

# %% [markdown]
# Five, and one.
#
# ## Break it: no barrier
#
# Without the barrier, a thread may read a cell before its neighbour has written it. On a GPU the threads of a warp
# usually keep in step, so such a kernel can pass its tests for years. Comparing answers is no way to find that.
#
# The watcher does not go by answers. It notes which threads touch each shared cell between two barriers. If one
# writes it and another touches it, that is a *race*, whoever happened to come first.
#
# **Predict.** In how many of 20 runs does it find this one?

# %%
races = []
for _ in range(20):
    try:
        with watching():
            launch(tree_sum, (1,), 32, x, out, False)
    except Race as race:
        races.append(str(race))
print(races[0])
assert len(races) == 20

# %% [markdown]
# In all 20.
#
# ## The ladder
#
# In `cuda_kernels/ops/qk/`, rung 1 has a thread for each chunk. Rung 2 has a warp for each cosine, which adds up as
# above but by shuffles. Rung 3 puts the queries in shared memory, and holds a summary in registers while all of them
# meet it.
#
# We score 6 chunks, with one layer in which 3 query heads of 32 share a KV head. So there are 96 numbers in the
# queries, and 192 in the summaries.
#
# **Predict.** How many reads of each does rung 2 make, and how many rung 3?

# %%
query, summaries = rng.standard_normal((1, 3, 32), np.float32), rng.standard_normal((6, 1, 1, 32), np.float32)
counts = {}
for name, rung in LADDERS["qk_scores"].items():
    with watching() as traffic:
        scores = rung(query, summaries)
    assert np.allclose(scores, ops.qk_scores(query, summaries), atol=1e-6)
    counts[name] = [len({(a.block, a.thread, a.cell) for a in traffic.to(array)}) for array in ("query", "summaries")]
    print(f"{name:23} queries {counts[name][0]:3}, summaries {counts[name][1]:3}")
assert counts["rung2_warp_per_cosine"] == [576, 576] and counts["rung3_shared_queries"] == [96, 192]

# %% [markdown]
# 576 of each, as every cosine fetches both its vectors. Then 96 and 192: each number once, which cannot be beaten. (A
# thread's repeated reads of one cell count once here, as a compiler would keep it in a register.)
#
# ## Exercise
#
# Write the cosine between one query and each summary. There is a thread block for each chunk, with a thread for each
# of the 32 dimensions. You need three sums: of `q * k`, `q * q` and `k * k`. Use `math.sqrt`. A thread may read the
# summary only once, and the checker looks for races.


# %%
@cuda.jit
def cosines_kernel(query, summaries, out):
    """query [32], summaries [chunks, 32] -> out [chunks]."""
    chunk, dim = cuda.blockIdx.x, cuda.threadIdx.x
    sums = cuda.shared.array((3, 32), float32)
    # The gap: about ten lines.


print(check_cosines_kernel(cosines_kernel))
