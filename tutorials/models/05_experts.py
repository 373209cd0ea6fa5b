# %% [markdown]
# # 5. Routing and experts
#
# To decode one token, a GPU reads every weight that the token uses, and that reading takes most of the time. So a model
# with more weights is slower. Yet Qwen3.6-35B-A3B has 35 billion, and reads only about 3 billion for each token.
# **How can a token use so few of a model's weights?**
#
# In a *mixture of experts* (MoE), a layer's one large MLP is replaced by many small ones, the *experts*. For each token
# a *router* picks a few of them, and only those run. Attention and the KV cache are not affected at all.
#
# We take apart the first MoE block of a tiny Qwen with random weights. It has 5 experts, and picks 2.

# %%
import numpy as np

from refimpl import ops
from refimpl.course.diagrams import flow
from refimpl.course.fixtures import load_fixture
from refimpl.course.model_exercises import check_route
from refimpl.course.pictures import HOST, canvas, show
from refimpl.ops.activations import sigmoid, silu

qwen = load_fixture("qwen3_5_moe")
block = qwen.model.layers[0].mlp
rng = np.random.default_rng(0)
x = rng.standard_normal((1, 40), np.float32)  # one token, as it comes out of the layer's norm

# %% [markdown]
# ## The router
#
# The router is a single linear layer, with one output for each expert. Qwen takes a softmax of those *router logits*,
# and keeps the `K` highest scores, which is called *top-k routing*. It then divides them by their sum, so that they add
# up to 1 again. We call the results the experts' *shares*.

# %%
logits = block.router(x)
scores = np.exp(logits[0]) / np.exp(logits[0]).sum()
print("the five experts' scores:", scores.round(2))

# %% [markdown]
# **Predict.** From these scores, which two experts run, and with what shares?

# %% tags=["answer"]
(chosen,), (shares,) = ops.route(logits, 2, "softmax")
print(chosen, shares.round(2))
assert set(chosen) == set(np.argsort(scores)[-2:]) and np.allclose(shares, scores[chosen] / scores[chosen].sum())

# %% tags=["answer", "plot"]
experts = [
    f"e{n}: expert {n}" + (f"\nshare {shares[chosen == n][0]:.2f}" if n in chosen else "\nnot read") for n in range(5)
]
flow(
    "One token in a mixture of experts. Only the orange weights are read",
    [
        ["", "", "x: x [40]"],
        ["", "", "router: router\ntop 2 of 5"],
        [*experts, "shared: shared\nexpert"],
        [],
        ["", "", "sum: sum [40]"],
    ],
    f"x>router>e{chosen[0]}>sum router>e{chosen[1]}>sum x>shared>sum",
    orange=["router", "shared", *(f"e{n}" for n in chosen)],
)

# %% [markdown] tags=["answer"]
# The two with the highest scores. Their shares keep the ratio of those scores, and the other experts get nothing.

# %% [markdown]
# ## The experts
#
# Each expert is the gated MLP of lesson 1, only narrower. The block's output is the sum of the chosen experts' outputs,
# each times its share. Beside them is a *shared expert*, which runs for every token. It can learn what all tokens need,
# so that the others need not each hold a copy. Qwen scales it by a sigmoid gate of its own.


# %%
def expert(number, x):
    gate_proj, up_proj, down_proj = block.experts.store
    return down_proj[number] @ (silu(gate_proj[number] @ x) * (up_proj[number] @ x))


routed = sum(share * expert(number, x[0]) for number, share in zip(chosen, shares, strict=True))
by_hand = routed + sigmoid(block.shared_gate(x)) * block.shared(x)
assert np.allclose(by_hand, block(x), atol=1e-5)

# %% [markdown]
# That is the whole block. Qwen3.6-35B-A3B has 40 of them, each with 256 experts of 3 matrices of 2,048 by 512. That
# makes 32 billion weights, of which a token, choosing 8 experts in each layer, reads 1 billion. The other 2 billion
# that it reads are in the attention and DeltaNet layers, the shared experts and the output layer.
#
# **Predict.** The tokens of a batch each make their own choice. If every expert is equally likely, how many of a
# layer's 256 must be read for a batch of 16 tokens?

# %% tags=["answer"]
choices, _ = ops.route(rng.standard_normal((1024, 256), np.float32), 8, "softmax")
needed = {size: np.mean([len(np.unique(batch)) for batch in choices.reshape(-1, size * 8)]) for size in (1, 16, 256)}
print({size: round(float(count)) for size, count in needed.items()})
assert needed[1] == 8 and 98 < needed[16] < 106 and needed[256] > 255

