# %% [markdown]
# # 11. Exact mode
#
# A policy recalls the chunks that it expects the text to need. When it guesses wrong, the model answers without them.
# That is why the engine uses none unless you name one. Its default is *exact mode*, which lesson 1 showed at work.
# **How can a fixed pool give the full cache's answer, every time?**
#
# We use the hand-built model of lesson 7 again. Asked `bee?`, it looks for a token like `bee=red` and says `red`, or
# else `unknown`. This time the question comes with no lookahead, like a need that arises in the middle of a reply.

# %%
import numpy as np

from refimpl import Context, load_proposer
from refimpl.course.exact_exercise import check_join
from refimpl.course.lookup_model import POOL, WORDS, lookup_model, story
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import random_text, tiny_model

ids, question, answer, position = story(length=82)

# %% [markdown]
# **Predict.** The fact is in chunk 2, which left the pool long ago. What does the model say under `scan`, and what with
# no policy? Is chunk 2 resident afterwards?

# %% tags=["answer"]
said = {}
for policy in ("scan", None):
    context = Context(lookup_model(), policy=policy, **POOL)
    said[policy] = WORDS[context.feed([*ids, question]).argmax()]
    print(f"exact={context.settings.exact}: it says {said[policy]}, with chunks {context.resident_chunks()} resident")
    assert position // 4 == 2 and 2 not in context.resident_chunks()
assert said == {"scan": "unknown", None: WORDS[answer]}

# %% [markdown] tags=["answer"]
# Under `scan` it does not know. With no policy it answers rightly, although chunk 2 never came back into the pool. In
# exact mode each attention layer *streams* the absent chunks: it copies a few of them from the host into a small
# buffer, attends to those, and overwrites them with the next few. Device memory stays fixed. But a softmax divides by a
# sum over *all* the keys, so how can it be done in pieces?

# %% [markdown]
# ## Joining partial softmaxes
#
# Attention is a weighted mean of the values. A key with the score `s` has the weight `exp(s)`, and the sum of the
# weights, the softmax's denominator, is what we call the *mass*. Here is one query over twelve keys, in two pieces.

# %%
rng = np.random.default_rng(3)
scores, values = 2 * rng.standard_normal(12), rng.standard_normal((12, 3))


def attend(scores, values):
    """[S], [S, D] -> the answer [D] if these were the only keys, and their mass."""
    weights = np.exp(scores)
    return weights @ values / weights.sum(), weights.sum()


whole, _ = attend(scores, values)
(first, first_mass), (second, second_mass) = attend(scores[:6], values[:6]), attend(scores[6:], values[6:])

# %% [markdown]
# ## Break it: average the pieces
#
# **Predict.** Each piece has six keys. Is the mean of the two answers the answer over all twelve?

# %% tags=["answer"]
averaged = (first + second) / 2
joined = (first_mass * first + second_mass * second) / (first_mass + second_mass)
print(f"whole    {whole.round(3)}\naveraged {averaged.round(3)}\njoined   {joined.round(3)}")
print(f"the first piece holds {first_mass / (first_mass + second_mass):.0%} of the mass")
assert np.allclose(joined, whole) and not np.allclose(averaged, whole, atol=0.1)

# %% [markdown] tags=["answer"]
# No. Averaging gives each piece half of the attention, however low its scores are. Multiplying an answer by its own
# mass undoes its division, so the two can be added and divided once, by the mass of both. A piece therefore needs to
# leave only two things behind: its answer and its mass. This is the *online softmax*, which FlashAttention uses to keep
# scores out of GPU memory. We use it to keep keys out. With the answers $o_1$, $o_2$ and the masses $m_1$, $m_2$:
#
# $$o = \frac{m_1 o_1 + m_2 o_2}{m_1 + m_2} \qquad m = m_1 + m_2$$

# %% [markdown]
# ## The pool as a proposer
#
# The price is the copy. For Qwen3.6-27B at 256K tokens, in `q8_0`, the absent chunks take about 165 ms to reach an
# H100, and a step from the pool alone takes 18 ms. But the copy is the same for one query as for thirty. So the model
# first *drafts* a few tokens cheaply, from the resident chunks alone, and then one streamed pass verifies them all and
# overwrites their rows with the true ones. This is lesson 10's speculative decoding, with the pool as the proposer.
#
# On a GPU this happens by default. The CPU has no copy to wait for, so here we ask for it, with the proposer `"pool"`.
#
# **Predict.** We try pools of several sizes on a tiny random model. Which of these depend on the pool's size: the text,
# or the number of streamed passes?

