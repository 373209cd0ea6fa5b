# %% [markdown]
# # 6. What is paged, and what is not
#
# In Llama, every layer attends to the whole text. Newer models save memory by letting most of their layers remember
# less. **Which layers need the pool?**
#
# A model tells its cache what each layer remembers, in a list called its `layout`. There are four kinds of entry. You
# need only this table here, and the links lead to how each kind works.
#
# | Kind | It remembers | Found in |
# |---|---|---|
# | `Paged` | a key and a value for every token: full attention | every family |
# | `Recurrent` | a matrix for each head, which every token updates | Qwen, as [DeltaNet](../models/03_delta_rule.py) |
# | `Sliding` | a [window](../models/06_windows_and_sharing.py) of recent keys and values, in a *ring* | Gemma, Laguna |
# | `Shared` | nothing, because it reads an earlier layer's keys and values | the small Gemmas |
#
# We use a tiny model of each family, with random weights, and with the same kinds of layer as the published ones.
# `POOL` is lesson 4's small pool, with exact mode off. What is paged is the same in both modes.

# %%
import numpy as np

from refimpl import Context
from refimpl.cache_spec import Paged, Recurrent, Shared, Sliding
from refimpl.course.exercises import check_bytes_per_token
from refimpl.course.pictures import HOST, PROTECTED, RESIDENT, canvas, show, tiles
from refimpl.course.tiny_models import POOL, random_text, tiny_model

models = {family: tiny_model(family) for family in ("llama", "qwen3_5", "qwen3_5_moe", "gemma4", "laguna")}

# %% [markdown]
# **Predict.** `qwen3_5_moe` is `qwen3_5` with a [mixture of experts](../models/05_experts.py) (MoE): each layer has
# many MLPs, and picks a few for each token. What does that add to its layout?

# %% tags=["answer"]
assert models["qwen3_5_moe"].layout == models["qwen3_5"].layout

# %% [markdown] tags=["answer"]
# Nothing. Experts are weights, and remember nothing of the text. They do compete with the cache for the GPU's memory,
# and `kvflash plan` works out how many more of them fit beside a pool than beside a full cache.


# %% tags=["plot"]
def tile(memory):
    if isinstance(memory, Shared):
        return f"reads {memory.source}", HOST
    return {Paged: ("paged", PROTECTED), Recurrent: ("state", "#b9dfb5"), Sliding: ("ring", RESIDENT)}[type(memory)]


axes = canvas(3)
tiles(axes, [[tile(memory) for memory in model.layout] for model in models.values()], list(models))
axes.set(xlabel="layer", title="What each layer remembers")
show()

# %% [markdown]
# **Predict.** As the text grows from 40 tokens to 400, which of these grow: the pool, the rings and states, or the host
# store?

# %% tags=["answer"]
for family, model in models.items():
    context, sizes = Context(model, **POOL), []
    for count in (40, 360):
        context.feed(random_text(count))
        buffers = context.sequence.cache.fixed_buffers()
        others = sum(buffer.nbytes for name, buffer in buffers.items() if name != "queries")
        sizes.append((context.stats.pool_bytes, others, context.stats.host_bytes))
    print(f"{family:12} bytes in the pool, rings and states, and host: {sizes[0]} -> {sizes[1]}")
    assert sizes[0][:2] == sizes[1][:2] and sizes[0][2] < sizes[1][2]

# %% [markdown] tags=["answer"]
# Only the host store. A ring overwrites its oldest row, and a recurrent state is updated in place, so both have a fixed
# size without our help. Once the pool caps the `Paged` layers too, nothing on the GPU grows with the text.

# %% [markdown]
# ## Break it: take some tokens back
#
# An engine often runs tokens that it then has to take back, or *rewind*: a trial reading of a question (lesson 7), or a
# wrong guess (lesson 10). For a paged layer that needs no copy of any row. We set the length back, and lesson 3's rule
# hides the rows that now lie in the future.
#
# `context.mark()` notes a point to return to, and `context.rewind(mark)` returns to it. A mark also holds copies of the
# rings and the recurrent states, in its `buffers`. To see whether those are needed, we throw them away.


# %%
def survives(model, detour, keep_copies):
    """After a detour of so many tokens and a rewind, are the logits those of a context that made no detour?"""
    context, straight = Context(model, **POOL), Context(model, **POOL)
    for each in (context, straight):
        each.feed(random_text(30))
    mark = context.mark()
    if not keep_copies:
        mark.buffers.clear()
    context.feed(random_text(detour, seed=1))
    context.rewind(mark)
    return np.array_equal(context.feed([7]), straight.feed([7]))


assert all(survives(model, 40, keep_copies=True) for model in models.values())

# %% [markdown]
# **Predict.** Without the copies, which families survive a detour of 3 tokens? And one of 40? The windows here are 8
# tokens long.

# %% tags=["answer"]
survivors = {n: [name for name, model in models.items() if survives(model, n, keep_copies=False)] for n in (3, 40)}
print(survivors)
assert survivors == {3: ["llama", "gemma4", "laguna"], 40: ["llama"]}

# %% [markdown] tags=["answer"]
# The Qwens survive neither. Every token is blended into a recurrent state, and no mask can take one out again, so the
# state has to be copied beforehand. Gemma and Laguna survive the short detour, because a ring's rows are hidden by
# position too, and our rings are a little larger than their windows. But the long detour goes all the way round the
# ring, and overwrites rows that are needed again after the rewind.

# %% [markdown]
# ## Exercise
#
# Given a layout, how many bytes does each slot of the pool take, in `f32`? Use `isinstance` to tell the kinds apart. An
# attention layer's entry has `heads`, which has `query_heads`, `kv_heads` and `size`.


# %%
def bytes_per_token(layout):
    """`layout` is a list of Paged, Recurrent, Sliding and Shared."""
    raise NotImplementedError("write bytes_per_token")


print(check_bytes_per_token(bytes_per_token))

# %% [markdown]
# ## Read next
#
# - [`refimpl/cache_spec.py`](../../refimpl/cache_spec.py): the four kinds, and all that a model may ask of its cache.
# - [`refimpl/cache/model_cache.py`](../../refimpl/cache/model_cache.py): how each layer gets its pool, ring or state.
# - Yang, Kautz and Hatamizadeh, [Gated Delta Networks](https://arxiv.org/abs/2412.06464), 2024: the recurrent layer.
# - Gemma Team, [Gemma 3 Technical Report](https://arxiv.org/abs/2503.19786), 2025: what windows save of a KV cache.
