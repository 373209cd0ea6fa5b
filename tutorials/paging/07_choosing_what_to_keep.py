# %% [markdown]
# # 7. Choosing what to keep
#
# The answer to a question may lie in a chunk that left the pool long ago. Exact mode, the default, finds it by reading
# every chunk at every step. Naming a policy saves that time, as attention then reads the pool alone.
# **How can a policy tell which chunk is needed, without attending to them all at every step?**
#
# A model with random weights looks nothing up, so for this lesson we built one by hand. It has one layer and one head.
# Asked `bee?`, it attends to a token like `bee=red` and says `red`. If it cannot see one, it says `unknown`. Like many
# trained heads, it also gives recent tokens higher scores. We hide four facts among 82 tokens of filler, which is known
# as a *needle-in-a-haystack* test. The pool has 6 blocks. The sink, the newest chunk and a tail of 1 take three, and
# the other chunks compete for the remaining three.
#
# A policy must choose before the model answers, but it needs the question to choose by. So `lookahead=True` reads the
# question twice: once for the policy to see its queries, and again with the chosen chunks in the pool. **Break it**,
# below, shows what happens without that.

# %%
from unittest.mock import patch

import numpy as np

from refimpl import Context, Policy
from refimpl.bench import facts
from refimpl.course.exercises import check_votes
from refimpl.course.lookup_model import POOL, WORDS, lookup_model, story
from refimpl.course.optional import real_model
from refimpl.course.pictures import HOST, MARKED, RESIDENT, canvas, show
from refimpl.course.stepper import stepping
from refimpl.policies import qk, scan
from refimpl.support.display import residency_map

