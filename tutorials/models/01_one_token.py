# %% [markdown]
# # 1. One token through a transformer
#
# A language model reads a text one *token* at a time. A token is a word or a piece of one, and the model knows it by
# its *id*, its number in a fixed *vocabulary*. For each token the model returns the *logits*: a score for every token
# of its vocabulary, saying how likely that one is to come next. The computation is called the *forward pass*.
#
# **What happens to a token between its id and the logits?**
#
# We write the whole forward pass of Llama in NumPy, straight from a *checkpoint*: the files that hold a model's
# settings and its weights, as named arrays, or *tensors*. You need only Python and matrix products. The
# [glossary](../glossary.md) lists the terms, and [lesson 10](10_text_to_reply.py), which you can take at any time after
# this one, goes from a string to ids and back.
#
# The newer *families* of models in this part of the course are all variations on Llama:
#
# - **Qwen3.5**, from Alibaba. Qwen3.6 is the same design with newer weights, so one file runs both.
# - **Gemma 4**, from Google, and **Laguna**, from poolside.
#
# A suffix gives a model's size. 27B has 27 billion weights. 26B-A4B has 26 billion, of which 4 billion are *active* for
# any one token (lesson 5). Gemma's E2B has an *effective* 2 billion, which leaves out its large look-up tables (lesson
# 8).
#
# The checkpoint is one of the project's test *fixtures*. It has the real architecture at a tiny size, with random
# weights, so it writes nonsense. But it comes with the logits that Hugging Face transformers computed from it, and
# those tell us whether our code is right.

# %%
import numpy as np

from refimpl import ops
from refimpl.course.diagrams import flow
from refimpl.course.fixtures import load_fixture
from refimpl.course.model_exercises import check_attention
from refimpl.course.pictures import canvas, show
from refimpl.course.plain_cache import attention as our_attention
from refimpl.ops.activations import silu

llama = load_fixture("llama")
weights = llama.weights()
for name, tensor in weights.items():
    if name.endswith("weight") and not name.startswith("layers.1"):  # layer 1 has the same shapes as layer 0
        print(f"{name:42} {list(tensor.shape)}")

# %% [markdown]
# ## The residual stream
#
# `embed_tokens` has a row of 40 numbers for each of the 272 tokens in the vocabulary. A token starts as its row, which
# is its *embedding*. That vector, `h`, is then passed from layer to layer, and is called the *residual stream*.
# A layer never replaces it. It reads `h`, computes an update, and adds the update, twice over: once by *attention*,
# which looks at the earlier tokens, and once by an *MLP*, which looks at this token alone.

# %% tags=["plot"]
flow(
    "Llama. Orange is where a token meets the earlier ones",
    [
        ["id: a token's id", "", ""],
        ["h: embedding\nh [40]", "norm1: RMSNorm", "qkv: q [8, 32]\nk, v [2, 32]"],
        ["", "", "cache: RoPE, then store k and v\nin the KV cache"],
        ["add1: h + update", "o: o_proj [40]", "attend: attention [8, 32]"],
        ["h2: h [40]", "norm2: RMSNorm", "wide: gate_proj, up_proj [56]"],
        ["add2: h + update", "down: down_proj [40]", "act: silu(gate) * up [56]"],
        ["next: the other layers", "norm3: RMSNorm", "logits: lm_head\nlogits [272]"],
    ],
    "id>h>add1>h2>add2>next>norm3>logits h>norm1>qkv>cache>attend>o>add1 h2>norm2>wide>act>down>add2",
    orange=["cache", "attend"],
)

# %% [markdown]
# Two small functions do most of the work. A *linear layer*, or *projection*, is a matrix product. Its matrix is stored
# as `[outputs, inputs]`, and some checkpoints add a bias. *RMSNorm* divides a vector by its root mean square, and then
# multiplies each element by a learned weight.


# %%
def linear(name, x):
    return weights[f"{name}.weight"] @ x + weights.get(f"{name}.bias", 0)


def rms_norm(name, x):
    return x / np.sqrt(np.mean(x**2) + 1e-3) * weights[f"{name}.weight"]  # 1e-3 only guards against dividing by 0


h = weights["embed_tokens.weight"][llama.ids[0]]

# %% [markdown]
# **Predict.** As the updates add up, the residual stream grows. If `h` grows 10 times, how much does the input of
# attention grow?

