# %% [markdown]
# # 6. Sliding windows and KV sharing
#
# Qwen shrinks its KV cache by replacing most of its attention layers with DeltaNet. Gemma and Laguna keep attention in
# every layer. **How can an attention layer remember less?**
#
# There are two ways. A layer can look at fewer tokens, or it can borrow another layer's keys and values.

# %%
from dataclasses import replace

import numpy as np

from refimpl.cache_spec import Paged, Shared, Sliding  # noqa: F401 (Paged is for the exercise)
from refimpl.course.fixtures import load_fixture
from refimpl.course.model_exercises import check_rows_to_read
from refimpl.course.pictures import HOST, PROTECTED, RESIDENT, canvas, show, tiles
from refimpl.course.plain_cache import PlainCache
from refimpl.course.tiny_models import random_text, tiny_model
from refimpl.ops.attention import visible

# %% [markdown]
# ## Sliding windows
#
# In *full*, or *global*, attention, a query sees every position up to its own. In *sliding-window*, or *local*,
# attention, it sees only the last `window` positions, its own among them. An *attention mask* is the table of which
# query may see which key.

# %%
positions = np.arange(12)
masks = {"full attention": visible(positions, positions), "a window of 4": visible(positions, positions, window=4)}
print("with a window of 4, position 9 sees", positions[masks["a window of 4"][9]])

# %% tags=["plot"]
for axes, (title, mask) in zip(canvas(3.6, columns=2), masks.items(), strict=True):
    axes.pcolormesh(positions, positions, mask, cmap="Blues", vmin=-0.1, vmax=1.6, edgecolors="white")
    axes.set(xlabel="key", ylabel="query", xticks=positions, yticks=positions, ylim=(11.5, -0.5), aspect="equal")
    axes.set_title(f"{title} (blue: seen)")
show()

# %% [markdown]
# A key that has left the window is never needed again, so its place can be reused. The engine keeps such a layer's keys
# and values in a *ring buffer*, where a position's row is `position % size`. Both its memory and its work per token
# stop growing once the window is full. Real windows are 512 or 1,024 tokens.
#
# **Predict.** A model has 3 layers, each with a window of 4, and no full attention at all. We change the token at
# position 5. Which positions' logits change?

# %% tags=["answer"]
model = tiny_model("laguna", num_hidden_layers=3, layer_types=3 * ["sliding_attention"], sliding_window=4)


def logits_of(text):
    cache = PlainCache(model)
    return np.array([cache.run(token) for token in text])


text = random_text(20)
changed = np.flatnonzero((logits_of(text) != logits_of([*text[:5], 0, *text[6:]])).any(axis=1))
print(changed)
assert changed.tolist() == list(range(5, 15))

# %% [markdown] tags=["answer"]
# Positions 5 to 14. The first layer carries the change 3 positions on, to 8. The second layer reads those positions and
# carries it to 11, and the third to 14. So a stack of windows reaches further than one, but only at second hand, and
# not without limit. To look up a distant fact, these models keep full attention in some layers: every fourth in Laguna,
# and every fifth or sixth in Gemma 4.

# %% [markdown]
# ## KV sharing
#
# The small Gemmas, E2B and E4B, go further. Their late layers compute no keys or values at all. Such a layer makes its
# own queries, and reads the keys and values of the last earlier layer of its own kind, sliding or full. This is
# *cross-layer KV sharing*. GQA shares keys between the heads of a layer, and this shares them between layers.
#
# In kvflash a model says what each layer remembers in its `layout`. Full attention is called `Paged` there, because it
# is the kind whose cache grows, and that the engine [pages](../paging/06_what_is_paged.py).

# %%
gemma = load_fixture("gemma4_shared")
layout = gemma.model.layout
for layer, memory in enumerate(layout):
    detail = f"of layer {memory.source}" if isinstance(memory, Shared) else getattr(memory, "window", "")
    print(layer, type(memory).__name__, detail)

