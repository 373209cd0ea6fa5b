# %% [markdown]
# # 6. What is paged, and what is not
#
# In Llama every layer attends to the whole text. Newer models save memory by letting most layers remember less.
# **Which layers need the pool?**
#
# A model tells its cache what each layer remembers, in its `layout`. These are tiny models with random weights, but
# they have the kinds of layer that the published ones do.
#
# | Kind | It remembers | Found in |
# |---|---|---|
# | `Paged` | a key and a value for every token | all |
# | `Recurrent` | a matrix a head, which every token updates (DeltaNet) | the *hybrid* Qwens, 3.5 and 3.6 |
# | `Sliding` | the keys and values of the last few tokens, in a ring | Gemma, Laguna |
# | `Shared` | nothing: it reads an earlier layer's rows | the small Gemmas |
#
# **Predict.** A mixture of experts (MoE) has many MLPs in a layer, and picks a few for each token. What does that add
# to the layout?

# %%
import numpy as np

from refimpl import Context
from refimpl.course.exercises import check_bytes_per_token
from refimpl.course.pictures import HOST, PROTECTED, RESIDENT, canvas, show, tiles
from refimpl.course.tiny_models import POOL, random_text, tiny_model
from refimpl.layout import Paged, Recurrent, Shared, Sliding

models = {family: tiny_model(family) for family in ("llama", "qwen3_5", "qwen3_5_moe", "gemma4", "laguna")}
assert models["qwen3_5_moe"].layout == models["qwen3_5"].layout


def tile(memory):
    if isinstance(memory, Shared):
        return f"reads {memory.source}", HOST
    return {Paged: ("paged", PROTECTED), Recurrent: ("state", "#b9dfb5"), Sliding: ("ring", RESIDENT)}[type(memory)]


axes = canvas(3)
tiles(axes, [[tile(memory) for memory in model.layout] for model in models.values()], list(models))
axes.set(xlabel="layer", title="What each layer remembers")
show()

# %% [markdown]
# Nothing. Experts are weights, and remember no text. They do compete with the cache for the GPU's memory, which is
# why `kvflash plan` says how many more of them fit beside a pool.
#
# **Predict.** From 40 tokens to 400, which of these grow: the pool, the rings and states, the host store?

# %%
for family, model in models.items():
    context, sizes = Context(model, **POOL), []
    for count in (40, 360):
        context.feed(random_text(count))
        buffers = context.sequence.cache.fixed_buffers()
        others = sum(buffer.nbytes for name, buffer in buffers.items() if name != "queries")
        sizes.append((context.stats.pool_bytes, others, context.stats.host_bytes))
    print(f"{family:12} bytes in the pool, rings and states, and host: {sizes[0]} -> {sizes[1]}")
    assert sizes[0][:2] == sizes[1][:2] and sizes[0][2] < sizes[1][2]

# %% [markdown]
# Only the host store. A ring and a state have a fixed size by nature, so there is nothing in them to page.
#
# ## Break it: take some tokens back
#
# An engine often runs tokens that it then takes back: a wrong guess (lesson 10), or a trial reading of the question
# (lesson 7). For a paged layer that is free. Set the length back, and the position rule hides the rows.
#
# **Predict.** We run a detour, set the length back, and restore nothing else. Which families go on as if nothing had
# happened after a detour of 3 tokens? And after one of 40?


# %%
def survives(model, detour, restore):
    context, straight = Context(model, **POOL), Context(model, **POOL)
    for each in (context, straight):
        each.feed(random_text(30))
    mark = context.sequence.mark()  # its `buffers` are copies of the rings and states
    context.feed(random_text(detour, seed=1))
    context.rewind(mark if restore else mark._replace(buffers={}))
    return np.array_equal(context.feed([7]), straight.feed([7]))


survivors = {n: [name for name, model in models.items() if survives(model, n, restore=False)] for n in (3, 40)}
print(survivors)
assert survivors == {3: ["llama", "gemma4", "laguna"], 40: ["llama"]}
assert all(survives(model, 40, restore=True) for model in models.values())

# %% [markdown]
# A state has every token blended into it, and no mask can take one out again. It has to be copied beforehand. A ring
# is hidden by position like the pool, and ours has a little room to spare, but a long detour comes round and
# overwrites rows that are still needed.
#
# ## Exercise
#
# How many bytes does each slot of the pool take, in `f32`? An attention layer's `heads` has `query_heads`, `kv_heads`
# and `size`.


# %%
def bytes_per_token(layout):
    """`layout` is a list of Paged, Recurrent, Sliding and Shared."""
    raise NotImplementedError("write bytes_per_token")


print(check_bytes_per_token(bytes_per_token))