# %% tags=["answer"]
before, after = (np.linalg.norm(rms_norm("layers.0.input_layernorm", x)) for x in (h, 10 * h))
print(f"{before:.2f} and {after:.2f}")
assert abs(after / before - 1) < 0.02

# %% [markdown] tags=["answer"]
# Hardly at all, and that little is due to the 1e-3. Every part of the model reads the stream through a norm, so it gets
# an input of the same size however deep it lies. This arrangement is called *pre-norm*.

# %% [markdown]
# ## Attention, and the KV cache
#
# Attention makes three vectors from each token. The *query* says what this token is looking for. The *key* says what
# it can be found by. The *value* is what it hands to a token that finds it. A query is compared with the key of every
# token so far, its own included, by a dot product. A *softmax* turns those scores into positive weights that add up
# to 1, and the result is the weighted mean of the values. With $D$ numbers in a key:
#
# $$s_i = \frac{q \cdot k_i}{\sqrt{D}} \qquad w_i = \frac{e^{s_i}}{\sum_j e^{s_j}} \qquad o = \sum_i w_i v_i$$


# %%
def one_head(query, keys, values):
    """query [D], keys and values [S, D] -> the weights [S], and the result [D]."""
    scores = keys @ query / np.sqrt(len(query))  # a sum of D random terms grows as sqrt(D), and this undoes that
    shares = np.exp(scores) / np.exp(scores).sum()
    return shares, shares @ values


shares, result = one_head(np.array([0, 9.0]), keys=np.array([[1, 0], [0, 1], [1, 0]]), values=np.array([[5], [7], [9]]))
print(f"the query points as the second key does, so the weights are {shares.round(3)}, and it reads {result.round(2)}")

# %% [markdown]
# A token's key and value never change once they are made, because a token cannot see the tokens after it: attention is
# *causal*. So we keep them, in the *KV cache*, and each new token adds only its own. Queries are used once, and are
# not kept.
#
# One set of weights can look for only one thing, so a layer runs several *heads* side by side. Here `q_proj` has 256
# outputs, which are 8 heads of 32 numbers. But `k_proj` and `v_proj` have only 64, which are 2 heads. This is
# *grouped-query attention* (GQA): query heads 0 to 3 share KV head 0, and query heads 4 to 7 share KV head 1.
#
# With the MLP, that completes the model. The MLP widens the vector twice, multiplies one copy by *SiLU* of the other,
# and narrows the product again. The *sigmoid*, `1 / (1 + exp(-x))`, is a smooth step from 0 to 1. So `silu(x)`, which
# is `x * sigmoid(x)`, is a smooth ramp: near 0 for negative numbers, and near `x` for positive ones. This gated form is
# known as *SwiGLU*. `ops.rope` marks queries and keys with their position, and lesson 2 is about it.

# %%
frequencies = np.array(llama.model.layout[0].frequencies, np.float32)


def forward(token, cache, attention=our_attention):
    """The logits after one more token. `cache` has a list for each layer, of the earlier tokens' keys and values."""
    h = weights["embed_tokens.weight"][token]  # [40]
    for index, earlier in enumerate(cache):
        layer, position = f"layers.{index}", np.array([len(earlier)])

        x = rms_norm(f"{layer}.input_layernorm", h)
        q, k, v = (linear(f"{layer}.self_attn.{name}_proj", x).reshape(-1, 32) for name in "qkv")
        q, k = (ops.rope(y[None], position, frequencies)[0] for y in (q, k))  # [8, 32] and [2, 32]
        earlier.append([k, v])
        keys, values = np.array(earlier).swapaxes(0, 1)  # each [S, 2, 32], for the S tokens so far
        h = h + linear(f"{layer}.self_attn.o_proj", attention(q, keys, values, 32**-0.5).ravel())

        x = rms_norm(f"{layer}.post_attention_layernorm", h)
        gate, up = linear(f"{layer}.mlp.gate_proj", x), linear(f"{layer}.mlp.up_proj", x)  # [56]
        h = h + linear(f"{layer}.mlp.down_proj", silu(gate) * up)
    return linear("lm_head", rms_norm("norm", h))  # [272]


cache = [[], []]
logits = np.array([forward(token, cache) for token in llama.ids])
print(f"over {len(logits)} tokens, our logits are within {np.abs(logits - llama.logits).max():.0e} of transformers'")
assert np.abs(logits - llama.logits).max() < 1e-3

