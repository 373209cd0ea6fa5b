# %% [markdown]
# # 1. What a KV cache costs
#
# To choose the next *token*, a word or a piece of one, a transformer scores a *query* against a *key* for every earlier
# token. A *softmax* turns the scores into weights that add up to 1: it takes `exp` of each, and divides by their sum.
# The result is the mean of those tokens' *values* under these weights. That is attention. Keys and values never change
# once they are computed, so an engine keeps them all in GPU memory, as the *KV cache*.
#
# **How big does that get, and what would it take to stop it growing?**
#
# That paragraph is all that this part of the course assumes. If it was new to you, read
# [One token through a transformer](../models/01_one_token.py) first. The [glossary](../glossary.md) lists the terms.

# %%
import numpy as np

from refimpl import Context, KVFlashError
from refimpl.cache.footprint import footprint
from refimpl.cache_spec import Heads, Paged
from refimpl.course.exercises import check_pool_bytes
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import random_text, tiny_model
from refimpl.paging.settings import Settings

KIB, MIB, GIB, LIMIT = 2**10, 2**20, 2**30, 262_144

# %% [markdown]
# Take Qwen3.6-27B. It has 64 layers, and every fourth has *full attention*, which sees the whole text. The other 48
# keep a state of fixed size, and lesson 6 comes back to them. A full-attention layer has 24 query heads, but they share
# just 4 *KV heads* (this is grouped-query attention, or GQA). Each KV head stores a key of 256 numbers for every token,
# and a value of the same size.
#
# **Predict.** At two bytes a number, how much cache does one token take? And 262,144 tokens, the model's limit?

# %% tags=["answer"]
layers = 16 * [Paged(Heads(query_heads=24, kv_heads=4, size=256, scale=1 / 16), frequencies=())]
per_token = {kv: footprint(layers, Settings(4096, kv, LIMIT)).per_token for kv in ("f16", "q8_0", "q4_0")}

for kv, size in per_token.items():
    print(f"{kv}: {size / KIB:g} KiB a token, {LIMIT * size / GIB:g} GiB in all, {4096 * size / MIB:g} MiB for 4,096")
assert per_token["f16"] == 16 * 2 * 4 * 256 * 2 == 64 * KIB  # layers, K and V, heads, numbers, bytes
assert LIMIT * per_token["f16"] == 16 * GIB
assert [4096 * size / MIB for size in per_token.values()] == [256, 136, 72]

# %% [markdown] tags=["answer"]
# 64 KiB for a token, and 16 GiB for the whole context, on top of the weights. The other two lines are for *quantised*
# formats, which store fewer bits for each number (lesson 5). They divide the size, but it still grows with the text.

# %% [markdown]
# The cache costs time as well as memory. Each new token reads all of it, and *decoding*, which is generating one token
# after another, is limited mostly by how fast the GPU can read its memory. So a model slows down as its text grows.
#
# KVFlash gives the cache a *pool* of fixed size on the GPU, say 4,096 tokens' worth. What is in the pool is *resident*.
# What does not fit is *evicted*: it is copied to *host* memory, the computer's ordinary RAM, which is larger and
# cheaper. An operating system does much the same between RAM and a disk, and the word for it, *paging*, comes from
# there. Attention then has two ways to go on:
#
# - In **exact mode**, the default, it also reads the evicted parts, a little at a time. The answer is the full cache's.
# - If you name a **policy**, it reads only what is resident, which is faster. The policy decides what stays, and which
#   evicted parts are *recalled* because the text needs them again.
#
# ## The same, at a size that can be drawn
#
# Here is the real engine, with a tiny Llama of random weights. A `Context` is one text that a model is reading, and
# `feed` gives it tokens. They are paged in *chunks* of consecutive tokens: normally 64, and here 4. One context gets a
# pool with room for 24 tokens, and the other gets `pool=None`, an ordinary *full cache* that keeps everything.

# %%
model = tiny_model("llama")
pooled = Context(model, pool=24, chunk=4, tail=2)  # lesson 2 explains `tail`
full = Context(model, pool=None, chunk=4, max_ctx=60)

