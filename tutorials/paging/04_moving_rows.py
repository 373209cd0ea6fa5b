# %% [markdown]
# # 4. Why a row may move
#
# A chunk that is recalled from the host lands in whichever block is free, which is seldom the one that it left.
# **Why does that not confuse the model? And can it change the text at all?**
#
# ## The position is in the key
#
# A model learns where a token stands through *rotary position embedding*, or [RoPE](../models/02_rope.py). It rotates
# the token's query and key by angles that grow with the token's position. The engine rotates a key *before* it stores
# it. Here is the score of one random query with one random key, at any two positions.

# %%
from types import SimpleNamespace

import numpy as np

from refimpl import Context, ops
from refimpl.course.exercises import check_relocation
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import POOL, random_text, tiny_model
from refimpl.ops.attention import visible

q, k = np.random.default_rng(0).standard_normal((2, 1, 1, 32), np.float32)
frequencies = 10_000 ** -np.linspace(0, 1, 16, endpoint=False, dtype=np.float32)


def score(query_at, key_at):
    return float((ops.rope(q, np.array([query_at]), frequencies) * ops.rope(k, np.array([key_at]), frequencies)).sum())


# %% [markdown]
# **Predict.** The query at position 30 meets the key from position 5. Which of these pairs of positions gives the same
# score: (130, 105), or (30, 20)?

# %% tags=["answer"]
print(f"{score(30, 5):.3f} {score(130, 105):.3f} {score(30, 20):.3f}")
assert abs(score(30, 5) - score(130, 105)) < 1e-3 < abs(score(30, 5) - score(30, 20))

# %% [markdown] tags=["answer"]
# The first, because only the distance between the two positions counts.

# %% [markdown]
# The slot appears nowhere in that calculation. A stored key carries its position inside it, so it means the same in any
# slot. Paging is therefore just copying bytes, and nothing has to be computed again.
#
# Let us test that on a tiny Llama with random weights. `POOL` holds the settings of lesson 2: 6 blocks of 4 tokens, and
# a tail of 2. It also has `exact=False`, so that attention reads the pool alone, which is the part that we are testing.
# `placement_seed` shuffles the order in which a context hands out its blocks.

# %%
model, text = tiny_model("llama"), random_text(2000)


def logits_under(placement_seed):
    return Context(model, **POOL, placement_seed=placement_seed).feed(text, all_logits=True)


# %% [markdown]
# **Predict.** Over 2,000 tokens, how far apart do the logits get under two different placements?

# %% tags=["answer"]
assert logits_under(1).tobytes() == logits_under(2).tobytes()

# %% [markdown] tags=["answer"]
# They have the same bits, at all 2,000 positions. The project calls this guarantee **Relocation**.

# %% [markdown]
# ## Break it: sum in slot order
#
# The mathematics promises the same result, but not the same bits. Attention is a sum over keys, and floating-point
# addition is not *associative*: every addition rounds, so the order of the terms changes the result. In float16, 2,049
# cannot be stored, and rounds back to 2,048:

# %%
big, one = np.float16(2048), np.float16(1)
assert (big + one) + one == 2048 and big + (one + one) == 2050

# %% [markdown]
# A *kernel* is a function that runs on a GPU. The simplest one for attention walks the pool from its first slot to its
# last, so the order of its sum depends on the placement. Ours follows the block table, and walks the chunks in text
# order wherever they lie. Here are both, and they differ in one line. They add up their values in float16, as some GPU
# kernels do, so that the effect shows within a short text.


# %%
def attention_in(order):
    def attend(q, keys, values, table, positions, scale, window):
        blocks, starts = table.blocks[table.blocks >= 0], table.starts[table.blocks >= 0]
        walk = np.argsort(blocks if order == "slot order" else starts)  # the one line
        k, v = (ops.get_rows(rows, blocks[walk]).repeat(2, axis=1) for rows in (keys, values))  # [S, H, D]
        mask = visible((starts[walk, None] + np.arange(4)).ravel(), positions)
        scores = np.where(mask[:, None], scale * (q[:, :, None] * k.swapaxes(0, 1)).sum(axis=-1), -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))  # [T, H, S]
        terms = (weights[..., None] * v.swapaxes(0, 1)).astype(np.float16)
        return terms.cumsum(axis=2)[:, :, -1] / weights.cumsum(axis=-1)[..., -1:]  # cumsum adds one at a time

    return attend


# %% [markdown]
# **Predict.** We put each into the engine, and run the two placements again. Under each order, at how many of the 2,000
# positions does the placement change which token is the likeliest?

# %% tags=["answer"]
runs = {}
for order in ("text order", "slot order"):
    model.device.ops = SimpleNamespace(**vars(ops) | {"attend": attention_in(order)})
    runs[order] = logits_under(1), logits_under(2)
flips = {order: np.flatnonzero(one.argmax(axis=1) != two.argmax(axis=1)) for order, (one, two) in runs.items()}
gaps = {order: np.abs(one - two).max(axis=1) for order, (one, two) in runs.items()}
print({order: len(positions) for order, positions in flips.items()})
assert len(flips["text order"]) == 0 and gaps["text order"].max() == 0
assert 0 < len(flips["slot order"]) < 20 and gaps["slot order"].max() < 0.01

# %% tags=["answer", "plot"]
axes = canvas()
for order, gap in gaps.items():
    axes.plot(gap, ".", markersize=2, label=order)
axes.plot(flips["slot order"], gaps["slot order"][flips["slot order"]], "kx", markersize=10, label="another token wins")
axes.set(xlabel="position", ylabel="largest change in a logit", title="Two placements of the same chunks")
axes.legend(loc="upper right", ncols=3, markerscale=1.5)
show()

# %% [markdown] tags=["answer"]
# At none in text order, although its arithmetic is just as coarse. In slot order, no logit moves by as much as 0.01.
# But now and then the two best tokens are closer together than that, and they change places. It happens at under 1% of
# the positions, yet one such flip is enough: a generated text continues from the other token, and is a different text
# from there on.

# %% [markdown]
# Neither order is more accurate. The gain from a fixed order is in testing. "The placement changes nothing" becomes a
# claim that can be checked bit for bit, so there is no tolerance under which a small real bug could pass for rounding.
#
# ## Exercise
#
# Take your attention from lesson 3, and make it give the same bits under every placement. More precision will not do,
# as the checker also tries large values that cancel.


# %%
def my_attention(query, position, keys, values, held, scale):
    """query [32], keys and values [24, 32], the position in each slot or -1 [24] -> [32]."""
    raise NotImplementedError("write my_attention")


print(check_relocation(my_attention))

# %% [markdown]
# ## Read next
#
# - `DeviceTable.show` in [`refimpl/paging/pool.py`](../../refimpl/paging/pool.py): the `sorted` on which Relocation
#   rests.
# - [Write a property: Relocation](../testing/02_relocation.py): test this guarantee yourself.
# - Su et al., [RoFormer](https://arxiv.org/abs/2104.09864), 2021: RoPE.
# - Goldberg, [What Every Computer Scientist Should Know About Floating-Point
#   Arithmetic](https://doi.org/10.1145/103162.103163), 1991.