# %% [markdown]
# **Predict.** After 70 tokens, how many positions' keys does each of the six layers have to keep?

# %% tags=["answer"]
cache = PlainCache(gemma.model)
for token in gemma.ids:
    cache.run(token)
stored = [len(cache.keys[layer]) for layer in range(6)]  # this simple cache never drops a row
needed = [min(n, memory.window) if isinstance(memory, Sliding) else n for n, memory in zip(stored, layout, strict=True)]
print(needed)
assert needed == [13, 70, 13, 70, 0, 0]

# %% [markdown] tags=["answer"]
# 13 in the sliding layers, all 70 in the two full layers that own their keys, and none in the last two.

# %% [markdown]
# Here is the real Gemma 4 E2B. Of its 35 layers, only 3 have a cache that grows. At 131,072 tokens in 16 bits, those
# take 768 MiB, and all its windows together take 6 MiB.


# %% tags=["plot"]
def tile(layer):
    full = layer % 5 == 4
    if layer >= 15:
        return f"{layer}\nreads {14 if full else 13}", HOST
    return (f"{layer}\nfull", PROTECTED) if full else (f"{layer}\nwindow", RESIDENT)


axes = canvas(2.6)
tiles(axes, [[tile(layer) for layer in range(start, min(start + 10, 35))] for start in range(0, 35, 10)], 4 * [""])
axes.set_title("The layers of Gemma 4 E2B")
axes.axis("off")
show()
assert 3 * 2 * 512 * 2 * 131_072 == 768 * 2**20  # layers, K and V, one head of 512, bytes, tokens
assert 12 * 2 * 256 * 2 * 512 == 6 * 2**20  # layers, K and V, one head of 256, bytes, the window

# %% [markdown]
# ## Break it: one key too many
#
# Does a window of 13 hold the query's own position and 12 before it, or 13 before it? Libraries differ in how they
# count. We give the fixture the wrong answer, and compare with transformers.
#
# **Predict.** At which position do the logits first go wrong?

# %% tags=["answer"]
gemma.model.layout = [replace(memory, window=14) if isinstance(memory, Sliding) else memory for memory in layout]
wrong = gemma.errors()[-1] > 1e-3
print("".join("x" if each else "=" for each in wrong))
assert wrong.argmax() == 13

# %% [markdown] tags=["answer"]
# At position 13, the first that should no longer see position 0. With a real window of 1,024, a test on a short prompt
# would never get that far. That is why the fixtures have tiny windows and texts that are several windows long.

# %% [markdown]
# ## Exercise
#
# Say which keys and values a query reads. Each entry of `layout` is one of three kinds, which you can tell apart with
# `isinstance`: `Paged`, `Sliding` (it has a `window`) or `Shared` (its `source` is an earlier layer's number). Return
# the number of the layer that owns the rows, and the positions, as a `range` or a list.


# %%
def rows_to_read(layout, layer, position):
    """For the query of this layer at this position -> (a layer's number, the positions)."""
    raise NotImplementedError("write rows_to_read")


print(check_rows_to_read(rows_to_read))

# %% [markdown]
# ## Read next
#
# - [`refimpl/cache_spec.py`](../../refimpl/cache_spec.py): the four kinds of memory, and the five calls that a forward
#   pass may make to its cache.
# - [`refimpl/course/plain_cache.py`](../../refimpl/course/plain_cache.py): those five calls, on Python lists. Then
#   [`refimpl/cache/ring.py`](../../refimpl/cache/ring.py) has the engine's ring buffer.
# - Beltagy, Peters and Cohan, [Longformer](https://arxiv.org/abs/2004.05150), 2020, and Jiang et al.,
#   [Mistral 7B](https://arxiv.org/abs/2310.06825), 2023: sliding windows, and the ring buffer.
# - Brandon et al., [Reducing Transformer Key-Value Cache Size with Cross-Layer
#   Attention](https://arxiv.org/abs/2405.12981), 2024: KV sharing.
