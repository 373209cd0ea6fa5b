# %% [markdown]
# # 7. Choosing what to keep
#
# The answer to a question may be in a chunk that left the pool long ago. **How can we tell which chunk, without
# attending to them all at every step?**
#
# Random weights look nothing up, so this model is built by hand (`refimpl/course/lookup_model.py`). It has one head.
# Asked `bee?`, it attends to a token like `bee=red` and says `red`, or else `unknown`. Like many real heads, it also
# leans towards recent tokens. The pool has 6 blocks, and with a tail of 1, three of them are open to competition.

# %%
import numpy as np

from refimpl import Context, Policy
from refimpl.bench import facts
from refimpl.course.exercises import check_votes
from refimpl.course.lookup_model import POOL, WORDS, lookup_model, story
from refimpl.course.optional import real_model
from refimpl.course.pictures import HOST, MARKED, RESIDENT, canvas, show
from refimpl.display import residency_map

model, (ids, question, answer, position) = lookup_model(), story(length=82)
print({place: WORDS[id_] for place, id_ in enumerate(ids) if "=" in WORDS[id_]}, WORDS[question])
assert (WORDS[ids[position]], position // 4) == ("bee=red", 2)


def ask(policy, lookahead=True, **settings):
    context = Context(model, policy=policy, drafter=model if policy == "drafter" else None, **POOL | settings)
    context.feed(ids)
    return WORDS[context.feed([question], lookahead=lookahead).argmax()], context


assert ask("lru", pool=None)[0] == "red"

# %% [markdown]
# With the full cache it says `red`. The fact is in chunk 2. A *policy* gives each chunk a score, and there are four:
#
# - **`lru`** gives none, so the newest chunks stay.
# - **`qk`** keeps each chunk's mean key, and scores its cosine with the latest query. It is cheap.
# - **`drafter`** has a small second model read the same text, and scores where *its* last queries attend, without
#   RoPE. Here the model is its own drafter.
# - **`scan`** lets the last queries attend to every key, as if all chunks were equally far away.
#
# **Predict.** Which of them answer `red`?

# %%
results = {policy: ask(policy) for policy in ("lru", "qk", "drafter", "scan")}
for policy, (said, context) in results.items():
    print(f"{policy:8} {residency_map(21, context.resident_chunks(), marked=[2])}  {said}")
assert [policy for policy, (said, _) in results.items() if said == "red"] == ["drafter", "scan"]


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
# In the maps, `#` is resident and `.` is on the host, and the fact is `F` or `f`.
#
# The drafter's scores are smoothed over 13 tokens, so the fact's neighbours rise with it. `scan` hands 0.9 of a score
# on to the next chunk, as an answer often runs on.
#
# ## What RoPE does to `qk`
#
# `qk` does see the fact: chunk 2 stands above its neighbours. But that bump sits on a slope. Queries and keys have a
# part in common, and RoPE turns that part further apart with distance. In a chunk's mean the common part stays whole,
# while the one token that matches is diluted: by 4 here, and by 64 in earnest.
#
# **Predict.** What is left of the slope if we undo RoPE first?


# %%
class QKWithoutRope(Policy):
    def scores(self, evidence):
        query = evidence.plain_queries(rope=False)[0, -1, 0]  # the one layer, the last query, the one head
        means = evidence.plain_keys(evidence.candidates, rope=False)[0, :, :, 0].mean(axis=1)  # [chunks, D]
        return evidence.spread(means @ query / np.linalg.norm(means, axis=1) / np.linalg.norm(query))


said, context = ask(QKWithoutRope())
assert said == "red" and max(context.scores, key=context.scores.get) == 2
draw_scores({"qk": results["qk"][1], "without RoPE": context})

# %% [markdown]
# Nothing, and the fact wins. `scan` removes the slope in another way, by turning the queries to the same distance
# from every chunk, and it reads every key so that none is diluted. That costs more, so reselects are at least `tau`
# generated tokens apart, 64 by default.
#
# ## Break it: no lookahead
#
# A policy needs the question's queries to score with. But to get those, the model must read the question, and by then
# it is too late: the first token of the answer has been worked out without the fact.
#
# **Predict.** Without lookahead, and with a reselect after every token, what does `scan` say first?

# %%
said, context = ask("scan", lookahead=False, tau=1)
assert said == "unknown" and 2 not in context.resident_chunks()
list(context.generate(2, stop=[]))
print(said, residency_map(22, context.resident_chunks(), marked=[2]))
assert 2 in context.resident_chunks()

# %% [markdown]
# `unknown`. The fact does come back, a token too late. So `feed(ids, lookahead=True)` reads the end of the prompt
# twice: once as a probe, of which it keeps only the queries, and after the reselect again for real.
#
# ## A real model
#
# With the real SmolLM2-135M, if it is on your machine, `qk` fails in the same way. This takes about 20 seconds.

# %%
if real := real_model():
    fact = facts.Fact("The password for the harbour gate is", "What is the password for the harbour gate?", "marmalade")
    paragraphs = facts.story()
    prompt = fact.prompt(real.tokenizer, "\n\n".join([*paragraphs[:3], fact.sentence, *paragraphs[3:18]]))
    for policy in ("qk", "scan"):
        context = Context(real, pool=512, policy=policy, batch=4)
        context.feed(prompt, lookahead=True)
        kept = residency_map(-(-len(prompt) // 64), context.resident_chunks())
        reply = real.tokenizer.decode(list(context.generate(5)))
        print(f"{policy:5} {kept} {reply!r}")
        assert fact.found_in(reply) == (policy == "scan")

# %% [markdown]
# ## Exercise
#
# A real model has hundreds of heads. Most spread their attention thinly, and a few point at the answer. Write
# `scan`'s vote: a chunk gets the mean, over heads, of its share to the power of 8. Then it gets at least 0.9 of what
# that gave the chunk before it.


# %%
def votes(shares):
    """The share of each head's attention that falls on each chunk, [heads, chunks] -> [chunks]."""
    raise NotImplementedError("write votes")


print(check_votes(votes))
