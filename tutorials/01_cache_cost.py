# %% [markdown]
# # 1. What a KV cache costs
#
# To write the next token, a model attends to a key and a value for every token before it. It keeps them all, in
# its *KV cache*. **How big does that get, and what would it take to stop it growing?**
#
# This lesson has no weights, only sizes. Qwen3.6-27B has 64 layers. Every fourth has full attention, with 4 KV heads
# of 256 numbers. The other 48 keep a state of fixed size, which lesson 6 comes back to.
#
# **Predict.** At two bytes a number, how much cache does one token take? And 262,144 tokens, the model's limit?

# %%
import numpy as np

from refimpl import Context, KVFlashError
from refimpl.course.exercises import check_pool_bytes
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import random_text, tiny_model
from refimpl.layout import Heads, Paged
from refimpl.paging.settings import Settings
from refimpl.paging.sizing import footprint

KIB, MIB, GIB, LIMIT = 2**10, 2**20, 2**30, 262_144
layers = 16 * [Paged(Heads(query_heads=24, kv_heads=4, size=256, scale=1 / 16), frequencies=())]
per_token = {kv: footprint(layers, Settings(4096, kv, LIMIT)).per_token for kv in ("f16", "q8_0", "q4_0")}

for kv, size in per_token.items():
    print(f"{kv}: {size / KIB:g} KiB a token, {LIMIT * size / GIB:g} GiB in all, {4096 * size / MIB:g} MiB for 4,096")
assert per_token["f16"] == 16 * 2 * 4 * 256 * 2 == 64 * KIB  # layers, K and V, heads, numbers, bytes
assert LIMIT * per_token["f16"] == 16 * GIB
assert [4096 * size / MIB for size in per_token.values()] == [256, 136, 72]

# %% [markdown]
# 64 KiB, and 16 GiB. It costs time too, as every new token reads all of it. Narrower formats (lesson 5) divide the
# size, but it still grows with the text.
#
# KVFlash gives the cache a *pool* of fixed size on the GPU, say 4,096 slots, which is 256 MiB. What does not fit
# waits in host memory, which is cheaper, and comes back when the text needs it.
#
# ## The same, at a size that can be drawn
#
# Here is the real engine, with a tiny Llama of random weights. Tokens move in *chunks*, here of 4 rather than 64, and
# the pool has 24 slots.
#
# **Predict.** After 60 tokens, how many chunks are in the pool, and how many on the host?

# %%
model = tiny_model("llama")
pooled = Context(model, pool=24, chunk=4, tail=2, policy="lru")
full = Context(model, pool=None, chunk=4, max_ctx=60)

chunk_bytes, history = pooled.stats.pool_bytes // 6, []
for token in random_text(60):
    for context in (pooled, full):
        context.feed([token])
    history.append([full.stats.resident_bytes, pooled.stats.resident_bytes, pooled.stats.host_bytes])
history = np.array(history) // chunk_bytes
assert history[-1].tolist() == [15, 6, 9]

axes = canvas()
for column, label, style in zip(
    history.T, ["full cache", "pool", "the pool's host store"], ["--", "-", ":"], strict=True
):
    axes.step(range(1, 61), column, style, where="post", label=label, linewidth=2)
axes.set(xlabel="tokens read", ylabel="chunks", title="The pool stops growing, and the host takes the rest")
axes.legend()
show()

# %% [markdown]
# Six and nine. Nothing is lost, but what is on the host is out of the model's sight.
#
# ## Break it
#
# The plain cure for a cache that is too big is to make it smaller. Without paging, that is simply a shorter limit:

# %%
try:
    Context(model, pool=None, chunk=4, max_ctx=24).feed(random_text(60))
except KVFlashError as refusal:
    print(refusal)
else:
    raise AssertionError("that should have been refused")

# %% [markdown]
# And paging has its price too. **Predict.** Up to which token does the pool give exactly the logits of the full
# cache?

# %%
pooled.reset()
full.reset()
same = [np.array_equal(pooled.feed([token]), full.feed([token])) for token in random_text(60)]
print("".join("=" if equal else "x" for equal in same))
assert same == 24 * [True] + 36 * [False]

# %% [markdown]
# For 24 tokens, to the last bit. From then on the answer depends on which chunks are in sight. So there are two jobs,
# and this course is about both: moving chunks without ever spoiling one, and choosing the right ones.
#
# ## Exercise
#
# Work out the size of a pool. `f32` and `f16` take 4 and 2 bytes a number. `q8_0` and `q4_0` take 8 and 4 bits a
# number, and a two-byte scale for every 32. The checker allocates real pools and compares.


# %%
def pool_bytes(layers, kv_heads, size, slots, kv):
    """`size` is that of a head, and `kv` is a format's name."""
    raise NotImplementedError("write pool_bytes")


print(check_pool_bytes(pool_bytes))