# %% tags=["answer"]
model, prompt, passes = tiny_model("llama"), random_text(160), {}
full = Context(model, pool=None, max_ctx=256)
full.feed(prompt)
truth = list(full.generate(48, stop=[]))
for pool in (64, 112, 160):
    context = Context(model, pool, chunk=16, tail=1, proposer=load_proposer("pool", model))
    context.feed(prompt, lookahead=True)
    assert list(context.generate(48, stop=[])) == truth
    passes[pool] = 48 - context.stats.accepted
    print(f"pool {pool}: the full cache's 48 tokens, in {passes[pool]} streamed passes")
assert passes[160] < passes[64] <= 48

# %% [markdown] tags=["answer"]
# Only the number of passes. Near-ties aside, what is resident no longer decides what the model says. It decides how
# often the draft is right, and so the speed.

# %% [markdown]
# Which chunks should the draft see, then? A policy has to guess where attention will go. Exact mode need not: a piece's
# mass, over the mass of the whole, *is* its share of the attention, and every pass computes both. So before each round
# the policy `attention` keeps the chunks with the largest recent shares.
#
# **Predict.** The lookup model has just been asked its question, and chunk 2 is on the host. Which chunk has the
# largest share?

# %% tags=["answer"]
context = Context(lookup_model(), policy="attention", **POOL)
context.feed([*ids, question], lookahead=1)
shares = context.sequence.shares
print(f"chunk {shares.argmax()} has {shares.max() / shares.sum():.0%} of the measured attention")
assert shares.argmax() == 2 and 2 not in context.resident_chunks()

# %% [markdown] tags=["answer"]
# The one with the fact, although it was only streamed. The next round's draft will have it in the pool.

# %% [markdown]
# If each guess is right with the chance `p`, a round of `k` guesses gives `1 + p + ... + p^k` tokens on average, for
# `k` cheap steps and one copy. As the picture shows for `k = 5`, that pays only where the copy is several steps long.
# So before each round the engine picks the best `k` from 0 to 24. It estimates `p` from the last rounds, and the two
# times from the bytes that each moves. Unlike lesson 10's gate it reads no clock, so a run repeats bit for bit.
# Where the draft was least sure, its second choices are verified too, as the leaves of a tree.

# %% tags=["plot"]
STEP, GUESSES, chances = 18, 5, np.linspace(0, 1, 101)
axes = canvas()
for text, copy in [("256K tokens", 165), ("64K tokens", 40)]:
    tokens = sum(chances**depth for depth in range(GUESSES + 1))
    axes.plot(chances, tokens * copy / (GUESSES * STEP + copy), label=f"{text}: a copy of {copy} ms")
axes.axhline(1, color="grey", linestyle=":")
axes.set(xlabel="the chance that a guess is right", ylabel="speed, against no drafting")
axes.legend()
show()

# %% [markdown]
# ## Exercise
#
# Real scores can be large, and `exp(1000)` overflows, so the engine keeps the *log* of each mass. Write `join`. Each
# part is a pair: an answer `[D]`, and the log of its mass. Return such a pair for the two together, so that a third
# piece can be joined to it. `np.logaddexp(a, b)` is `log(exp(a) + exp(b))`, without the overflow. The two log masses
# may lie far apart.


# %%
def join(one, other):
    raise NotImplementedError("write join")


print(check_join(join))

# %% [markdown]
# ## Read next
#
# - [`refimpl/minimal.py`](../../refimpl/minimal.py): exact mode on a real model, with this `join`, in one short file.
# - [`refimpl/ops/partial_attention.py`](../../refimpl/ops/partial_attention.py): your `join`, for every token and head.
# - [`refimpl/paging/streaming.py`](../../refimpl/paging/streaming.py): the double buffer that the pieces go through.
# - [`refimpl/cache/shares.py`](../../refimpl/cache/shares.py): how a pass measures the shares.
# - [`pool_draft.py`](../../refimpl/decoding/speculation/proposers/pool_draft.py): the draft, and its length.
# - Milakov and Gimelshein, [Online normalizer calculation for softmax](https://arxiv.org/abs/1805.02867), 2018.
# - Dao et al., [FlashAttention](https://arxiv.org/abs/2205.14135), 2022: the same join, between tiles on a GPU.
# - Sun et al., [TriForce](https://arxiv.org/abs/2404.11912), 2024: a model that drafts from a part of its own cache.
