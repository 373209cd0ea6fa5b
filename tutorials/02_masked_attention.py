# %% [markdown]
# # Masked attention
#
# In a pool, keys lie in any order, among slots that hold nothing or somebody's old bytes. **How does attention
# still get the right answer, and the very same bits wherever the chunks lie?**
#
# We fill a real pool with random keys and values, for one head of size 32. There is no model here.

# %%
import matplotlib.pyplot as plt
import numpy as np

from refimpl import ops
from refimpl.device import CpuDevice
from refimpl.layout import Heads
from refimpl.ops.attention import masked_attention, visible
from refimpl.ops.formats import FORMATS
from refimpl.paging.page_table import PageTable
from refimpl.paging.pool import DeviceTable, Pool

LENGTH, SCALE = 35, 32**-0.5
rng = np.random.default_rng(0)
k, v = rng.standard_normal((2, LENGTH, 1, 32), np.float32)
q, positions = rng.standard_normal((3, 1, 32), np.float32), np.array([32, 33, 34])


def fill(keys, placement_seed):
    """Write the text token by token. Returns the page table, the pool, and the position in each slot."""
    table = PageTable(blocks=6, chunk=4, sinks=1, tail=2, placement_seed=placement_seed)
    pool = Pool(CpuDevice(), blocks=6, layers=1, heads=Heads(1, 1, 32, SCALE), chunk=4, kv=FORMATS["f32"])
    for position in range(LENGTH):
        table.append(1)
        slot = np.array([table.slot(position)])
        ops.set_rows(pool.keys[0], keys[[position]], slot)
        ops.set_rows(pool.values[0], v[[position]], slot)
    held = np.full(24, -1)
    for chunk, block in table.block_of.items():
        held[4 * block : 4 * block + 4] = range(4 * chunk, 4 * chunk + 4)
    return table, pool, held


table, pool, held = fill(k, placement_seed=1)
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

figure, axes = plt.subplots(figsize=(9, 2.2), layout="constrained")
axes.imshow(mask, cmap="Blues", vmin=-0.1, vmax=1.8)
axes.vlines(np.arange(3.5, 23, 4), -0.5, 2.5, color="black")
axes.set_xticks(range(24), held)
axes.set_yticks(range(3), positions)
axes.set(xlabel="the position that each slot stands for, in slot order", ylabel="query")
axes.set_title("What each query may read (dark). Black lines part the blocks")
plt.show()

# %% [markdown]
# 21: five whole chunks, and itself. The slot that stands for position 35 is hidden from all three, which is as
# well, because it still holds a row of an evicted chunk. The same rule makes attention causal, hides unwritten
# slots, and later takes back a wrong guess for free.
#
# The engine's op takes a *block table*: the resident chunks in text order, and where each is. Its answer is
# plain attention over the resident positions, even with NaN in the hidden slot.


# %%
def attend(table, pool, q):
    resident = DeviceTable(CpuDevice(), blocks=6, chunk=4)
    resident.show(table.block_of)
    return ops.attend(q, pool.keys[0], pool.values[0], resident.table, positions, SCALE)


def by_the_book(query, keys, values):
    weights = np.exp(SCALE * keys.astype(float) @ query)
    return weights @ values / weights.sum()


def poison_hidden_slot(pool, held):
    for rows in (pool.keys[0], pool.values[0]):
        ops.set_rows(rows, np.full((1, 1, 32), np.nan, np.float32), np.flatnonzero(held == 35))


poison_hidden_slot(pool, held)
seen = np.sort(held[mask[2]])
answer = attend(table, pool, q)
assert np.allclose(answer[2, 0], by_the_book(q[2, 0], k[seen, 0], v[seen, 0]), atol=1e-6)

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
# Over 90%. And a weight of zero is no cure for old bytes either, because `0 * NaN` is NaN. Hidden slots must
# stay out of the sum altogether.
#
# ## Break it again: summing in slot order
#
# With the mask right, one could run attention over the pool just as it lies. In exact arithmetic the order of
# a sum is no matter.
#
# **Predict.** We place the same chunks in 20 ways. How many different results does each method give?


# %%
def attend_in_slot_order(pool, held, q):
    read = visible(held, positions).any(axis=0)
    keys, values = (ops.get_rows(rows[0], np.arange(6))[read] for rows in (pool.keys, pool.values))
    return masked_attention(q, keys, values, visible(held[read], positions), SCALE)


in_text_order, in_slot_order = set(), set()
for seed in range(20):
    table, pool, held = fill(k, seed)
    in_text_order.add(attend(table, pool, q).tobytes())
    in_slot_order.add(attend_in_slot_order(pool, held, q).tobytes())
    assert np.allclose(attend_in_slot_order(pool, held, q), answer, atol=1e-6)
print(f"different results: {len(in_text_order)} in text order, {len(in_slot_order)} in slot order")
assert len(in_text_order) == 1 and len(in_slot_order) > 10

# %% [markdown]
# One, against more than ten. They all agree to six digits, but floating-point addition is not associative, and
# now and then a last bit decides between two tokens. Walking the chunks in text order costs nothing, and makes
# "where a chunk lies changes nothing" a claim that a test can check bit for bit.
#
# ## Exercise
#
# Write attention for one query over the pool as it lies. The checker puts NaN in the hidden slot, makes every
# score negative, and wants the same bits under different placements.


# %%
def my_attention(query, position, keys, values, held):
    """query [32], keys and values [24, 32], the position in each slot [24] -> [32]. Scale scores by SCALE."""
    return None  # your code here


def check(attention):
    query, results = -np.abs(q[1, 0]), set()
    for seed in range(5):
        _, pool, held = fill(np.abs(k), seed)
        poison_hidden_slot(pool, held)
        keys, values = (ops.get_rows(rows[0], np.arange(6))[:, 0] for rows in (pool.keys, pool.values))
        result, seen = attention(query, 33, keys, values, held), np.sort(held[held <= 33])
        if result is None:
            return "Not yet: it returns nothing."
        if np.isnan(result).any():
            return "Not yet: a hidden slot got into the sum."
        if not np.allclose(result, by_the_book(query, np.abs(k[seen, 0]), v[seen, 0]), atol=1e-5):
            return "Not yet: the answer is wrong. Does position 33 see itself, and not 34?"
        results.add(result.tobytes())
    return "Right." if len(results) == 1 else "Close: the bits depend on the placement. In what order do you sum?"


print(check(my_attention))
