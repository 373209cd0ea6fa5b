# %% [markdown]
# # 8. Your own policy
#
# `scan` reads every key from the host at every reselect. A small *index* of the keys would be much quicker to search.
# **Could one bit for each number be enough to find the right chunk?**
#
# We write a policy that keeps only the *signs* of the keys, and measure what that costs, on the hand-built model of
# lesson 7.
#
# A policy is a class with a `scores` method, which returns one number for each chunk. It is handed the `evidence`:
#
# - `evidence.candidates` lists the chunks that compete for blocks, which are those that are not protected.
# - `evidence.plain_queries()` and `evidence.plain_keys(chunks)` give the latest queries, and the keys of any chunks.
# - `evidence.spread(scores)` turns one score for each candidate into one for each chunk.
#
# A policy never moves a chunk itself. So it cannot corrupt the cache, and the worst that it can do is to choose badly.
# That does cost answers, because giving `Context` a policy turns exact mode off.

# %%
import numpy as np

from refimpl import Context, Policy
from refimpl.course.exercises import check_policy
from refimpl.course.lookup_model import POOL, WORDS, lookup_model, recall, story
from refimpl.course.pictures import canvas, show


class SignBits(Policy):
    """Scores a chunk by the best match between the last query and the signs of any of its keys."""

    def __init__(self):
        self.index = {}  # for each chunk, what is kept of its keys

    def reset(self):
        """The engine calls this when the context starts on another text."""
        self.index = {}

    def summarise(self, keys):
        """One chunk's keys, [4, 32] -> what to keep."""
        return np.packbits(keys > 0, axis=1)

    def guess_keys(self, summary):
        """What was kept -> the keys, as well as we still know them: [4, 32]."""
        return 2.0 * np.unpackbits(summary, axis=1) - 1

    def scores(self, evidence):
        new = [chunk for chunk in evidence.candidates if chunk not in self.index]
        for chunk, keys in zip(new, evidence.plain_keys(new, rope=False)[0], strict=True):  # of the one layer
            self.index[chunk] = self.summarise(keys[:, 0])  # and the one KV head
        query = evidence.plain_queries(rope=False)[0, -1, 0]  # the one layer, the last token, the one head
        return evidence.spread([(self.guess_keys(self.index[chunk]) @ query).max() for chunk in evidence.candidates])


policy, (ids, question, answer, _) = SignBits(), story(length=82)
context = Context(lookup_model(), policy=policy, **POOL)
context.feed(ids)
said = context.feed([question], lookahead=True).argmax()
print(WORDS[question], WORDS[said])
assert said == answer and policy.index[1].nbytes * 32 == context.stats.pool_bytes // 6 // 2

# %% [markdown]
# It works, with an index that is a 32nd of the size of the keys. But one example is not a measurement. `recall` makes
# up 24 stories of a given length, asks a question about each, and returns the share that the model answers. That figure
# needs *baselines* beside it: `scan` shows what is possible, and `lru` and a random choice show what comes for nothing.


# %%
class Chance(Policy):
    def scores(self, evidence):
        return np.random.default_rng(evidence.tokens).random(evidence.chunks)


lengths = [66, 258, 514, 1026]
policies = {"scan": "scan", "sign bits": SignBits(), "chance": Chance(), "lru": "lru"}

# %% [markdown]
# **Predict.** As the stories grow from 66 tokens to 1,026, what happens to the recall of the sign bits?

# %% tags=["answer"]
found = {name: [recall(policy, length) for length in lengths] for name, policy in policies.items()}
assert found["scan"] == [1, 1, 1, 1] and found["lru"] == [0, 0, 0, 0]
assert found["sign bits"][0] == 1 and found["chance"][-1] < found["sign bits"][-1] < 0.6

# %% tags=["answer", "plot"]
axes = canvas()
for (name, shares), style in zip(found.items(), ["o-", "s-", "^--", "x:"], strict=True):
    axes.plot(lengths, shares, style, label=name)
axes.set(xticks=lengths, xlabel="tokens", ylabel="share answered, of 24", title="Recall in a pool of 24 slots")
axes.legend()
show()

# %% [markdown] tags=["answer"]
# It falls from 100% to under 60%. Irrelevant tokens have small keys, so in real attention they score low. Keeping only
# the signs makes every entry +1 or -1, so they can score as high as the fact. In this model a question looks at 8 of a
# key's numbers, and so about one irrelevant token in 256 matches it perfectly by chance. A long text has enough such
# *false positives* to fill the three free blocks.

# %% [markdown]
# With only 24 trials, the 95% confidence interval of a share near one half reaches about 20 points either way. Keep
# that in mind before you rank two policies that come out close.
#
# ## Break it: a stale index
#
# `recall` uses one context for all its stories, and resets it in between. This policy ignores the reset:


# %%
class Stale(SignBits):
    def reset(self):
        pass


# %% [markdown]
# **Predict.** Will anything raise an error?

# %% tags=["answer"]
stale = recall(Stale(), 66)
print(f"{stale:.0%}")
assert stale < 0.6

# %% [markdown] tags=["answer"]
# No. The index already has an entry for each chunk's number, so every story is scored by the keys of the first. Scores
# that are wrong are still valid scores, and only the fall in recall shows the bug.

# %% [markdown]
# A policy that keeps state should also save it with a snapshot (lesson 9). The
# [manual](../../docs/policies.md#your-own-policy) describes the methods for that, `state` and `restore`.
#
# This model was built to be easy. To try your idea on a trained one, put the class in a file, make it loop over the
# layers and heads, and run `kvflash bench recall MODEL --filler novel.txt --policies scan mine.py:SignBits`. That
# command adds the baselines and the confidence intervals.
#
# ## Exercise
#
# The signs have lost how large each key was. Beside them, keep one number for each of the 4 keys, such as the mean of
# its absolute values, and use it in `guess_keys`. `summarise` may return a tuple of arrays, of 48 bytes at most in all.
# The model should then answer 90% of the questions at 1,026 tokens.


# %%
class ScaledSignBits(SignBits):
    def summarise(self, keys):
        raise NotImplementedError("write summarise")

    def guess_keys(self, summary):
        raise NotImplementedError("write guess_keys")


print(check_policy(ScaledSignBits()))

# %% [markdown]
# ## Read next
#
# - [`refimpl/policies/policy.py`](../../refimpl/policies/policy.py): all of `Evidence` and `Policy`.
# - [The workbench](../../docs/workbench.md): measuring a policy on a trained model.
# - Tang et al., [Quest](https://arxiv.org/abs/2406.10774), 2024: another index to try, the least and the greatest value
#   of each channel in a chunk.
# - Zandieh, Daliri and Han, [QJL](https://arxiv.org/abs/2406.03482), 2024: estimating scores from sign bits and a
#   length for each key.