# %% [markdown]
# That is a whole language model. To write text, pick a token from the last logits, such as the highest, and run
# `forward` on it. Running the prompt is called *prefill*, and a real engine does it for many tokens at once. Making new
# tokens, one pass for each, is called *decoding*.
#
# **Predict.** How many numbers does the cache now hold for each token and layer? How many would it be if each query
# head had a KV head of its own?

# %% tags=["answer"]
per_token = np.array(cache).size // (2 * len(llama.ids))
print(per_token)
assert per_token == 2 * 2 * 32  # K and V, KV heads, numbers

# %% [markdown] tags=["answer"]
# 128, where 8 KV heads would take 512. That saving is the whole purpose of GQA. Even so the cache grows with every
# token, and at long contexts it fills a GPU. The rest of this part shows how newer models shrink it, and
# [the part on paging](../paging/01_cache_cost.py) shows how an engine can cap it.

# %% [markdown]
# Heads that share their keys still look at different tokens, as their queries differ. Here are the weights of the
# twentieth token's heads, in the last layer.

# %% tags=["plot"]
calls, cache = [], [[], []]
for token in llama.ids[:20]:
    forward(token, cache, lambda *arguments: calls.append(arguments) or our_attention(*arguments))
q, keys, values, scale = calls[-1]

axes = canvas()
image = axes.imshow([one_head(q[h], keys[:, h // 4], values[:, h // 4])[0] for h in range(8)], cmap="Blues", vmin=0)
axes.axhline(3.5, color="black")
axes.set_yticks(range(8), [f"head {h}, KV head {h // 4}" for h in range(8)])
axes.set(xlabel="position of the key", xticks=range(20), title="Where each query head looks. A row adds up to 1")
axes.figure.colorbar(image, label="weight", shrink=0.8)
show()

# %% [markdown]
# ## Break it: deal the heads out in turn
#
# There is another natural way to share 2 KV heads among 8 query heads: head `h` reads KV head `h % 2`. All the shapes
# fit, so nothing raises an error.
#
# **Predict.** Which heads still get the right result?

# %% tags=["answer"]
right = our_attention(q, keys, values, scale)
dealt = [one_head(q[h], keys[:, h % 2], values[:, h % 2])[1] for h in range(8)]
still_right = [h for h in range(8) if np.allclose(dealt[h], right[h], atol=1e-4)]
print(still_right)
assert still_right == [0, 2, 5, 7]

# %% [markdown] tags=["answer"]
# Those for which `h % 2` happens to equal `h // 4`. Most mistakes in a forward pass are like this one: the shapes fit
# and the numbers look plausible. A test that used one KV head, or looked only at head 0, would pass. That is why your
# ops will be checked inside a whole model, against another implementation's logits.

# %% [markdown]
# ## Exercise
#
# `forward` borrowed `our_attention`. Write your own, for `H` query heads that share `G` KV heads. A loop over the
# heads is fine. It differs from `one_head` in two ways:
#
# - The scores are multiplied by the `scale` that you are given.
# - `exp` overflows above about 88 in float32. Subtract a head's largest score from all its scores first, which
#   changes none of the weights.
#
# Replace the `raise` line, and run the lesson again until it prints `Right.` Keep your answer in this file:
# lessons 7 to 9 will run Qwen, Gemma and Laguna on it.


# %%
def attention(q, keys, values, scale):
    """q [H, D], keys and values [S, G, D] -> [H, D]."""
    raise NotImplementedError("write attention")


print(check_attention(attention))

# %% [markdown]
# ## Read next
#
# - [`refimpl/models/llama.py`](../../refimpl/models/llama.py) and `Layer` in
#   [`layers.py`](../../refimpl/models/layers.py): the same forward pass, for a batch of `T` tokens.
# - [`refimpl/ops/__init__.py`](../../refimpl/ops/__init__.py): the letters in which every shape is written.
# - Vaswani et al., [Attention Is All You Need](https://arxiv.org/abs/1706.03762), 2017: the transformer.
# - Ainslie et al., [GQA](https://arxiv.org/abs/2305.13245), 2023: sharing KV heads.
# - Zhang and Sennrich, [Root Mean Square Layer Normalization](https://arxiv.org/abs/1910.07467), 2019, and Shazeer,
#   [GLU Variants Improve Transformer](https://arxiv.org/abs/2002.05202), 2020: the norm and the MLP.
