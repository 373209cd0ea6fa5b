# %% [markdown]
# # 3. Masks by position
#
# In an ordinary KV cache, row `i` holds position `i`, so a query simply reads the rows up to its own. In a pool the
# chunks lie in any order, and some slots hold nothing, or bytes left behind by an evicted chunk. **How does attention
# still get the right answer?**
#
# We need no model for this. We write random keys and values for 35 positions into a real pool, for one head of size 32.
# `ops.set_rows` stores a row in a slot. `placement_seed` shuffles the order in which the blocks are handed out.

# %%
import numpy as np

from refimpl import ops
from refimpl.cache_spec import Heads
from refimpl.course.exercises import check_masked_attention
from refimpl.course.pictures import canvas, show
from refimpl.device import CpuDevice
from refimpl.ops.attention import visible
from refimpl.ops.formats.kv import FORMATS
from refimpl.paging.page_table import PageTable
from refimpl.paging.pool import DeviceTable, Pool

LENGTH, SCALE = 35, 32**-0.5
rng = np.random.default_rng(0)
k, v = rng.standard_normal((2, LENGTH, 1, 32), np.float32)
q, positions = rng.standard_normal((3, 1, 32), np.float32), np.array([32, 33, 34])  # the last three tokens' queries

table = PageTable(blocks=6, chunk=4, sinks=1, tail=2, placement_seed=1)
pool = Pool(CpuDevice(), blocks=6, layers=1, heads=Heads(1, 1, 32, SCALE), chunk=4, kv=FORMATS["f32"])
for position in range(LENGTH):
    table.append(1)
    slot = np.array([table.slot(position)])
    ops.set_rows(pool.keys[0], k[[position]], slot)
    ops.set_rows(pool.values[0], v[[position]], slot)

held = np.full(24, -1)  # the position that each slot stands for, or -1 in a free block
for chunk, block in table.block_of.items():
    held[4 * block : 4 * block + 4] = range(4 * chunk, 4 * chunk + 4)
print(table, held, sep="\n")

# %% [markdown]
# ## One rule
#
# An *attention mask* says which keys each query may read. Ours follows from one rule: a query may read a slot if
# `0 <= the slot's position <= the query's position`. The slot's own number plays no part, and nor do the bytes in it.
#
# **Predict.** The pool has 24 slots. How many of them may the query at position 32 read?

# %% tags=["answer"]
mask = visible(held, positions)  # [3 queries, 24 slots]
assert mask.sum(axis=1).tolist() == [21, 22, 23]

# %% tags=["answer", "plot"]
axes = canvas(2.2)
axes.imshow(mask, cmap="Blues", vmin=-0.1, vmax=1.8)
axes.vlines(np.arange(3.5, 23, 4), -0.5, 2.5, color="black")
axes.set_xticks(range(24), held)
axes.set_yticks(range(3), positions)
axes.set(xlabel="the position that each slot stands for, in slot order", ylabel="query")
axes.set_title("What each query may read (blue). Lines part the blocks")
show()

# %% [markdown] tags=["answer"]
# 21: five whole chunks, and its own slot. Positions 33 and 34 are in the pool, but they lie in its future. The slot for
# position 35 is hidden from all three queries. That matters, because it has not been written yet, and still holds a row
# of the chunk that had this block before.

# %% [markdown]
# So the one rule does two jobs. It is the usual *causal mask*, which keeps a token from seeing later ones, and it hides
# the slots that are not written yet. In lesson 10 it will also hide rejected guesses, at no cost.
#
# The engine does not keep a position for every slot. Its attention op takes a *block table*, which lists the resident
# chunks in text order, with each one's block and first position. The result is exactly ordinary attention over the
# resident positions. To prove that the hidden slot is never read, we first fill it with NaN.

# %%
for rows in (pool.keys[0], pool.values[0]):
    ops.set_rows(rows, np.full((1, 1, 32), np.nan, np.float32), np.flatnonzero(held == 35))

resident = DeviceTable(CpuDevice(), blocks=6, chunk=4)
resident.show(table.block_of)
print("blocks", resident.table.blocks, "start at", resident.table.starts)
answer = ops.attend(q, pool.keys[0], pool.values[0], resident.table, positions, SCALE)

seen = np.sort(held[mask[2]])  # the positions that the last query sees
weights = np.exp(SCALE * k[seen, 0].astype(float) @ q[2, 0])  # the softmax, before its division
assert np.allclose(answer[2, 0], weights @ v[seen, 0] / weights.sum(), atol=1e-6)

# %% [markdown]
# ## Break it: zeroing is not masking
#
# It is tempting to skip the mask, and keep the unused slots filled with zeros. A value of zeros adds nothing to the
# sum, after all. But a key of zeros has a score of 0, so the softmax gives it the weight `exp(0)`, which is 1.
#
# **Predict.** Only the differences between scores matter to a softmax, so a head's real scores may well all be
# negative. Suppose that they are about -8. What share of the attention goes to one zeroed slot, among 23 real ones?

# %% tags=["answer"]
real_scores = SCALE * np.abs(k[seen, 0]) @ (-2 * np.abs(q[2, 0]))
stolen = 1 / (1 + np.exp(real_scores).sum())
print(f"real scores average {real_scores.mean():.1f}, and the empty slot takes {stolen:.0%}")
assert -9 < real_scores.mean() < -7 and stolen > 0.9

# %% [markdown] tags=["answer"]
# Over 90%. The empty slot has by far the best score, and the head's output shrinks to almost nothing.

# %% [markdown]
# The usual way to mask is to set a hidden slot's score to minus infinity, which makes its weight 0. Even that is not
# enough in a pool. Memory that was never written can hold any bits, including those of NaN, and `0 * NaN` is NaN:

# %%
all_values = ops.get_rows(pool.values[0], np.arange(6))[:, 0]
zero_where_hidden = np.where(mask[2], 1 / 23, 0)
print(zero_where_hidden @ all_values[:, :4])
assert np.isnan(zero_where_hidden @ all_values).all()

# %% [markdown]
# So hidden slots must be left out of the sum altogether.
#
# ## Exercise
#
# Write attention for one query over the pool as it lies. Pick out the slots that the query may read. Score each with
# `scale * query @ key`, take the softmax of the scores, and return the values' sum under those weights. The checker
# puts NaN in the hidden slots. It also tries scores so negative that their `exp` is 0 in float32, so subtract the
# largest score first. That also copes with scores that lie far apart.


# %%
def my_attention(query, position, keys, values, held, scale):
    """query [32], keys and values [24, 32], the position in each slot or -1 [24] -> [32]."""
    raise NotImplementedError("write my_attention")


print(check_masked_attention(my_attention))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/attention.py`](../../refimpl/ops/attention.py): `visible` is the rule, and `lined_up` applies it to a
#   block table.
# - [`refimpl/ops/rows.py`](../../refimpl/ops/rows.py): `set_rows` and `get_rows`.
# - Kwon et al., [PagedAttention](https://arxiv.org/abs/2309.06180), 2023: attention through a block table, on a GPU.
