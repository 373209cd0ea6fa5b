# %% [markdown]
# # 8. Your own policy
#
# `scan` reads every key at every reselect. **Could one bit for each number be enough to find the right chunk?**
#
# We keep only the *signs* of the keys, and measure what that costs, on the hand-built model of lesson 7.
#
# A policy is a class with a `scores` method. Its `evidence` has the latest queries, and the keys of any chunk. It
# never moves a chunk, so the worst that it can do is choose badly.

# %%
import numpy as np

from refimpl import Context, Policy
from refimpl.course.exercises import check_policy
from refimpl.course.lookup_model import POOL, WORDS, lookup_model, recall, story
from refimpl.course.pictures import canvas, show


class SignBits(Policy):
    def __init__(self):
        self.index = {}  # for each chunk, what is kept of its keys

    def reset(self):
        self.index = {}

    def summarise(self, keys):
        """One chunk's keys, [4, 32] -> what to keep."""
        return np.packbits(keys > 0, axis=1)

    def guess_keys(self, summary):
        """-> the keys, as well as we still know them: [4, 32]."""
        return 2.0 * np.unpackbits(summary, axis=1) - 1

    def scores(self, evidence):
        new = [chunk for chunk in evidence.candidates if chunk not in self.index]
        for chunk, keys in zip(new, evidence.plain_keys(new, rope=False)[0], strict=True):  # of the one layer
            self.index[chunk] = self.summarise(keys[:, 0])  # and the one KV head
        query = evidence.plain_queries(rope=False)[0, -1, 0]
        return evidence.spread([(self.guess_keys(self.index[chunk]) @ query).max() for chunk in evidence.candidates])


policy, (ids, question, answer, _) = SignBits(), story(length=82)
context = Context(lookup_model(), policy=policy, **POOL)
context.feed(ids)
said = context.feed([question], lookahead=True).argmax()
print(WORDS[question], WORDS[said])
assert said == answer and policy.index[1].nbytes * 32 == context.stats.pool_bytes // 6 // 2

# %% [markdown]
# It works, with an index of a 32nd of the keys' size. But one example is not a measurement. `recall` asks about 24
# stories, and a figure means little without others beside it: `scan`, `lru`, and a choice by chance.
#
# **Predict.** As the story grows from 66 tokens to 1,026, what happens to the recall of the sign bits?


# %%
class Chance(Policy):
    def scores(self, evidence):
        return np.random.default_rng(evidence.tokens).random(evidence.chunks)


lengths = [66, 258, 514, 1026]
policies = {"scan": "scan", "sign bits": SignBits(), "chance": Chance(), "lru": "lru"}
found = {name: [recall(policy, length) for length in lengths] for name, policy in policies.items()}
assert found["scan"] == [1, 1, 1, 1] and found["lru"] == [0, 0, 0, 0]
assert found["sign bits"][0] == 1 and found["chance"][-1] < found["sign bits"][-1] < 0.6

axes = canvas()
for (name, shares), style in zip(found.items(), ["o-", "s-", "^--", "x:"], strict=True):
    axes.plot(lengths, shares, style, label=name)
axes.set(xticks=lengths, xlabel="tokens", ylabel="share answered, of 24", title="Recall in a pool of 24 slots")
axes.legend()
show()

# %% [markdown]
# From all of them to under 60%. A filler's key is faint, but its signs are as loud as a fact's. Here a question looks
# at 8 signs, so about one filler in 256 matches it perfectly, and a long text has enough of those to fill the three
# free blocks.
#
# With 24 trials, a share near a half could be off by 20 points either way. Mind that before you rank two policies.
#
# ## Break it: a stale index
#
# `recall` uses one context for all its stories, and resets it in between.
#
# **Predict.** If the policy forgets to forget, will anything raise an error?


# %%
class Stale(SignBits):
    def reset(self):
        pass


stale = recall(Stale(), 66)
print(f"{stale:.0%}")
assert stale < 0.6

# %% [markdown]
# Nothing does. It scores each story by the keys of the first, and only the measurement shows it. State also has to
# follow a snapshot: see `state` and `restore` in the [manual](../docs/policies.md#your-own-policy).
#
# This model was built to be easy. For a real one, put your class in a file, make it loop over layers and heads, and
# run `kvflash bench recall MODEL --filler novel.txt --policies scan mine.py:SignBits`. That adds the controls and the
# intervals.
#
# ## Exercise
#
# Give the signs back their loudness. Keep one more number for each key, such as its average size, and answer 90% of
# the questions at 1,026 tokens.


# %%
class ScaledSignBits(SignBits):
    def summarise(self, keys):
        raise NotImplementedError("write summarise")

    def guess_keys(self, summary):
        raise NotImplementedError("write guess_keys")


print(check_policy(ScaledSignBits()))
