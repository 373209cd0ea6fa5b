# %% [markdown]
# # 6. From right to fast: splits and shared loads
#
# Lesson 5 ended with a sound attention kernel, rung 3. On an H100 it takes dozens of times as long as PyTorch's.
# **What is there left to save?**
#
# Decoding one token does little arithmetic for each byte that it reads: it is *memory-bound*. The best possible kernel
# reads each key and value once, with coalesced loads, on every multiprocessor at the same time. Rungs 4, 5 and 6 each
# mend one of the ways in which rung 3 falls short of that.
#
# The data is that of lesson 5: random, with 4 query heads of 32 that share a KV head, and 14 visible keys.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from numba import cuda

from cuda_kernels.dialect import LOWEST, ZERO
from cuda_kernels.ops import LADDERS
from refimpl.conformance.cases import attention_case
from refimpl.course.kernel_diffs import show_rung
from refimpl.course.kernel_exercises import check_combine_kernel
from refimpl.course.kernel_watcher import watching
from refimpl.course.pictures import canvas, show
from refimpl.ops.types import BlockTable, Rows

case = attention_case(
    chunks=(0, 2, 5, 6), chunk=4, unwritten=2, kv_heads=1, group=4, size=32, hidden="nan", placement=1
)
q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
stored = [Rows("f32", rows, np.empty((6, 1, 4, 0), np.float16)) for rows in (keys, values)]


def watched(name):
    """Run a rung, check it against attention in float64, and return its accesses to memory."""
    with watching() as traffic:
        out = LADDERS["attend"][name](q, *stored, BlockTable(blocks, starts), positions, scale)
    assert np.allclose(out, case.expected(), atol=1e-5)
    return traffic


# %% [markdown]
# ## Rung 4: coalesce the keys
#
# In rung 3 each thread scores its own key, so at any moment the lanes of a warp read from different rows. Rung 4 turns
# that around: a whole warp scores one key, each lane multiplies every 32nd dimension, and shuffles add up the parts.

# %%
show_rung("attention", 4)

# %% [markdown]
# ## Rung 5: split the keys
#
# So far there is one thread block for each query head. A model has a few dozen heads and a GPU over a hundred
# multiprocessors, so when one token is decoded most of them stand idle. Rung 5 deals the table's entries out to several
# thread blocks for each head, called *splits*. This is known as *split-KV*, or Flash-Decoding.
#
# `split_count` picks enough splits to fill the card that `backend()` describes. Each split writes its answer into the
# `Partials`, beside `log_mass_of` its sums, and `combine` then joins them. That is this lesson's exercise, and **Break
# it** explains it.

# %%
show_rung("attention", 5)

# %% [markdown]
# Entries are dealt out by their place in the table, never by their block number. So the order of the additions, and
# with it every bit of the result, stays the same wherever the chunks lie in the pool.
#
# ## Rung 6: share each load among the query heads
#
# Under grouped-query attention several query heads read the same KV head, and so far each has loaded it for itself.
# Rung 6 gives one warp the whole group. It loads a key and its value into registers once, and runs an online softmax
# for each head. Those registers are local arrays, as in lesson 4, which is why `make_kernel` takes `size` and `group`.
# `issue_loads` makes the GPU start all the loads before it waits for any.

# %%
show_rung("attention", 6)

# %% [markdown]
# **Predict.** Here are three counts: the reads of keys, the requests that those reads make to the hardware cache, and
# the longest chain of reads of values in any thread. Which of them does each of the three rungs lower? One rung lowers
# two.

# %% tags=["answer"]
traffics = {name[4]: watched(name) for name in list(LADDERS["attend"])[2:6]}
counts = {
    "reads of keys": [traffic.reads("keys") for traffic in traffics.values()],
    "requests for keys": [traffic.requests("keys") for traffic in traffics.values()],
    "longest chain of values": [traffic.longest_chain("values") for traffic in traffics.values()],
}
assert counts["reads of keys"] == [1792, 1792, 1792, 14 * 32]
assert counts["requests for keys"] == [1792, 56, 56, 14]
assert counts["longest chain of values"] == [14, 14, 4, 4]

# %% tags=["answer", "plot"]
for axes, (title, numbers) in zip(canvas(2.8, columns=3), counts.items(), strict=True):
    axes.bar_label(axes.bar(list(traffics), numbers))
    axes.set(title=title, xlabel="rung", yticks=[], ymargin=0.15)
show("Bars for rungs 3 to 6: the reads of keys, the requests for keys, and the longest chain of values")

# %% [markdown] tags=["answer"]
# Rung 4 makes the same reads in 32 times fewer requests. Rung 5 changes neither, but shortens the chain from 14 keys to
# the 4 of one chunk. Rung 6 lowers two counts: with 4 heads sharing each load, it makes a quarter of the reads, and so
# a quarter of the requests. Each stored number is now read exactly once.

# %% [markdown]
# ## Break it: average the splits
#
# Each split returns attention over its own keys alone. A second kernel must join those answers.
#
# **Predict.** One split has keys with scores of 0 and 1, whose values are 10. Another has keys with scores of 4 and 5,
# whose values are 20. They hold equally many keys, so is the answer 15?

# %% tags=["answer"]
scores, some_values = np.array([[0.0, 1.0], [4.0, 5.0]]), np.array([[10.0, 10.0], [20.0, 20.0]])  # [splits, keys]
mass = np.exp(scores).sum(axis=1)
answers = (np.exp(scores) * some_values).sum(axis=1) / mass
right = (np.exp(scores) * some_values).sum() / np.exp(scores).sum()
print(f"the mean is {answers.mean():.1f}, the masses are {mass.round(1)}, and the answer is {right:.1f}")
assert np.isclose(answers.mean(), 15) and round(right, 1) == 19.8
assert np.isclose(answers @ mass / mass.sum(), right)

# %% [markdown] tags=["answer"]
# No, it is 19.8. The second split's keys have much higher scores, so they take nearly all of the softmax.

# %% [markdown]
# A split must count in proportion to its *mass*, the sum of `exp(score)` over its keys. That number can overflow, so
# each split hands in its logarithm instead, `top + log(total)`. Other engines call this the *log-sum-exp*, or LSE. The
# splits' weights are then simply the softmax of their log masses.
#
# ## Exercise
#
# Write that second kernel, `combine`. There is a thread block for each head, with a thread for each of the 32
# dimensions, and each thread loops over the splits by itself. A split that saw no key has a log mass of `LOWEST`, and
# needs no special case. The log masses may lie far apart. Use `math.exp`.


# %%
@cuda.jit
def combine_kernel(mixed, log_mass, out):
    """Each split's answer, mixed [H, splits, 32], and its log_mass [H, splits] -> out [H, 32]."""
    head, dim = cuda.blockIdx.x, cuda.threadIdx.x
    top, total, weighted = LOWEST, ZERO, ZERO
    # The gap: about seven lines.


print(check_combine_kernel(combine_kernel))

# %% [markdown]
# ## Read next
#
# - [`cuda_kernels/ops/attention/combine.py`](../../cuda_kernels/ops/attention/combine.py): the engine's `combine`, and
#   how it chooses the number of splits.
# - [The measured times](../../docs/performance.md#the-ladders) of every rung.
# - Dao, Haziza, Massa and Sizov, [Flash-Decoding for long-context
#   inference](https://crfm.stanford.edu/2023/10/12/flashdecoding.html), 2023: rung 5's idea.
# - Ainslie et al., [GQA](https://arxiv.org/abs/2305.13245), 2023: why query heads share a KV head.
