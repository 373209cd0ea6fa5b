# %% [markdown]
# # 7. One token through Qwen3.5
#
# You have now met every idea in Qwen3.5 and Qwen3.6. **How do they fit together in the real source?**
#
# We follow one token, the one at position 20, through `refimpl/models/qwen3_5.py`. That is the file that runs the
# published checkpoints, and here it runs a tiny one with random weights. `step_through` runs the token and prints a
# function's source, and under each line it adds the shapes of the arrays that the line made. The first axis is always
# the batch of tokens, `T`, which is 1.
#
# | | this fixture | Qwen3.6-27B |
# |---|---|---|
# | layers, and how many have full attention | 4, 2 | 64, 16 |
# | the residual stream, `E` | 40 | 5,120 |
# | attention: query heads, KV heads, their size | 6, 2, 32 | 24, 4, 256 |
# | DeltaNet: key heads and their size | 2, 8 | 16, 128 |
# | DeltaNet: value heads and their size | 6, 12 | 48, 128 |

# %%
import numpy as np

from refimpl.course.diagrams import flow
from refimpl.course.family_exercises import check_gated_attention
from refimpl.course.fixtures import load_fixture
from refimpl.course.line_by_line import cache_before, debugger_session, step_through
from refimpl.course.my_ops import compare, my_ops
from refimpl.course.pictures import canvas, show
from refimpl.ops.activations import sigmoid  # noqa: F401 (for the exercise)

qwen = load_fixture("qwen3_5")
model = qwen.model
print([type(layer.mixer).__name__ for layer in model.layers])
step_through(qwen, model.forward)
shapes = step_through(qwen, model.layers[0])

# %% [markdown]
# The outside is Llama's, as in lesson 1: an embedding, layers that each add two updates, and a last norm. The part that
# looks at other tokens is called the *mixer*, and Qwen has two kinds. The model itself remembers nothing. Whatever must
# outlast a token goes to the `cache`.
#
# ## The DeltaNet mixer
#
# **Predict.** One projection, `qkv_proj`, makes the queries, keys and values together. From the table above, how many
# outputs does it have?

# %% tags=["answer"]
channels = len(model.layers[0].mixer.qkv_proj.weight)
print(channels)
assert channels == 2 * 8 + 2 * 8 + 6 * 12

# %% [markdown] tags=["answer"]
# 104: queries and keys for 2 key heads of 8, and values for 6 value heads of 12.

# %%
shapes = step_through(qwen, model.layers[0].mixer)

# %% tags=["plot"]
flow(
    "Qwen's DeltaNet mixer. Orange boxes keep a state in the cache",
    [
        ["", f"x: x {shapes['x']}", ""],
        [f"ab: a_proj, b_proj\na, b {shapes['a']}", f"qkv: qkv_proj\n{shapes['qkv']}", f"z: z_proj\nz {shapes['z']}"],
        ["", "conv: causal convolution, SiLU", ""],
        ["", f"split: q, k {shapes['q']}\nv {shapes['v']}", ""],
        ["", f"rule: gated delta rule\nread {shapes['read']}", ""],
        ["", f"gate: RMSNorm(read) * silu(z)\n{shapes['gated']}", ""],
        ["", f"out: out_proj {shapes['result']}", ""],
    ],
    "x>qkv>conv>split>rule>gate>out x>ab>rule x>z>gate",
    orange=["conv", "rule"],
)

# %% [markdown]
# Down to `read`, this is lesson 4. Two steps follow it. A softmax would have kept the result the size of a value, but a
# read from the memory can be any size, so each head's is normalised. Then comes an *output gate*: the token makes a
# vector `z`, and `silu(z)` decides, number by number, how much of what was read goes on.
#
# ## The attention mixer

# %%
shapes = step_through(qwen, model.layers[1].mixer)

# %% tags=["plot"]
flow(
    "Qwen's gated attention. Orange boxes use the KV cache",
    [
        ["", "", f"x: x {shapes['x']}", ""],
        ["", f"both: q_proj\n{shapes['query_and_gate']}", f"k: k_proj\n{shapes['k']}", f"v: v_proj\n{shapes['v']}"],
        [f"gates: gates\n{shapes['gates']}", f"q: q_norm, RoPE\n{shapes['q']}", "kn: k_norm, RoPE", ""],
        ["", f"attend: attention\n{shapes['mixed']}", "store: store", ""],
        ["", "gate: mixed * sigmoid(gates)", "", ""],
        ["", f"out: o_proj {shapes['result']}", "", ""],
    ],
    "x>both>q>attend>gate>out both>gates>gate x>k>kn>store>attend x>v>store",
    orange=["store", "attend"],
)

