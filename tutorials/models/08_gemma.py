# %% [markdown]
# # 8. One token through Gemma 4
#
# Gemma 4 has attention in every layer, mostly with a sliding window (lesson 6). **What else sets it apart from Llama?**
#
# As in lesson 7, we follow the token at position 20 through the real source, here `refimpl/models/gemma4.py`, and
# `step_through` adds the shapes. One file runs three designs, and each has a tiny fixture with random weights.
#
# | Fixture | Stands for | What it has |
# |---|---|---|
# | `gemma4` | 31B | windows, and one projection for both keys and values in the full layers |
# | `gemma4_moe` | 26B-A4B | the same, and experts |
# | `gemma4_shared` | E2B, E4B | windows, KV sharing, and per-layer inputs |

# %%
from dataclasses import replace

import numpy as np

from refimpl.course.diagrams import flow
from refimpl.course.family_exercises import check_gemma_layer
from refimpl.course.fixtures import load_fixture
from refimpl.course.line_by_line import cache_before, step_through
from refimpl.course.my_ops import compare, my_ops
from refimpl.course.pictures import canvas, show
from refimpl.ops.activations import gelu  # noqa: F401 (for the exercise)

dense, moe, small = (load_fixture(name) for name in ("gemma4", "gemma4_moe", "gemma4_shared"))
shapes = step_through(dense, dense.model.layers[0])

# %% tags=["plot"]
flow(
    "A layer of Gemma 4. Orange uses the KV cache",
    [
        [f"h: h {shapes['h']}", "n1: RMSNorm", ""],
        ["add1: h + update", "n2: RMSNorm", "attend: attention"],
        ["h2: h", "n3: RMSNorm", ""],
        ["add2: h + update", "n4: RMSNorm", "mlp: MLP with GELU\n(26B-A4B: and experts)"],
        ["add3: (E2B, E4B: h + the\nper-layer input)", "", ""],
        [f"out: h * scale {shapes['result']}", "", ""],
    ],
    "h>add1>h2>add2>add3>out h>n1>attend>n2>add1 h2>n3>mlp>n4>add2",
    orange=["attend"],
)

# %% [markdown]
# Llama normalises what goes into attention and the MLP. Gemma also normalises what comes out, before adding it to the
# residual stream, so a layer has four norms. This is called *sandwich norm*. The MLP's activation is GELU, a curve much
# like SiLU. At the end, the whole stream is multiplied by one learned number.
#
# ## Attention
#
# Sliding and full layers run the same code, with different sizes. A full layer has larger heads, and fewer KV heads. In
# 31B, a sliding layer has 16 KV heads of 256, and a full layer has 4 of 512.
#
# In the two large models, a full layer has no `v_proj` at all: `k_proj` makes both the key and the value. The config
# calls that `attention_k_eq_v`.
#
# **Predict.** Are the key and the value that go into the cache then equal?

# %% tags=["answer"]
cache = cache_before(dense, position=21)
k, v = cache.keys[1][20], cache.values[1][20]
print("k", k[0, :6].round(2), "\nv", v[0, :6].round(2))
assert not np.allclose(k, v, atol=0.1)

# %% [markdown] tags=["answer"]
# No. They start equal, but the key then gets its norm's weights and RoPE, and the value gets neither. The setting saves
# a matrix, and the cache still stores both.

# %% [markdown]
# Here is layer 1, a full one.

# %%
shapes = step_through(dense, dense.model.layers[1].mixer)

# %% tags=["plot"]
flow(
    "A full-attention layer of Gemma 4 31B or 26B-A4B. Orange boxes use the KV cache",
    [
        ["", f"x: x {shapes['x']}", ""],
        [f"q: q_proj {shapes['q']}", f"kv: k_proj {shapes['k']}", ""],
        ["qn: q_norm, RoPE", f"k: k_norm, RoPE\nk {shapes['k']}", f"v: RMSNorm with no weight\nv {shapes['v']}"],
        [f"attend: attention, with a scale of 1\n{shapes['mixed']}", "store: store", ""],
        [f"out: o_proj {shapes['result']}", "", ""],
    ],
    "x>q>qn>attend>out x>kv>k>store>attend kv>v>store",
    orange=["store", "attend"],
)

# %% [markdown]
# Queries and keys are normalised, as in Qwen, and here the values are too. The scores are not divided by `sqrt(D)`: the
# learned weights of `q_norm` and `k_norm` set their size.

# %% [markdown]
# ## The small models: shared keys, and per-layer inputs
#
# In a layer that shares another's keys and values, the same function has only the queries to make. The cache knows
# from the model's `layout` whose rows to read.

# %%
shapes = step_through(small, small.model.layers[5].mixer)
assert "k" not in shapes

