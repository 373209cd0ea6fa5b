# %% [markdown]
# # 3. Masks by position
#
# In a pool, keys lie in any order, among slots that hold nothing or somebody's old bytes. **How does attention
# still get the right answer?**
#
# We fill a real pool with random keys and values, for one head of size 32. There is no model here.

# %%
import numpy as np

from refimpl import ops
from refimpl.course.exercises import check_masked_attention
from refimpl.course.pictures import canvas, show
from refimpl.device import CpuDevice
from refimpl.layout import Heads
from refimpl.ops.attention import visible
from refimpl.ops.formats import FORMATS
from refimpl.paging.page_table import PageTable
from refimpl.paging.pool import DeviceTable, Pool

LENGTH, SCALE = 35, 32**-0.5
rng = np.random.default_rng(0)
k, v = rng.standard_normal((2, LENGTH, 1, 32), np.float32)
q, positions = rng.standard_normal((3, 1, 32), np.float32), np.array([32, 33, 34])

table = PageTable(blocks=6, chunk=4, sinks=1, tail=2, placement_seed=1)
pool = Pool(CpuDevice(), blocks=6, layers=1, heads=Heads(1, 1, 32, SCALE), chunk=4, kv=FORMATS["f32"])
for position in range(LENGTH):
    table.append(1)
    slot = np.array([table.slot(position)])
    ops.set_rows(pool.keys[0], k[[position]], slot)
    ops.set_rows(pool.values[0], v[[position]], slot)

held = np.full(24, -1)  # the position that each slot stands for
for chunk, block in table.block_of.items():
    held[4 * block : 4 * block + 4] = range(4 * chunk, 4 * chunk + 4)
print(table, held, sep="\n")

# %% [markdown]
# ## One rule
#
# A query may read a slot if `0 <= the slot's position <= the query's position`. Nothing else matters: not the
# slot's number, and not what bytes it holds.
#
# **Predict.** The pool has 24 slots. How many does the query at position 32 see?

# %%
mask = visible(held, positions)
assert mask.sum(axis=1).tolist() == [21, 22, 23]

axes = canvas(2.2)
axes.imshow(mask, cmap="Blues", vmin=-0.1, vmax=1.8)
axes.vlines(np.arange(3.5, 23, 4), -0.5, 2.5, color="black")
axes.set_xticks(range(24), held)
axes.set_yticks(range(3), positions)
axes.set(xlabel="the position that each slot stands for, in slot order", ylabel="query")
axes.set_title("What each query may read (dark). Black lines part the blocks")
show()

# %% [markdown]
# 21: five whole chunks, and itself. The slot that stands for position 35 is hidden from all three, which is as
# well, because it still holds a row of an evicted chunk. The same rule makes attention causal, hides unwritten
# slots, and later takes back a wrong guess for free.
#
# The engine's op takes a *block table*: the resident chunks in text order, and where each is. Its answer is
# plain attention over the resident positions, even with NaN in the hidden slot.

# %%
for rows in (pool.keys[0], pool.values[0]):
    ops.set_rows(rows, np.full((1, 1, 32), np.nan, np.float32), np.flatnonzero(held == 35))

resident = DeviceTable(CpuDevice(), blocks=6, chunk=4)
resident.show(table.block_of)
print("blocks", resident.table.blocks, "start at", resident.table.starts)
answer = ops.attend(q, pool.keys[0], pool.values[0], resident.table, positions, SCALE)

seen = np.sort(held[mask[2]])
weights = np.exp(SCALE * k[seen, 0].astype(float) @ q[2, 0])
assert np.allclose(answer[2, 0], weights @ v[seen, 0] / weights.sum(), atol=1e-6)

# %% [markdown]
# ## Break it: zeroing is not masking
#
# It is tempting to skip the mask and keep unused slots at zero. But a key of zeros has a score of 0, and
# `exp(0)` is 1.
#
# **Predict.** Suppose that every real score is negative, about -8. What share of the attention goes to one
# zeroed slot among 23 real ones?

# %%
real_scores = SCALE * np.abs(k[seen, 0]) @ (-2 * np.abs(q[2, 0]))
stolen = 1 / (1 + np.exp(real_scores).sum())
print(f"real scores average {real_scores.mean():.1f}, and the empty slot takes {stolen:.0%}")
assert -9 < real_scores.mean() < -7 and stolen > 0.9

# %% [markdown]
# Over 90%. Nor is a weight of zero a cure for old bytes, because `0 * NaN` is NaN:

# %%
all_values = ops.get_rows(pool.values[0], np.arange(6))[:, 0]
zero_where_hidden = np.where(mask[2], 1 / 23, 0)
print(zero_where_hidden @ all_values[:, :4])
assert np.isnan(zero_where_hidden @ all_values).all()

# %% [markdown]
# Hidden slots must stay out of the sum altogether.
#
# ## Exercise
#
# Write attention for one query over the pool as it lies. A score is `scale * query @ key`. The checker puts NaN in
# the hidden slots, and makes every score very negative.


# %%
def my_attention(query, position, keys, values, held, scale):
    """query [32], keys and values [24, 32], the position in each slot or -1 [24] -> [32]."""
    raise NotImplementedError("write my_attention")


print(check_masked_attention(my_attention))
