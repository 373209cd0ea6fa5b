# %% [markdown]
# # 9. One token through Laguna
#
# Laguna has sliding windows like Gemma, and a gate on attention and a mixture of experts like Qwen. By now you can read
# it almost at sight. **Where does it differ from the parts that you know?**
#
# As in lesson 7, we follow the token at position 20 through the real source, here `refimpl/models/laguna.py`, and
# `step_through` adds the shapes.
#
# | | this fixture | Laguna-XS |
# |---|---|---|
# | layers, and how many have full attention | 3, 2 | 40, 10 |
# | the window of the others | 17 | 512 |
# | query heads in a full layer, and in a sliding one | 4, 6 | 48, 64 |
# | KV heads, and their size | 2, 32 | 8, 128 |
# | experts, and how many are chosen | 5, 3 | 256, 8 |

# %%
import numpy as np

from refimpl.course.diagrams import flow
from refimpl.course.family_exercises import check_mixture
from refimpl.course.fixtures import load_fixture
from refimpl.course.line_by_line import step_through
from refimpl.course.my_ops import compare, my_ops
from refimpl.course.pictures import canvas, show
from refimpl.course.swapping import swapped_in
from refimpl.ops.activations import sigmoid, silu, softplus  # noqa: F401 (silu is for the exercise)
from refimpl.ops.experts import route

laguna = load_fixture("laguna")
model = laguna.model
for layer in model.layers:
    attention, turned = layer.mixer, 2 * len(layer.mixer.rope.frequencies)
    kinds = f"{type(attention.memory).__name__:8}{type(layer.mlp).__name__:17}"
    print(f"{kinds} {attention.heads.query_heads} query heads, RoPE on {turned} of 32, gain {attention.rope.gain}")

# %% [markdown]
# The layer itself is Llama's, with two norms. The first layer has a dense MLP, and all the others have experts. The two
# kinds of attention have different RoPEs (lesson 2). A sliding layer never sees a distance beyond its window, so plain
# RoPE serves it at any length of text. Only the full layers need YaRN, and they turn just half of each head.
#
# ## Attention
#
# **Predict.** A sliding layer has 6 query heads, and a full layer has 4. Which stores more for each token?

# %% tags=["answer"]
stored = [len(layer.mixer.k_proj.weight) + len(layer.mixer.v_proj.weight) for layer in model.layers]
print(stored)
assert stored == [128, 128, 128]

# %% [markdown] tags=["answer"]
# Neither. Only the KV heads are stored, and every layer has 2. More query heads cost arithmetic for each key, and that
# is cheap in a layer that sees few keys.

# %%
shapes = step_through(laguna, model.layers[1].mixer)

# %% tags=["plot"]
flow(
    "Laguna's attention, in a sliding layer. Orange boxes use the KV cache",
    [
        ["", "", f"x: x {shapes['x']}", ""],
        [f"g: g_proj\n{shapes['gates']}", f"q: q_proj\n{shapes['q']}", f"k: k_proj\n{shapes['k']}", "v: v_proj"],
        ["", "qn: q_norm, RoPE", "kn: k_norm, RoPE", ""],
        ["", f"attend: attention\n{shapes['mixed']}", "store: store", ""],
        ["", "gate: mixed * softplus(gates)", "", ""],
        ["", f"out: o_proj {shapes['result']}", "", ""],
    ],
    "x>q>qn>attend>gate>out x>g>gate x>k>kn>store>attend x>v>store",
    orange=["store", "attend"],
)

# %% [markdown]
# Compare the gate with Qwen's. It has a projection of its own, and there is one number for each head, where Qwen has
# one for each of a head's dimensions. Its activation is a softplus, so it can turn a head up as well as down.

# %% tags=["plot"]
axes, x = canvas(2.6), np.linspace(-5, 5)
axes.plot(x, softplus(x), label="Laguna: softplus")
axes.plot(x, sigmoid(x), "--", label="Qwen: sigmoid")
axes.set(xlabel="the gate's projection", ylabel="factor on the head", title="Two gates on attention's output")
axes.legend()
show()