# %% [markdown]
# E2B and E4B also give every token a second embedding, with a narrow piece for each layer: here 8 numbers for each of 6
# layers. A layer multiplies its piece by a gate made from the residual stream, widens the product, and adds it. These
# *per-layer embeddings* are half of E2B's weights, but a token reads just one row of their table, so they add knowledge
# and almost no work.

# %%
step_through(small, small.model.forward)
step_through(small, small.model.per_layer_inputs)
shapes = step_through(small, small.model.layers[0].per_layer_gate)

# %% [markdown]
# ## 26B-A4B: experts beside the MLP
#
# Gemma's experts do not replace the dense MLP. Both run, and their outputs are each normalised and then added, so the
# dense MLP plays the part of lesson 5's shared expert. After the top-k choice, each share is multiplied by a learned
# number for its expert.

# %%
shapes = step_through(moe, moe.model.layers[0].mixture)

# %% [markdown]
# ## The two ends
#
# Gemma uses one matrix for both the embeddings and the output layer, which is called *weight tying*. On the way in, a
# token's row is multiplied by `sqrt(E)`. On the way out, the logits get a *soft cap*: `cap * tanh(logits / cap)`, with
# a cap of 30 in the published models.

# %%
step_through(dense, dense.model.embed)
shapes = step_through(dense, dense.model.logits)

# %% [markdown]
# **Predict.** An engine forgets the soft cap. If it always picks the likeliest token, does its text change?

# %% tags=["answer"]
uncapped = load_fixture("gemma4")
uncapped.model.logit_cap = None
cache = cache_before(uncapped, position=0)
logits = np.array([cache.run(token) for token in dense.ids])
print(f"logits are off by up to {np.abs(logits - dense.logits).max():.2f}")
assert np.array_equal(logits.argmax(axis=1), dense.logits.argmax(axis=1)) and not np.allclose(logits, dense.logits)

# %% [markdown] tags=["answer"]
# No, because `tanh` keeps the logits in order. But the probabilities are wrong, and so is any text that is sampled from
# them. Comparing generated text is a weaker test than comparing logits.

# %% [markdown]
# ## Run it on your own ops
#
# These are your answers from lessons 1 to 6, inside all three designs.

# %%
mine = my_ops()
for fixture in (dense, moe, small):
    assert compare(fixture, mine), "one of your ops passes its own check, but not in this model"

# %% [markdown]
# ## Break it: the usual scale
#
# Nearly every other model divides its scores by `sqrt(D)`, and many attention kernels do so unless they are told not
# to.
#
# **Predict.** If we do that to Gemma, is any position still right?

# %% tags=["answer"]
broken = load_fixture("gemma4")
broken.model.layout = [replace(m, heads=replace(m.heads, scale=m.heads.size**-0.5)) for m in broken.model.layout]
errors = {"a scale of 1": dense.errors()[-1], "a scale of 1 / sqrt(D)": broken.errors()[-1]}
assert np.flatnonzero(errors["a scale of 1 / sqrt(D)"] < 1e-3).tolist() == [0]

# %% tags=["answer", "plot"]
axes = canvas(3)
for (label, error), style in zip(errors.items(), "ox", strict=True):
    axes.semilogy(error, style, markersize=4, label=label)
axes.set(xlabel="position", ylabel="largest error in a logit", title="Gemma against transformers")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# Only position 0. It has a single key, which gets a weight of 1 whatever its score is.

# %% [markdown]
# ## Exercise
#
# Write a dense Gemma layer for one token, from the checkpoint's own tensors. `attention(x)` is done for you, and takes
# and returns `[40]`. `w` is a dict with these names:
#
# | Name | Shape |
# |---|---|
# | `input_layernorm.weight`, `post_attention_layernorm.weight` | `[40]` |
# | `pre_feedforward_layernorm.weight`, `post_feedforward_layernorm.weight` | `[40]` |
# | `mlp.gate_proj.weight`, `mlp.up_proj.weight` | `[28, 40]` |
# | `mlp.down_proj.weight` | `[40, 28]` |
# | `layer_scalar` | `[1]` |
#
# The norms multiply by their weights as stored, and their epsilon is `1e-3`. `gelu` is imported above. Take care: one
# of these names is in Llama's checkpoints too, where it means a different norm.


# %%
def gemma_layer(h, w, attention):
    """The residual stream [40] -> [40]."""
    raise NotImplementedError("write gemma_layer")


print(check_gemma_layer(gemma_layer))

# %% [markdown]
# ## Read next
#
# - [`refimpl/models/gemma4.py`](../../refimpl/models/gemma4.py): `plan_attention`, at the end, decides each layer's
#   heads, RoPE and memory.
# - Gemma Team, [Gemma 2](https://arxiv.org/abs/2408.00118), 2024: an ancestor, with local and global layers, norms on
#   both sides, and the soft cap.
# - Gemma Team, [Gemma 3 Technical Report](https://arxiv.org/abs/2503.19786), 2025: five local layers to each global
#   one, and what that saves of the KV cache.
