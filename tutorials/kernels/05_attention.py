# %% [markdown]
# # 5. A paged attention kernel
#
# Attention scores a query against every earlier key, turns the scores into weights with a softmax, and returns the
# weighted mean of the values. With a paged KV cache, as in vLLM's PagedAttention, those keys lie scattered over the
# blocks of a pool. A *block table* lists them: entry `i` says that block `blocks[i]` holds the chunk of text that
# begins at position `starts[i]`. **How does a kernel follow that table, and how often must it read each key?**
#
# Our example has one query token, with 4 query heads of 32 dimensions. They share one KV head, which is called
# *grouped-query attention* (GQA). Four chunks of 4 tokens lie in a pool of 6 blocks, and the last is half full, so 14
# keys are visible. They are random. Every other slot holds NaN, so a kernel that strays will show it.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np
from numba import cuda, float32

from cuda_kernels.dialect import LOWEST, ZERO
from cuda_kernels.ops import LADDERS
from cuda_kernels.ops.attention.problem import visible_rows
from refimpl.conformance.cases import attention_case
from refimpl.course.kernel_diffs import show_rung
from refimpl.course.kernel_exercises import check_attention_kernel
from refimpl.course.kernel_stepper import step_through
from refimpl.course.kernel_watcher import watching
from refimpl.course.pictures import canvas, show, show_source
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


print(f"blocks {blocks} start at positions {starts}, and the query is at {positions}")

# %% [markdown]
# ## Paging is one function
#
# Every rung asks the same question of each entry in the table: which block is it, and which of its rows may this query
# see? The causal mask, a sliding window and an unused entry all come down to a range of rows, which may be empty.
#
# `problem` is a named tuple of all the op's arguments. `look_up` reads one entry of the table, `visible_span` gives the
# oldest and the newest position that the query may see, and `has_left` says whether the chunk was evicted earlier in
# the same batch.

# %%
show_source(visible_rows)

# %% [markdown]
# ## Rung 1: a thread for each output
#
# The output has 4 x 32 numbers, and each gets a thread. A softmax must subtract the highest score before it takes
# `exp`, which overflows float32 above about 88. So each thread walks the table twice: once to find that score, and once
# to add up. `read`, one of the `READERS`, gives one number of a stored row, whatever its format. `kv_head_of` says
# which KV head a query head reads. `fast_exp` is the GPU's own quick `exp`, and `LOWEST`, where a maximum starts, is
# -1e30.

# %%
show_rung("attention", 1)

# %% [markdown]
# **Predict.** How many times is each number of each key read?