# %% [markdown]
# ## The mixture of experts

# %%
shapes = step_through(laguna, model.layers[1].mlp)

# %% tags=["plot"]
flow(
    "Laguna's mixture of experts. It keeps nothing in the cache",
    [
        ["", f"x: x {shapes['x']}", ""],
        [f"router: router, sigmoid\n{shapes['logits']}", "", "shared: shared expert"],
        [f"route: top 3 by score + bias\nchosen, shares {shapes['chosen']}", "experts: the chosen experts,\nby shares"],
        ["", "scale: times routed_scale", ""],
        ["", f"sum: sum {shapes['result']}", ""],
    ],
    "x>router>route>experts>scale>sum x>experts x>shared>sum",
)

# %% [markdown]
# This is the router from lesson 5 that scores by a sigmoid and chooses with a bias. The shares add up to 1, and the
# routed experts' sum is then multiplied by a constant, 2.5. The shared expert is added as it is, with no gate.
#
# ## Run it on your own ops
#
# These are your answers from lessons 1 to 6. The second fixture has a variant of the gate, with a number for each
# dimension.

# %%
mine = my_ops()
for fixture in (laguna, load_fixture("laguna_per_element")):
    assert compare(fixture, mine), "one of your ops passes its own check, but not in this model"

# %% [markdown]
# ## Break it: drop the router's bias
#
# The bias was there to balance the load in training, so it is tempting to think that an engine can leave it out.


# %%
def route_without_bias(logits, top_k, scoring, bias):
    (chosen,), (shares,) = route(logits[None], top_k, scoring)
    return chosen, shares


# %% [markdown]
# **Predict.** Layer 1 is the first with experts. Is its output then wrong at every position, at some, or at none?

# %% tags=["answer"]
with swapped_in(model, route=route_without_bias):
    wrong = laguna.errors() > 1e-3
for name, row in zip(["layer 0", "layer 1", "layer 2", "logits"], wrong, strict=True):
    print(f"{name:8}", "".join("x" if each else "=" for each in row))
assert wrong[0].sum() == 0 < wrong[1].sum() < wrong[2].sum()

# %% [markdown] tags=["answer"]
# At some. The bias is not in the shares, so a token whose choice it did not change comes out exactly right. But in the
# next layer that token attends to the wrong ones, and the error spreads. The model was trained with the bias in place,
# so it is part of the model.

# %% [markdown]
# ## Exercise
#
# Write Laguna's mixture of experts for one token, from the checkpoint's own tensors. `w` is a dict with these names,
# where `N` is an expert's number from 0 to 4:
#
# | Name | Shape |
# |---|---|
# | `gate.weight`, which is the router | `[5, 40]` |
# | `experts.e_score_correction_bias` | `[5]` |
# | `experts.N.gate_proj.weight`, `experts.N.up_proj.weight` | `[12, 40]` |
# | `experts.N.down_proj.weight` | `[40, 12]` |
# | `shared_expert.gate_proj.weight`, and likewise `up_proj` and `down_proj` | `[20, 40]`, and `[40, 20]` |
#
# Every expert is a gated MLP with SiLU. `sigmoid` and `silu` are imported above.


# %%
def mixture(x, w, top_k, routed_scale):
    """x [40] -> [40]."""
    raise NotImplementedError("write mixture")


print(check_mixture(mixture))

# %% [markdown]
# ## Read next
#
# - [`refimpl/models/laguna.py`](../../refimpl/models/laguna.py): the whole family, in about 100 lines.
# - [The part on paging](../paging/01_cache_cost.py): what an engine does behind `cache.store` and `cache.attend` when
#   the text outgrows the GPU.
# - DeepSeek-AI, [DeepSeek-V3 Technical Report](https://arxiv.org/abs/2412.19437), 2024: a router with sigmoid scores
#   and a bias, beside a shared expert.
