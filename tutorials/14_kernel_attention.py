# %% [markdown]
# # 14. A paged attention kernel
#
# Now the kernel that the pool exists for. **How does it follow a block table, and how often must it read each key?**
#
# The data is random: one query token with 4 heads of 32, which share one KV head. Four chunks lie scattered over 6
# blocks, and 14 keys are visible. Every other slot holds NaN, so a kernel that strays will show it. Each rung in
# `cuda_kernels/ops/attention/` is checked against float64 as it runs.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np

from cuda_kernels.course.exercises import check_attention_kernel
from cuda_kernels.course.watcher import watching
from cuda_kernels.dialect import LOWEST, ZERO, cuda, float32
from cuda_kernels.ops import LADDERS
from refimpl.conformance.cases import attention_case
from refimpl.course.pictures import canvas, show
from refimpl.ops.types import BlockTable, Rows

case = attention_case(
    chunks=(0, 2, 5, 6), chunk=4, unwritten=2, kv_heads=1, group=4, size=32, hidden="nan", placement=1
)
q, keys, values, blocks, starts, positions, scale, _ = case.inputs.values()
stored = [Rows("f32", rows, np.empty((6, 1, 4, 0), np.float16)) for rows in (keys, values)]


def watched(name):
    with watching() as traffic:
        out = LADDERS["attend"][name](q, *stored, BlockTable(blocks, starts), positions, scale)
    assert np.allclose(out, case.expected(), atol=1e-5)
    return traffic


print(f"blocks {blocks} start at positions {starts}, and the query is at {positions}")

# %% [markdown]
# ## Rung 1: a thread for each output
#
# Each of the 4 x 32 threads walks the table. In each entry it takes the rows up to the query's position, and that is
# all there is to paging and masking. A softmax must subtract the highest score, or `exp` overflows, so it walks
# twice: once to find that score, and once to add up.
#
# **Predict.** How many times is each number of a key read?

# %%
KEY_NUMBERS = 14 * 32
first = watched("rung1_thread_per_output")
assert first.reads("keys") == 256 * KEY_NUMBERS

# %% [markdown]
# 256 times: by 128 threads, twice each.
#
# ## Rung 2: an online softmax
#
# One walk will do. Subtract the highest score *so far*, and when a higher one comes, shrink what has been summed to
# match.


# %%
def online_softmax(scores, values, top=-1e30):
    total = weighted = np.float32(0)
    for score, value in zip(scores, values, strict=True):
        new_top = max(top, score)
        shrink, weight = np.exp(top - new_top), np.exp(score - new_top)
        top, total, weighted = new_top, total * shrink + weight, weighted * shrink + weight * value
    return weighted / total


scores, some_values = np.float32([1, 3, 2]), np.float32([10, 20, 40])
right = np.exp(scores) @ some_values / np.exp(scores).sum()
assert np.isclose(online_softmax(scores, some_values), right)

second = watched("rung2_online_softmax")
assert second.reads("keys") == 128 * KEY_NUMBERS

# %% [markdown]
# ## Break it
#
# Adding the same number to every score changes no softmax.
#
# **Predict.** We take 120 from each, and start the running maximum at 0. What comes out?

# %%
with np.errstate(invalid="ignore"):
    assert np.isnan(online_softmax(scores - 120, some_values, top=np.float32(0)))
assert np.isclose(online_softmax(scores - 120, some_values), right)

# %% [markdown]
# NaN: every weight is too small for float32, and that leaves 0 / 0. Ordinary random scores would never show it.
# Kernels start from `LOWEST`, which is -1e30, since minus infinity less itself is NaN too.
#
# ## Rung 3: share the scores
#
# The 32 threads of a head all work out the same scores. Let each work out a different one, and put it in shared
# memory for the others.
#
# **Predict.** How many reads of each number are left? And how many barriers does each chunk need?

# %%
third = watched("rung3_shared_scores")
assert third.reads("keys") == 4 * KEY_NUMBERS
assert max(access.barriers for access in third.accesses) == 2 * len(blocks)

panels = canvas(4.2, columns=3, sharey=True)
for axes, name, traffic in zip(panels, ["rung 1", "rung 2", "rung 3"], [first, second, third], strict=True):
    reads = np.bincount([access.cell for access in traffic.to("keys")], minlength=24 * 32).reshape(24, 32)
    axes.imshow(np.ma.masked_equal(reads, 0), cmap="Blues", norm="log", vmin=1, vmax=400, aspect="auto")
    axes.hlines(np.arange(3.5, 23, 4), -0.5, 31.5, color="black", linewidth=0.8)
    axes.set(title=f"{name}: {reads.max()} reads each", xlabel="dimension")
panels[0].set(ylabel="slot (white: never read)", yticks=range(0, 24, 4))
show()

# %% [markdown]
# Four, one for each query head. And two barriers. The first is plain: no score may be read before it is written. The
# second is the one that gets forgotten: no thread may write the next chunk's scores while another still reads these.
#
# ## Exercise: write rung 3
#
# There is a thread block for each query head, with a thread for each of the 32 dimensions. For each entry of the
# table:
#
# 1. thread `r` works out the score of row `r`, if that row is visible, and puts it in `scores`;
# 2. every thread takes in each visible row with the online softmax, using its own dimension of the value.
#
# The checker uses NaN in hidden slots and scores near -110 and 110. It counts your reads, and looks for races. Use
# `math.exp`.


# %%
@cuda.jit
def attention_kernel(q, keys, values, blocks, starts, position, scale, out):
    """q [H, 32], keys and values [6, G, 4, 32], blocks and starts [N] -> out [H, 32]."""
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