model, (ids, question, answer, position) = lookup_model(), story(length=82)
print({place: WORDS[id_] for place, id_ in enumerate(ids) if "=" in WORDS[id_]}, WORDS[question])
assert (WORDS[ids[position]], position // 4) == ("bee=red", 2)


def ask(policy, lookahead=True, **settings):
    """What the model says, and its context. `lookahead` has the policy choose before the question is read."""
    context = Context(model, policy=policy, drafter=model if policy == "drafter" else None, **POOL | settings)
    context.feed(ids)
    return WORDS[context.feed([question], lookahead=lookahead).argmax()], context


assert ask(None, pool=None)[0] == ask(None)[0] == "red"

# %% [markdown]
# With no policy it says `red`, from the full cache and from the pool alike. The fact is at position 9, in chunk 2. A
# *policy* has to find that out, and give the chunk a high score. Four are built in:
#
# - **`lru`** gives no scores, so the newest chunks stay.
# - **`qk`** keeps a summary of each chunk: the mean of its keys. A chunk's score is the *cosine similarity* between its
#   summary and the latest query, which is 1 if they point the same way. This is cheap.
# - **`drafter`** has a small second model read the same text, and scores a chunk by how much that model's last queries
#   attend to it, leaving out RoPE. Here our model serves as its own drafter.
# - **`scan`** computes real attention from the last queries to every key, those on the host included, but as if all the
#   chunks were equally far away. A chunk's score comes from its share of that attention.
#
# **Predict.** Under which of them does the model answer `red`?

# %% tags=["answer"]
results = {policy: ask(policy) for policy in ("lru", "qk", "drafter", "scan")}
for policy, (said, context) in results.items():
    print(f"{policy:8} {residency_map(21, context.resident_chunks(), marked=[2])}  {said}")
assert [policy for policy, (said, _) in results.items() if said == "red"] == ["drafter", "scan"]

# %% [markdown] tags=["answer"]
# Under `drafter` and `scan`. In these maps each character is a chunk: `#` is resident, and `.` is on the host. The
# fact's chunk is `F` if it is resident, and `f` if it is not.

# %% [markdown]
# Here are the scores behind those choices.


# %% tags=["plot"]
def draw_scores(contexts):
    panels = canvas(1.4 * len(contexts) + 0.6, rows=len(contexts), sharex=True)
    for axes, (name, context) in zip(panels, contexts.items(), strict=True):
        colours = [RESIDENT if chunk in context.resident_chunks() else HOST for chunk in context.scores]
        axes.bar(list(context.scores), list(context.scores.values()), color=colours, edgecolor="0.5")
        axes.axvline(2, color=MARKED, linestyle=":")
        axes.set(ylabel=name, xticks=list(context.scores))
    panels[0].set_title("Scores (blue: resident; the dotted line is the fact)")
    panels[-1].set_xlabel("chunk")
    show()


draw_scores({policy: results[policy][1] for policy in ("qk", "drafter", "scan")})
by_qk = results["qk"][1].scores
assert max(by_qk[1], by_qk[3]) < by_qk[2] < by_qk[18]

# %% [markdown]
# The drafter's scores are smoothed over 13 tokens, so the fact's neighbours rise with it. `scan` gives each chunk at
# least 0.9 of the score of the chunk before it, because an answer often runs on across a chunk's end.
#
# Step through the run with `scan`. **Next reselect** jumps to the moment of the question, where the scores appear. The
# steps after that bring `bee=red` back.

# %%
context = Context(model, policy="scan", **POOL)
with stepping(context, WORDS):
    context.feed(ids)
    context.feed([question], lookahead=True)

# %% [markdown]
# ## Why `qk` fails
#
# `qk` does notice the fact: chunk 2 scores higher than its neighbours. But that bump sits on a slope that rises towards
# the recent chunks. The slope comes from RoPE. This head's queries and keys all have one part in common, and RoPE
# rotates that part of a key further from the query's the older the key is. Averaging makes it worse. The common part is
# in every key, so it stays whole in the mean, while the one key that matches the question is divided by the number of
# keys in the chunk.
#
# A policy can ask for the queries and keys with RoPE undone. This is `qk` with that one change:


# %%
class QKWithoutRope(Policy):
    def scores(self, evidence):
        query = evidence.plain_queries(rope=False)[:, -1]  # the last token's: [layers, heads, D]
        keys = evidence.plain_keys(evidence.candidates, rope=False)  # [layers, chunks, tokens, KV heads, D]
        return evidence.spread(evidence.ops.qk_scores(query, keys.mean(axis=2).swapaxes(0, 1)))


# %% [markdown]
# **Predict.** What is left of the slope?

# %% tags=["answer"]
said, context = ask(QKWithoutRope())
assert said == "red" and max(context.scores, key=context.scores.get) == 2
draw_scores({"qk": results["qk"][1], "without RoPE": context})

# %% [markdown] tags=["answer"]
# Nothing is left, and the fact wins.

# %% [markdown]
# So why does the built-in `qk` keep RoPE? There are three reasons.
#
# 1. It is the policy of [the original KVFlash](../../docs/original.md), the C++ engine that this project follows, and
#    it is here so that an engine can be checked against that definition.
# 2. It was made for Qwen, whose RoPE rotates only a quarter of each head, so that the other three quarters have no
#    slope. The keys in the cache are already rotated, so it can also average them just as they are stored.
# 3. Undoing RoPE removes the slope, but not the averaging. Our chunks have 4 keys, and real ones have 64. The last cell
#    of this lesson tries it on a trained model, where it still misses the fact.
#
# `scan` mends both faults. It rotates the queries to the same distance from every chunk, and it scores every key, so
# that none is averaged away. But it has to read all the keys from the host, which is why reselects are at least `tau`
# generated tokens apart, 64 by default.
#
# ## Many heads: why `scan` takes the eighth power
#
# The first half of this lesson ends here, so this is a good place for a pause.
#
# Our model has one head. A trained
# model has hundreds, and each gives every chunk a *share* of its attention. Only a few of them, the *retrieval heads*,
# look up facts. `scan` does not know which those are, so it must combine all the heads' shares into one score. Here are
# made-up shares of 20 chunks, for the three kinds of head that it meets.


# %%
def heads(count, chunk, share):
    """So many heads that give this share to one chunk, and the rest evenly to the other 19: [count, 20]."""
    return np.tile(np.where(np.arange(20) == chunk, share, (1 - share) / 19), (count, 1))


shares = np.vstack(
    [
        heads(400, chunk=0, share=0.3),  # most heads are diffuse, and lean towards a chunk whatever the question is
        heads(5, chunk=1, share=0.85),  # the retrieval heads point at the answer
        heads(1, chunk=2, share=0.99),  # one stray head is very sure of a wrong chunk
    ]
)
NAMES = ["the chunk that most heads lean to", "the answer", "the stray head's chunk"]

# %% [markdown]
# **Predict.** Which chunk wins if we take the mean of the shares over the heads? Which wins if we take the maximum?

# %% tags=["answer"]
print(f"by the mean:    {NAMES[shares.mean(axis=0).argmax()]}\nby the maximum: {NAMES[shares.max(axis=0).argmax()]}")
assert (shares.mean(axis=0).argmax(), shares.max(axis=0).argmax()) == (0, 2)

# %% [markdown] tags=["answer"]
# Neither finds the answer. In the mean, 400 weak preferences outweigh 5 strong ones. In the maximum, a single head
# decides everything.

# %% [markdown]
# Raising the shares to a power before taking the mean gives everything in between. A power of 1 is the plain mean, and
# a very high power ranks the chunks as the maximum does. At a power of 8, a share of 0.85 counts 4,000 times as much as
# one of 0.3, so the diffuse heads drop out. But a share of 0.99 counts only 3.4 times as much as one of 0.85, so five
# heads that agree still beat one.

# %%
powers = np.geomspace(1, 64, 61)
vote = np.array([(shares**power).mean(axis=0) for power in powers])
assert [int((shares**power).mean(axis=0).argmax()) for power in (1, 2, 4, 8, 16)] == [0, 0, 0, 1, 2]
assert round((0.85 / 0.3) ** 8, -3) == 4000 and round((0.99 / 0.85) ** 8, 1) == 3.4

# %% tags=["plot"]
axes = canvas()
for chunk, style in enumerate(["--", "-", ":"]):
    axes.semilogx(powers, vote[:, chunk] / vote.sum(axis=1), style, label=NAMES[chunk], linewidth=2)
axes.axvline(8, color="0.7", zorder=0)
axes.set_xticks([1, 2, 4, 8, 16, 32, 64], [1, 2, 4, 8, 16, 32, 64])
axes.minorticks_off()
axes.set(
    xlabel="power", ylabel="part of the whole vote", title="Too low a power heeds the crowd, and too high one head"
)
axes.legend(loc="center right", fontsize=9)
show()

# %% [markdown]
# We chose these shares to show both dangers, so they do not prove that 8 is best. No theory gives that number. It is a
# setting in the middle of the range that works, and the last cell shows a trained model's range for one question.
#
# ## Break it: no lookahead
#
# A policy scores the chunks with the question's queries. But the model has to read the question to compute those, and
# reading the question is also what produces the first token of the answer.
#
# **Predict.** We switch the lookahead off, and make up for it with a reselect after every generated token. What does
# the model say first, under `scan`?

# %% tags=["answer"]
said, context = ask("scan", lookahead=False, tau=1)
assert said == "unknown" and 2 not in context.resident_chunks()
list(context.generate(2, stop=[]))
print(said, residency_map(22, context.resident_chunks(), marked=[2]))
assert 2 in context.resident_chunks()

# %% [markdown] tags=["answer"]
# `unknown`. The fact does come back at the next reselect, but the model has already begun its answer without it.

# %% [markdown]
# So `feed(ids, lookahead=True)` reads the end of the prompt twice. The first reading is a *probe*: the engine keeps its
# queries, and rewinds everything else. Then it reselects, and reads the same tokens again with the right chunks in the
# pool. The probe covers up to 256 tokens, and no more than the tail's length. If you know how long the question is,
# `lookahead=N` probes just those `N` tokens.
#
# ## A trained model
#
# If `kvflash demo` has downloaded SmolLM2-135M to your machine, this cell hides a password in 1,600 tokens of a story,
# and asks for it. At the reselect, it prints where each way of scoring ranks the password's chunk. It takes about 15
# seconds.


# %%
class Comparison(Policy):
    def __init__(self, wanted):
        self.wanted, self.ranks = wanted, {}

    def scores(self, evidence):
        every = {"qk": qk.QK().scores(evidence), "qk without RoPE": QKWithoutRope().scores(evidence)}
        for power in (1, 2, 4, 8, 16):
            with patch.object(scan, "SHARPNESS", power):
                every[f"scan, power {power}"] = scan.Scan().scores(evidence)
        for name, scores in every.items():
            self.ranks[name] = 1 + int((scores[evidence.candidates] > scores[self.wanted]).sum())
            print(f"{name:16} ranks it {self.ranks[name]:2} of {len(evidence.candidates)}")
        return every["scan, power 8"]


if real := real_model():
    fact = facts.Fact("The password for the harbour gate is", "What is the password for the harbour gate?", "marmalade")
    paragraphs = facts.story()
    prompt = fact.prompt(real.tokenizer, "\n\n".join([*paragraphs[:3], fact.sentence, *paragraphs[3:18]]))
    (wanted,) = [n for n in range(25) if "marmalade" in real.tokenizer.decode(prompt[64 * n : 64 * n + 64])]

    context = Context(real, pool=512, policy=(policy := Comparison(wanted)), batch=4)  # 2 blocks to compete for
    context.feed(prompt, lookahead=32)
    print("it answers:", reply := real.tokenizer.decode(list(context.generate(5))))
    assert fact.found_in(reply) and policy.ranks["scan, power 8"] == 1
    assert min(policy.ranks[name] for name in ("qk", "qk without RoPE", "scan, power 1")) > 2

# %% [markdown]
# One question is only an illustration. [Recall](../../docs/recall.md) has measurements over many, and shows the kinds
# of question on which even `scan` fails.
#
# ## Exercise
#
# Write `scan`'s vote. First give each chunk the mean, over the heads, of its share to the power of 8. Then raise each
# chunk's score, if need be, to 0.9 of what the first step gave the chunk before it.


# %%
def votes(shares):
    """The share of each head's attention that falls on each chunk, [heads, chunks] -> [chunks]."""
    raise NotImplementedError("write votes")


print(check_votes(votes))

# %% [markdown]
# ## Read next
#
# - [`refimpl/policies/qk.py`](../../refimpl/policies/qk.py) and [`scan.py`](../../refimpl/policies/scan.py), with their
#   arithmetic in [`refimpl/ops/scoring.py`](../../refimpl/ops/scoring.py).
# - `feed` in [`refimpl/context.py`](../../refimpl/context.py): the lookahead.
# - [`refimpl/course/lookup_model.py`](../../refimpl/course/lookup_model.py): how this lesson's model was built.
# - Wu et al., [Retrieval Head Mechanistically Explains Long-Context Factuality](https://arxiv.org/abs/2404.15574),
#   2024: the few heads that look things up.
# - Xiao et al., [InfLLM](https://arxiv.org/abs/2402.04617), 2024: recalling chunks from the host, with all distant
#   tokens at one distance.
# - Li et al., [SnapKV](https://arxiv.org/abs/2404.14469), 2024: letting a prompt's last queries vote on what to keep.