# %% [markdown] tags=["answer"]
# About 100, and a batch of 256 needs them all. In a *dense* model, one with no experts, 16 tokens read the same weights
# as one. Here they read nearly 13 times as many experts, so a batch saves less time. That matters for [speculative
# decoding](../paging/10_speculation.py), which guesses the next few tokens and checks them as one batch. And since any
# expert may be next, all must be kept in memory: a mixture saves time, not space.

# %% [markdown]
# ## Keeping the experts busy
#
# In training, an expert that is chosen often gets better, and so is chosen more often still, until the others are
# wasted. Laguna's router has a cure for that. It scores each expert by itself, with a sigmoid in place of the softmax,
# and it keeps a *bias* for each. The choice goes by `score + bias`, but the shares still come from the scores alone.
#
# The bias is meant for *load balancing*: during training, lower it for the experts that get too many tokens, and raise
# it for the rest. Here is that rule at work on a router that favours its first experts.

# %%
lopsided = (rng.standard_normal((2000, 8)) + np.linspace(1.5, -1.5, 8)).astype(np.float32)  # 2,000 tokens' logits


def load(bias):
    return np.bincount(ops.route(lopsided, 2, "sigmoid", bias)[0].ravel(), minlength=8)


bias = np.zeros(8, np.float32)
before = load(bias)
for _ in range(200):
    bias -= 0.002 * np.sign(load(bias) - 500)  # 500 tokens each would be even
assert before.max() > 50 * before.min() and load(bias).max() < 1.2 * load(bias).min()

# %% tags=["plot"]
axes = canvas(3)
axes.bar(np.arange(8) - 0.2, before, 0.4, color=HOST, edgecolor="0.5", label="with no bias")
axes.bar(np.arange(8) + 0.2, load(bias), 0.4, label="with the learned bias")
axes.set(xlabel="expert", ylabel="tokens", title="A bias evens out the experts' load")
axes.legend()
show()

# %% [markdown]
# ## Break it: a near tie
#
# Everything else in a model is smooth: a tiny change in the input makes a tiny change in the output. We slide `x`
# towards another token's vector until the router changes its choice, and take two points just either side of that.

# %%
other, near, far = rng.standard_normal((1, 40), np.float32), 0.0, 1.0


def between(part):
    return np.float32(1 - part) * x + np.float32(part) * other


def choice(x):
    return set(ops.route(block.router(x), 2, "softmax")[0][0].tolist())


while far - near > 1e-6:
    middle = (near + far) / 2
    near, far = (middle, far) if choice(between(middle)) == choice(x) else (near, middle)

# %% [markdown]
# **Predict.** The two inputs differ by a few millionths, which is about the size of a rounding error. How far apart are
# the block's outputs?

# %% tags=["answer"]
one, two = between(near), between(far)
gap_in, gap_out = np.abs(one - two).max(), np.abs(block(one) - block(two)).max()
print(f"inputs {gap_in:.0e} apart go to experts {choice(one)} and {choice(two)}, and come out {gap_out:.2f} apart")
assert gap_in < 1e-5 and gap_out > 0.1

# %% [markdown] tags=["answer"]
# By tenths, because a different expert ran. So two correct engines that round differently will now and then disagree
# widely on a token. When you compare MoE models, a jump at one position is probably a near tie, and an error at most
# positions is a bug.

# %% [markdown]
# ## Exercise
#
# Write the router's choice for one token.
#
# 1. The scores are the softmax of the logits if `scoring` is `"softmax"`, and their sigmoids if it is `"sigmoid"`.
# 2. Choose the `top_k` experts with the highest `score + bias`. A model that has no bias passes zeros.
# 3. Their shares are their scores, without the bias, divided by the sum of those scores.


# %%
def route(logits, top_k, scoring, bias):
    """logits and bias [X], for X experts -> the chosen experts' numbers [top_k], and their shares [top_k]."""
    raise NotImplementedError("write route")


print(check_route(route))

# %% [markdown]
# ## Read next
#
# - [`refimpl/ops/experts.py`](../../refimpl/ops/experts.py): `route`, and `mix_experts`, which groups a batch's tokens
#   by expert.
# - [`refimpl/models/qwen3_5_moe.py`](../../refimpl/models/qwen3_5_moe.py): the block that we took apart.
# - [Cold experts](../../docs/experts.md): running a mixture on a GPU that cannot hold all of them.
# - Shazeer et al., [Outrageously Large Neural Networks](https://arxiv.org/abs/1701.06538), 2017: top-k routing.
# - Dai et al., [DeepSeekMoE](https://arxiv.org/abs/2401.06066), 2024: many small experts, and shared ones.
# - Wang et al., [Auxiliary-Loss-Free Load Balancing Strategy for
#   Mixture-of-Experts](https://arxiv.org/abs/2408.15664), 2024: the bias.
