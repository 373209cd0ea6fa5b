# %% [markdown]
# # 15. From right to fast
#
# Rung 3 is a sound kernel, and on an H100 it is far slower than PyTorch. **What do the six rungs above it find to
# save?**
#
# The data is that of lesson 14: random, with 4 query heads of 32 that share a KV head, and 14 visible keys.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import math

import numpy as np

from cuda_kernels.course.exercises import check_combine_kernel
from cuda_kernels.course.watcher import watching
from cuda_kernels.dialect import LOWEST, ZERO, cuda
from cuda_kernels.ops import LADDERS
from refimpl.conformance.cases import attention_case
from refimpl.course.optional import run_on_a_gpu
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


# %% [markdown]
# - **Rung 4** has a whole warp score each key, so that its threads read side by side.
# - **Rung 5** deals the table's entries out to several thread blocks, or *splits*. One token has too few heads to
#   keep a GPU busy.
# - **Rung 6** loads a key once, into registers, for all the query heads that share it.
#
# **Predict.** Each of them lowers one of three counts: reads of keys, requests for them, and the longest chain of
# reads of values. Which lowers which?

# %%
traffics = {name[4]: watched(name) for name in list(LADDERS["attend"])[2:6]}
counts = {
    "reads of keys": [traffic.reads("keys") for traffic in traffics.values()],
    "requests for keys": [traffic.requests("keys") for traffic in traffics.values()],
    "longest chain of values": [traffic.longest_chain("values") for traffic in traffics.values()],
}
assert counts["reads of keys"] == [1792, 1792, 1792, 14 * 32]
assert counts["requests for keys"] == [1792, 56, 56, 14]
assert counts["longest chain of values"] == [14, 14, 4, 4]

for axes, (title, numbers) in zip(canvas(2.8, columns=3), counts.items(), strict=True):
    axes.bar_label(axes.bar(list(traffics), numbers))
    axes.set(title=title, xlabel="rung", yticks=[], ymargin=0.15)
show()

# %% [markdown]
# Rung 4 cuts the requests by 32, rung 5 cuts the chain to one chunk, and rung 6 reads each stored number just once.
# Entries are dealt out by their place in the table, never by their block, so the bits still do not depend on the
# placement.
#
# ## Break it: average the splits
#
# Each split gives attention over its own keys. These have to be joined.
#
# **Predict.** Two splits hold equally many keys. Is the mean of their two answers right?

# %%
scores, some_values = np.array([[0.0, 1.0], [4.0, 5.0]]), np.array([[10.0, 10.0], [20.0, 20.0]])  # [splits, keys]
mass = np.exp(scores).sum(axis=1)
answers = (np.exp(scores) * some_values).sum(axis=1) / mass
right = (np.exp(scores) * some_values).sum() / np.exp(scores).sum()
print(f"the mean is {answers.mean():.1f}, and the answer {right:.1f}")
assert np.isclose(answers.mean(), 15) and round(right, 1) == 19.8
assert np.isclose(answers @ mass / mass.sum(), right)

# %% [markdown]
# No: 15, and not 19.8. A split counts by its share of the softmax's *mass*. So each hands in the log of its mass too,
# and a second kernel, `combine`, takes a softmax over those.
#
# ## The top of the ladder
#
# With every byte read once, only instructions are left to save.
#
# - **Rung 7** loads up to 16 bytes at a time, and unpacks quantised rows in registers.
# - **Rung 8** gives both products to the *tensor cores*, where a warp multiplies two small float16 matrices in one
#   instruction. The engine decodes with it.
# - **Rung 9** is for *prefill*, the reading of a prompt. It unpacks each tile of keys once, into shared memory, for
#   128 queries or more.
#
# They use single GPU instructions, each of which has a Python twin in `cuda_kernels/primitives.py`. So they too run
# here, on float16 rows:

# %%
wide = attention_case(chunks=(0, 3), chunk=16, unwritten=5, kv_heads=1, group=4, size=64, hidden="nan", placement=1)
q, keys, values, blocks, starts, positions, scale, _ = wide.inputs.values()
stored = [Rows("f16", rows.astype(np.float16), np.empty((4, 1, 16, 0), np.float16)) for rows in (keys, values)]
for name in list(LADDERS["attend"])[6:]:
    error = np.abs(
        LADDERS["attend"][name](q, *stored, BlockTable(blocks, starts), positions, scale) - wide.expected()
    ).max()
    print(f"{name:20} is off by {error:.0e}")
    assert error < 2e-3

# %% [markdown]
# Counts suggest, and only a card can tell. These are the [measured times](../docs/performance.md#the-ladders):
#
# ![The time of each rung on an H100, beside PyTorch and the memory's floor](../docs/images/kernels.png)
#
# With an NVIDIA GPU and PyTorch, this cell times rung 8 on your own card.

# %%
run_on_a_gpu("bench", "attention", "--keys", "4096")

# %% [markdown]
# ## Exercise
#
# Write `combine`. There is a thread block for each head, with a thread for each of the 32 dimensions. A split that
# saw no key has a log mass of `LOWEST`.


# %%
@cuda.jit
def combine_kernel(mixed, log_mass, out):
    """Each split's answer [H, splits, 32] and the log of its mass [H, splits] -> out [H, 32]."""
    head, dim = cuda.blockIdx.x, cuda.threadIdx.x
    top, total, weighted = LOWEST, ZERO, ZERO
    # The gap: about seven lines. Use `math.exp`.


print(check_combine_kernel(combine_kernel))
