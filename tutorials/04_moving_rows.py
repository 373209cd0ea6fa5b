# %% [markdown]
# # 4. Why a row may move
#
# A chunk that comes back from the host lands in whichever block is free. **Why does that not confuse the model? And
# can it change the text at all?**
#
# We use random vectors first, and then a tiny Llama with random weights.
#
# ## The position is in the key
#
# A model learns where a token stands through RoPE, which turns its query and its key by an angle that grows with the
# position. The key is turned *before* it is stored.
#
# **Predict.** A query at position 30 meets a key from position 5. Which of these pairs gives the same score:
# (130, 105), or (30, 20)?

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


print(f"{score(30, 5):.3f} {score(130, 105):.3f} {score(30, 20):.3f}")
assert abs(score(30, 5) - score(130, 105)) < 1e-3 < abs(score(30, 5) - score(30, 20))

# %% [markdown]
# The first: only the distance counts. No slot appears in that sum, so a stored row means the same wherever it lies.
# Paging is copying bytes, and nothing is computed again.
#
# `POOL` is the pool of lesson 2, with 6 blocks of 4 and a tail of 2. `placement_seed` shuffles the order in which a
# context hands out its blocks.
#
# **Predict.** How far apart are the logits under two placements?

# %%
model, text = tiny_model("llama"), random_text(3000)


def logits_under(placement_seed):
    context = Context(model, **POOL, placement_seed=placement_seed)
    logits = context.feed(text, all_logits=True)
    print(context.sequence.table)
    return logits


assert logits_under(1).tobytes() == logits_under(2).tobytes()

# %% [markdown]
# Not apart at all: the same bits, at all 3,000 positions. That does not come for free.
#
# ## Break it: sum in slot order
#
# Attention is a sum over keys, and floating-point addition is not associative:

# %%
big, one = np.float16(2048), np.float16(1)
assert (big + one) + one == 2048 and big + (one + one) == 2050

# %% [markdown]
# The simplest kernel walks the pool from its first slot to its last, so the order of its sum depends on the
# placement. Ours walks the chunks in text order, through the block table. Here are both, with one line's difference.
# To bring the effect into view within a short text, they add up their values in float16, as some GPU kernels do.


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
# **Predict.** Under each order, at how many of the 3,000 positions does the placement change the likeliest token?

# %%
runs = {}
for order in ("text order", "slot order"):
    model.device.ops = SimpleNamespace(**vars(ops) | {"attend": attention_in(order)})
    runs[order] = logits_under(1), logits_under(2)
flips = {order: np.flatnonzero(one.argmax(axis=1) != two.argmax(axis=1)) for order, (one, two) in runs.items()}
gaps = {order: np.abs(one - two).max(axis=1) for order, (one, two) in runs.items()}
print({order: len(positions) for order, positions in flips.items()})
assert len(flips["text order"]) == 0 and gaps["text order"].max() == 0
assert 0 < len(flips["slot order"]) < 30 and gaps["slot order"].max() < 0.01

axes = canvas()
for order, gap in gaps.items():
    axes.plot(gap, ".", markersize=2, label=order)
axes.plot(flips["slot order"], gaps["slot order"][flips["slot order"]], "kx", markersize=10, label="another token wins")
axes.set(xlabel="position", ylabel="largest change in a logit", title="Two placements of the same chunks")
axes.legend(loc="upper right", ncols=3, markerscale=1.5)
show()

# %% [markdown]
# None in text order, although its arithmetic is just as coarse. In slot order no logit moves by as much as 0.01, but
# now and then two tokens are closer than that. It happens at under 1% of positions, and from the first such flip on,
# a generated text is another text.
#
# Neither answer is the more right. The gain is that "where a chunk lies changes nothing" becomes a claim that a test
# can check bit for bit, with no tolerance for a real bug to hide in.
#
# ## Exercise
#
# Take your attention from lesson 3, and make it give the same bits under every placement.


# %%
def my_attention(query, position, keys, values, held, scale):
    """query [32], keys and values [24, 32], the position in each slot or -1 [24] -> [32]."""
    raise NotImplementedError("write my_attention")


print(check_relocation(my_attention))