# %% tags=["answer"]
KEY_NUMBERS = 14 * 32
first = watched("rung1_thread_per_output")
print(first.reads("keys") // KEY_NUMBERS)
assert first.reads("keys") == 256 * KEY_NUMBERS

# %% [markdown] tags=["answer"]
# 256 times. Each of the 128 threads works out every score for itself, and does so twice.

# %% [markdown]
# ## Rung 2: an online softmax
#
# One walk is enough, by the trick at the heart of FlashAttention. Keep `top`, the highest score *so far*, and two sums
# relative to it: `total`, of the weights `exp(score - top)`, and `weighted`, of each weight times its value.
#
# When a higher score arrives, `top` rises from $t$ to a new top, $n$. The weight of every earlier score $s$ is then too
# large by the same factor, since
#
# $$e^{s - n} = e^{s - t} \cdot e^{t - n}$$
#
# So for each new score $s$ with its value $v$, shrink both sums by that factor, and add the new terms:
#
# $$n = \max(t, s)$$
#
# $$\text{total} \leftarrow \text{total} \cdot e^{t - n} + e^{s - n}$$
#
# $$\text{weighted} \leftarrow \text{weighted} \cdot e^{t - n} + e^{s - n} v$$
#
# At the end, attention is `weighted / total`.


# %%
def online_softmax(scores, values, top=LOWEST):
    total = weighted = ZERO
    for score, value in zip(scores, values, strict=True):
        new_top = max(top, score)
        shrink, weight = np.exp(top - new_top), np.exp(score - new_top)
        top, total, weighted = new_top, total * shrink + weight, weighted * shrink + weight * value
        print(f"score {score:4g}: shrink {shrink:.2f}, top {top:4g}, total {total:.2f}, weighted {weighted:5.2f}")
    return weighted / total


scores, some_values = np.float32([1, 3, 2]), np.float32([10, 20, 40])
right = np.exp(scores) @ some_values / np.exp(scores).sum()
assert np.isclose(online_softmax(scores, some_values), right)

# %% [markdown]
# In the kernel, that removes the first walk:

# %%
show_rung("attention", 2)
second = watched("rung2_online_softmax")
assert second.reads("keys") == 128 * KEY_NUMBERS

# %% [markdown]
# ## Break it: start the maximum at 0
#
# Adding the same number to every score does not change a softmax.
#
# **Predict.** We take 120 from each score, and start `top` at 0. What comes out?

# %% tags=["answer"]
with np.errstate(invalid="ignore"):
    result = online_softmax(scores - 120, some_values, top=ZERO)
print(result)
assert np.isnan(result)

# %% [markdown] tags=["answer"]
# NaN. No score beats 0, so the weights are near `exp(-118)`, which is 0 in float32, and the result is 0 / 0. A test
# with ordinary random scores would never show this.
#
# So kernels start from `LOWEST`, which is -1e30. Why not from `-inf`? Later rungs join partial results, and some of
# those have seen no key. For two of them, `top - new_top` would be `-inf - (-inf)`, which is NaN.

# %% [markdown]
# ## Rung 3: share the scores
#
# The 32 threads of a query head all work out the same scores. Instead, let each thread score a *different* key, and put
# the result in shared memory for the others. The keys are taken a *tile* at a time, so that a small array will do.

# %%
show_rung("attention", 3)

# %% [markdown]
# **Predict.** How many times is each number of a key read now? And what could go wrong without the second barrier?

# %% tags=["answer"]
third = watched("rung3_shared_scores")
assert third.reads("keys") == 4 * KEY_NUMBERS
assert max(access.barriers for access in third.accesses) == 2 * len(blocks)

# %% tags=["answer", "plot"]
panels = canvas(4.2, columns=3, sharey=True)
for axes, name, traffic in zip(panels, ["rung 1", "rung 2", "rung 3"], [first, second, third], strict=True):
    reads = np.bincount([access.cell for access in traffic.to("keys")], minlength=24 * 32).reshape(24, 32)
    axes.imshow(np.ma.masked_equal(reads, 0), cmap="Blues", norm="log", vmin=1, vmax=400, aspect="auto")
    axes.hlines(np.arange(3.5, 23, 4), -0.5, 31.5, color="black", linewidth=0.8)
    axes.set(title=f"{name}: {reads.max()} reads each", xlabel="dimension")
panels[0].set(ylabel="slot of the pool (blank: never read)", yticks=range(0, 24, 4))
show()

# %% [markdown] tags=["answer"]
# Four times, once for each query head. The first barrier stops a score from being read before it is written. The second
# is the one that gets forgotten: without it, a fast thread could go on to the next tile, and overwrite a score that a
# slow thread has not read yet.

# %% [markdown]
# Here is the first query head's thread block. Its steps alternate: a few threads write a chunk's scores, and then all
# 32 read them. (Cells that no thread uses are left out.)

# %%
step_through(third, height=700)

# %% [markdown]
# ## Exercise: write rung 3
#
# Write it yourself, in ordinary Numba, without looking back. There is a thread block for each query head, with a thread
# for each of the 32 dimensions. A chunk has 4 rows, and the first `visible` of them may be read. For each entry of the
# table:
#
# 1. If `dim < visible`, this thread scores row `dim`: `scale` times the dot product of `q[head]` and that row's key.
#    It puts the result in `scores[dim]`.
# 2. Every thread takes in each visible row with the online softmax, using dimension `dim` of the row's value.
#
# The barriers are for you to place. Use `math.exp`. The check looks for races, counts your reads, and tries scores near
# 110 and -110, and scores that lie hundreds apart.


# %%
@cuda.jit
def attention_kernel(q, keys, values, blocks, starts, position, scale, out):
    """q and out [H, 32]; keys and values [blocks, KV heads, 4 rows, 32]; blocks and starts [entries]."""
    head, dim = cuda.blockIdx.x, cuda.threadIdx.x
    kv_head = head // (q.shape[0] // keys.shape[1])
    scores = cuda.shared.array(4, float32)
    top, total, weighted = LOWEST, ZERO, ZERO
    for entry in range(len(blocks)):
        block, visible = blocks[entry], min(4, position - starts[entry] + 1)
        # The gap: about twelve lines.
    if total > 0:
        out[head, dim] = weighted / total


print(check_attention_kernel(attention_kernel))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/attention.py`](../../refimpl/ops/attention.py): the same op in NumPy.
# - [`cuda_kernels/ops/attention/problem.py`](../../cuda_kernels/ops/attention/problem.py): what every rung is given.
# - Milakov and Gimelshein, [Online normalizer calculation for softmax](https://arxiv.org/abs/1805.02867), 2018.
# - Dao et al., [FlashAttention](https://arxiv.org/abs/2205.14135), 2022: the online softmax over tiles, so that the
#   scores never go to global memory.
# - Kwon et al., [PagedAttention](https://arxiv.org/abs/2309.06180), 2023: attention through a block table.