# %% [markdown]
# **Predict.** After 60 tokens, how many chunks are in the pool, and how many on the host?

# %% tags=["answer"]
chunk_bytes, history = pooled.stats.pool_bytes // 6, []
for token in random_text(60):
    for context in (pooled, full):
        context.feed([token])
    history.append([full.stats.resident_bytes, pooled.stats.resident_bytes, pooled.stats.host_bytes])
history = np.array(history) // chunk_bytes
assert history[-1].tolist() == [15, 6, 9]

# %% tags=["answer", "plot"]
axes, labels = canvas(), ["full cache", "pool", "the pool's host store"]
for column, label, style in zip(history.T, labels, ["--", "-", ":"], strict=True):
    axes.step(range(1, 61), column, style, where="post", label=label, linewidth=2)
axes.set(xlabel="tokens read", ylabel="chunks", title="The pool stops growing, and the host takes the rest")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# Six are in the pool, and the other nine are on the host. Nothing has been thrown away.

# %% [markdown]
# `feed` returns the *logits*, the model's scores for the next token, so we can compare a pool with the full cache after
# every token. We try exact mode, and the policy `"lru"`, which simply keeps the newest chunks.
#
# **Predict.** In each, for how many of 60 tokens are the logits those of the full cache?

# %% tags=["answer"]
full.reset()
truth, errors = np.array([full.feed([token]) for token in random_text(60)]), {}
for name, policy in {"exact": None, "lru": "lru"}.items():
    context = Context(model, pool=24, chunk=4, tail=2, policy=policy)
    errors[name] = np.abs([context.feed([token]) for token in random_text(60)] - truth).max(axis=1)
    print(f"{name:6}", "".join("=" if error == 0 else "~" if error < 1e-4 else "x" for error in errors[name]))
assert not errors["exact"][:24].any() and not errors["lru"][:24].any()
assert errors["exact"].max() < 1e-4 < errors["lru"][24:].min()

# %% [markdown] tags=["answer"]
# For the 24 that fit, both have the very same bits (`=`). After that, exact mode differs only by rounding (`~`), as it
# adds the same numbers in another order. Under the policy the logits are different ones (`x`), as the model no longer
# sees the evicted chunks. So a pool alone costs no accuracy. Naming a policy does, and buys speed.

# %% [markdown]
# ## Break it
#
# Could we not simply give an ordinary cache 24 slots? Without paging, a smaller cache is just a lower limit on the
# length of the text:

# %%
try:
    Context(model, pool=None, chunk=4, max_ctx=24).feed(random_text(60))
except KVFlashError as refusal:
    print(refusal)
else:
    raise AssertionError("that should have been refused")

# %% [markdown]
# So a paged cache must move chunks without ever damaging or confusing them, which lessons 2 to 6 are about. A policy
# must keep the right ones resident (lessons 7 and 8), and exact mode must read the others cheaply (lesson 11).
#
# ## Exercise
#
# Work out the size of a pool in bytes. A *slot* holds one token's keys and values, for every layer and KV head. The
# formats `f32` and `f16` take 4 and 2 bytes for each number. `q8_0` and `q4_0` take 8 and 4 bits for each number, and
# also a two-byte scale for every 32 numbers.
#
# Replace the `raise` line, and run the lesson again until it prints `Right.` The checker allocates real pools, and
# compares their sizes with yours.


# %%
def pool_bytes(layers, kv_heads, size, slots, kv):
    """`size` is the numbers in one head's key, and `kv` is a format's name."""
    raise NotImplementedError("write pool_bytes")


print(check_pool_bytes(pool_bytes))

# %% [markdown]
# ## Read next
#
# - [`refimpl/minimal.py`](../../refimpl/minimal.py): the whole idea of this part of the course, in one short file.
# - [`refimpl/cache/footprint.py`](../../refimpl/cache/footprint.py): every byte that a context takes on the device.
# - [`refimpl/paging/pool.py`](../../refimpl/paging/pool.py): how a pool's bytes are laid out.
# - Pope et al., [Efficiently Scaling Transformer Inference](https://arxiv.org/abs/2211.05102), 2022: why decoding is
#   limited by memory, and what the KV cache has to do with it.
