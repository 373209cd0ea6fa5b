# %% [markdown]
# # 4. Gated DeltaNet: gates, convolution and heads
#
# Lesson 3 built one step of the gated delta rule:
#
# ```python
# memory = decay * memory                                   # fade
# memory = memory + np.outer(k, beta * (v - k @ memory))    # correct
# out = q @ memory                                          # read
# ```
#
# There we chose the keys, the values, `decay` and `beta` by hand. **Where does a model get them from?**
#
# As in attention, they all start as linear projections of the token's vector. This lesson follows each of them from
# there to the step above, and ends with your own `delta_rule` running inside Qwen3.5.

# %%
import numpy as np

from refimpl import ops
from refimpl.course.diagrams import matrices
from refimpl.course.model_exercises import check_delta_rule
from refimpl.course.pictures import canvas, show
from refimpl.ops.activations import sigmoid, softplus

# %% [markdown]
# ## The two gates
#
# For each token and head, the layer projects two numbers, `a` and `b`. A projection can give any number, but `beta` and
# `decay` must lie between 0 and 1, or the memory could explode. Numbers that are squeezed into such a range, and then
# control how much of something gets through, are called *gates*.
#
# - `beta` is `sigmoid(b)`. The sigmoid, `1 / (1 + exp(-b))`, rises from 0 to 1.
# - `decay` is `exp(-rate * dt)`, which is what remains of something that fades at `rate` for a time `dt`. Each head has
#   its own learned rate, stored as its logarithm, `a_log`. Each token says how much time passes, with
#   `dt = softplus(a + dt_bias)`. The softplus, `log(1 + exp(x))`, is a smooth `max(x, 0)`, so `dt` is never negative.


# %%
def decay_of(a, a_log, dt_bias):
    return np.exp(-np.exp(a_log) * softplus(a + dt_bias))


# %% tags=["plot"]
x, (left, right) = np.linspace(-8, 8), canvas(3, columns=2, sharey=True)
left.plot(x, sigmoid(x))
left.set(xlabel="b", title="beta: how much of the correction is made")
for a_log in (-4, -2, 0, 2):
    right.plot(x, decay_of(x, a_log, 0), label=f"a_log = {a_log}")
right.set(xlabel="a + dt_bias", title="decay: how much of the memory is kept")
right.legend(loc="lower left")
show()

# %% [markdown]
# **Predict.** In a head with `a_log = 0` and `dt_bias = 0`, most tokens give `a = -6`. After how many of those has a
# stored value faded to half? And what is left after a single token with `a = 6`?

# %% tags=["answer"]
half_life = np.log(0.5) / np.log(decay_of(-6, 0, 0))
print(f"half is left after {half_life:.0f} tokens with a = -6, and {decay_of(6, 0, 0):.2%} after one with a = 6")
assert round(half_life) == 280 and decay_of(6, 0, 0) < 0.003

# %% [markdown] tags=["answer"]
# 280 tokens, and almost nothing. The same head can hold a value for pages, and drop everything at one token, such as
# the end of a document.

# %% [markdown]
# ## The convolution
#
# In lesson 3, the key `cat` and the value `red` arrived together. In a text they are different tokens. If a token's key
# and value were both made from that token alone, the memory could store only "red goes with red".
#
# So q, k and v first go through a short *causal convolution*. Each of their numbers, called a *channel*, is replaced by
# a weighted sum of that same channel over the last 4 tokens, and then goes through SiLU. Every channel has its own 4
# weights, and channels do not mix, which is what *depthwise* means. The last weight is for the current token.
#
# Let us set the weights by hand. Each token is a vector with a single 1. The query and the value take the current
# token, and the key takes the token *before* it.

# %%
WORDS = ["cat", "dog", "red", "blue"]
text = ["cat", "red", "dog", "blue", "cat"]
tokens = np.eye(4, dtype=np.float32)[[WORDS.index(word) for word in text]]  # [5 tokens, 4]

CURRENT, PREVIOUS = [0, 0, 0, 1], [0, 0, 1, 0]
weight = np.array(4 * [CURRENT] + 4 * [PREVIOUS] + 4 * [CURRENT], np.float32)  # 12 channels: q, k and v


def convolved(tokens, history):
    """`history` is the 3 inputs before these: [3, 12]. Returns q, k and v, each [T, 4], and the next history."""
    new_history = np.empty_like(history)
    qkv = ops.causal_conv(np.tile(tokens, 3), weight, history, new_history)
    return np.split(qkv, 3, axis=1), new_history


NO_HISTORY = np.zeros((3, 12), np.float32)
(q, k, v), _ = convolved(tokens, NO_HISTORY)

# %% tags=["plot"]
matrices({"q: this token": q, "k: the token before": k, "v: this token": v}, text, WORDS)

# %% [markdown]
# There is a row for each token, and 0.731 is `silu(1)`. Now we run the real `ops.delta_rule` on these, with one head,
# and with gates that write fully and never fade.