# %% [markdown]
# It differs from Llama's attention in three ways.
#
# - **QK-norm.** Each head's query and key go through an RMSNorm before RoPE. That bounds the scores, which keeps
#   training stable.
# - **Partial RoPE.** Only the first quarter of each head turns (lesson 2).
# - **An output gate.** `q_proj` is twice as wide as the queries. For each head in turn it gives a query and then a
#   gate. A softmax must put its weight somewhere, even when no key is of use, and the gate lets the head add nothing.
#
# One more thing shows only in the constructors. Qwen stores the weights of its norms *less 1*, so a norm multiplies by
# `1 + weight`. DeltaNet's own norm is the exception. In the MoE models the MLP is the block of lesson 5, and all else
# is the same.
#
# ## Stop inside it with a debugger
#
# A forward pass here is ordinary Python, so you can stop it anywhere. In an editor, set a breakpoint on a line of
# `qwen3_5.py`, and debug this lesson. Or use Python's own debugger: `pdb.runcall(cache.run, 7)` stops at the start of
# that call, and waits for commands. This cell makes that very call, and types the commands for you.

# %%
cache = cache_before(qwen, position=20)
commands = [
    "tbreak self.model.layers[0].mixer.__call__",  # stop once, at the start of this function. FILE:LINE works too
    "continue",
    *4 * ["next"],  # run one line. `step` would go into its calls
    "p qkv.shape, cache.position",  # print any expression
    "p cache.states[self.layer][0, :2, :4].round(2)",  # a corner of head 0's memory
    "up",  # look at the caller
    "continue",
]
print(session := debugger_session(commands, cache.run, 7))
assert "((1, 104), 20)" in session

# %% [markdown]
# ## Run it on your own ops
#
# `my_ops` reads your answers from the scripts or notebooks of lessons 1 to 6, if they are in this lesson's folder, and
# `compare` puts them in place of ours inside the real forward pass. If they are elsewhere, paste your functions here
# and add them, as in `mine["rope"] = rope`.

# %%
mine = my_ops()
for fixture in (qwen, load_fixture("qwen3_5_moe")):
    assert compare(fixture, mine), "one of your ops passes its own check, but not in this model"

# %% [markdown]
# ## Break it: forget the 1
#
# When the logits are wrong, they do not say why. The fixtures therefore also hold the residual stream after every
# layer. We make the usual mistake with Qwen's norms, in just one of them: the first norm of layer 2.
#
# **Predict.** Which of the four layers' outputs differ from those of transformers?

# %% tags=["answer"]
broken = load_fixture("qwen3_5")
broken.model.layers[2].mixer_norm.weight -= 1
errors = {"right": qwen.errors().max(axis=1), "without the 1 in layer 2": broken.errors().max(axis=1)}
assert np.flatnonzero(errors["without the 1 in layer 2"] > 1e-3).tolist() == [2, 3, 4]

# %% tags=["answer", "plot"]
axes = canvas(3)
for (label, error), style in zip(errors.items(), ["o-", "x--"], strict=True):
    axes.semilogy(["layer 0", "layer 1", "layer 2", "layer 3", "logits"], error, style, label=label)
axes.set(ylabel="largest error", title="The first layer that differs is the one to read")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# Layer 2 and everything after it. Rounding leaves errors of about 0.00001, and a mistake leaves errors of about 1, so
# the place is plain to see. `kvflash bench parity MODEL` makes this comparison for any checkpoint. It needs PyTorch and
# transformers, which the extra `peers` installs: `pip install -e '.[peers]'` in a clone.

# %% [markdown]
# ## Exercise
#
# Write the gated attention mixer for one token, from the checkpoint's own tensors, as the author of an engine must.
# `w` is a dict of them:
#
# | Name | Shape |
# |---|---|
# | `q_proj.weight` | `[6 * 2 * 32, 40]` |
# | `k_proj.weight`, `v_proj.weight` | `[2 * 32, 40]` |
# | `q_norm.weight`, `k_norm.weight` | `[32]`, as stored. The norms' epsilon is `1e-3` |
# | `o_proj.weight` | `[40, 6 * 32]` |
#
# `turn(y)` applies RoPE to `[heads, 32]`. `attend(q, k, v)` stores this token's `k` and `v`, each `[2, 32]`, and then
# returns attention for `q`, as `[6, 32]`.


# %%
def gated_attention(x, w, turn, attend):
    """x [40] -> [40]."""
    raise NotImplementedError("write gated_attention")


print(check_gated_attention(gated_attention))

# %% [markdown]
# ## Read next
#
# - [`refimpl/models/qwen3_5.py`](../../refimpl/models/qwen3_5.py): now read the constructors, which say where each
#   tensor comes from. [`qwen3_5_moe.py`](../../refimpl/models/qwen3_5_moe.py) adds the experts.
# - [Models](../../docs/models.md): how to check a published checkpoint against transformers.
# - Qiu et al., [Gated Attention for Large Language Models](https://arxiv.org/abs/2505.06708), 2025: the output gate.
# - Dehghani et al., [Scaling Vision Transformers to 22 Billion Parameters](https://arxiv.org/abs/2302.05442), 2023: why
#   queries and keys are normalised.