# %%
def run(q, k, v, state):
    """-> the output [T, 4], and the next state."""
    never_fade, write_fully = np.full((len(q), 1), -30, np.float32), np.full((len(q), 1), 30, np.float32)
    zero, new_state = np.zeros(1, np.float32), np.empty_like(state)
    out = ops.delta_rule(q[:, None], k[:, None], v[:, None], never_fade, write_fully, zero, zero, state, new_state)
    return out[:, 0], new_state


def in_words(out):
    return [WORDS[row.argmax()] if row.max() > 0.01 else "-" for row in out]


EMPTY = np.zeros((1, 4, 4), np.float32)

# %% [markdown]
# **Predict.** The text is "cat red dog blue cat". What does the layer read at the first `cat`, and at the second?

# %% tags=["answer"]
out, state = run(q, k, v, EMPTY)
print(*zip(text, in_words(out), strict=True))
assert in_words(out) == ["-", "-", "-", "-", "red"]

# %% tags=["answer", "plot"]
matrices({"the memory: a row for each key": state[0]}, WORDS, WORDS)

# %% [markdown] tags=["answer"]
# Nothing at the first, and `red` at the second. Every token was stored under the token before it, so the memory is a
# table of what followed what. One layer has found what came after `cat` last time, with no KV cache.

# %% [markdown]
# ## Heads, and the size of it all
#
# A layer has many heads, each with its own memory and gates. As in grouped-query attention, they share: there are `H`
# *value heads* but only `G` *key heads*, and value head `h` takes its query and key from key head `h // (H // G)`.
#
# Two details remain. Queries and keys are divided by their lengths (*L2 normalisation*), for the reason that lesson 3
# ended on. And the query is also divided by `sqrt(Dk)`, as attention's scores are. There is no RoPE: the order of the
# tokens is in the order of the writes.
#
# **Predict.** Qwen3.6-27B has 48 value heads with memories of 128 by 128, in float32. One of its attention layers
# stores 4,096 bytes for each token, in 16 bits. At what length of text does an attention layer's cache outgrow a
# DeltaNet layer's memories?

# %% tags=["answer"]
memory_bytes = 48 * 128 * 128 * 4
print(f"{memory_bytes / 2**20:g} MiB, as much as the keys and values of {memory_bytes // 4096} tokens")
assert memory_bytes // 4096 == 768

# %% [markdown] tags=["answer"]
# At 768 tokens. At the model's limit of 262,144 the attention layer holds 1 GiB, and the DeltaNet layer still 3 MiB.

# %% [markdown]
# ## Break it: forget the convolution's history
#
# An engine runs a text in pieces: a prompt in batches, and then one token at a time. Between two pieces it must keep
# the memory, which is also called the *recurrent state*. It is easy to overlook that it must keep the convolution's
# last 3 inputs too.
#
# **Predict.** We run "cat", and then "red dog blue cat" as a second piece. We carry the memory over, but not the
# history. Which output changes?

# %% tags=["answer"]
first, history = convolved(tokens[:1], NO_HISTORY)
_, state = run(*first, EMPTY)
kept, lost = (in_words(run(*convolved(tokens[1:], each)[0], state)[0]) for each in (history, NO_HISTORY))
print(f"with the history: {kept}\nwithout it:       {lost}")
assert kept == ["-", "-", "-", "red"] and lost == ["-", "-", "-", "-"]

# %% [markdown] tags=["answer"]
# The last, although the mistake was made three tokens earlier: `red` was stored under no key. In a recurrent layer a
# mistake goes into the state, and can come out at any later time.

# %% [markdown]
# ## Exercise
#
# Write the whole op, for `T` tokens and `H` heads. Loops over tokens and heads are fine.
#
# 1. Divide each query and each key by its own length, `sqrt(sum(x * x) + 1e-6)`. Divide the queries by `sqrt(Dk)` too.
# 2. Work out `decay` and `beta` for each token and value head. You may call `decay_of` and `sigmoid`.
# 3. Start from a copy of `state`, which has one memory for each value head.
# 4. For each token in order, and each value head `h`, do the step at the top of this lesson. Its `q` and `k` are those
#    of key head `h // (H // G)`.


# %%
def delta_rule(q, k, v, a, b, a_log, dt_bias, state):
    """q and k [T, G, Dk], v [T, H, Dv], a and b [T, H], a_log and dt_bias [H], state [H, Dk, Dv].

    Returns the output [T, H, Dv], and the state after the last token [H, Dk, Dv].
    """
    raise NotImplementedError("write delta_rule")


print(check_delta_rule(delta_rule))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/delta.py`](../../refimpl/ops/delta.py): both ops, with all the heads in one NumPy expression.
# - [`refimpl/cache/recurrent.py`](../../refimpl/cache/recurrent.py): why the engine keeps every state twice.
# - Yang, Kautz and Hatamizadeh, [Gated Delta Networks](https://arxiv.org/abs/2412.06464), 2024: the layer.
# - Dao and Gu, [Transformers are SSMs](https://arxiv.org/abs/2405.21060), 2024: Mamba-2, from which the decay and the
#   names `A_log` and `dt_bias` come.
# - Yang et al., [Parallelizing Linear Transformers with the Delta Rule over Sequence
#   Length](https://arxiv.org/abs/2406.06484), 2024: how training avoids the loop over tokens.
