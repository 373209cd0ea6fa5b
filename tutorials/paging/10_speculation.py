# %% [markdown]
# # 10. Speculation on the pool
#
# Most of the time of a decoding step goes into reading the model's weights, and those are read once however many tokens
# the pass has. So a pass over several tokens costs little more than a pass over one. *Speculative decoding* makes use
# of that. Something cheap, which we call the *proposer* and which is often a small *draft model*, guesses the next few
# tokens. The real model then *verifies* them all in one pass, and keeps those up to the first wrong one.
#
# But verifying a guess writes its keys and values into the pool. **Can wrong guesses change the text, or what is in the
# pool?**
#
# The model is a tiny hybrid Qwen with random weights, and chunks are 8 tokens here, to leave room for guesses. We first
# generate a text with no speculation. Our proposer then cheats, by reading ahead in that text. It guesses right at the
# start and at the end, and guesses wrong on purpose in the middle. We name the policy `scan`, as that is the harder
# case: what is resident then decides the text.

# %%
import numpy as np

from refimpl import Context
from refimpl.course.exercises import check_guesses_allowed
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import VOCAB, random_text, tiny_model
from refimpl.decoding.gates import EmaGate
from refimpl.paging.page_table import PageTable

model, SETTINGS = tiny_model("qwen3_5"), {"pool": 48, "chunk": 8, "tail": 2, "tau": 32, "policy": "scan"}
WRONG = range(110, 210)  # the positions at which the proposer guesses wrong


def write(**options):
    context = Context(model, **SETTINGS, **options)
    context.feed(random_text(64), lookahead=True)
    list(context.generate(256))
    return context


plain = write()


class Cheat:
    def propose(self, context, root, n):
        """Guesses at the n tokens after `root`, the token that has just been chosen and is about to be run."""
        truth = plain.tokens[len(context) + 1 :][:n]
        return [(token + 1) % VOCAB for token in truth] if len(context) in WRONG else truth


# %% [markdown]
# **Predict.** With this proposer, is the text the same as before? Is the number of evictions?

# %% tags=["answer"]
guessed = write(proposer=Cheat(), gate=None)
print(f"{guessed.stats.accepted} of {guessed.stats.guesses} guesses were right")
assert guessed.tokens == plain.tokens and guessed.resident_chunks() == plain.resident_chunks()
assert guessed.stats.page_outs == plain.stats.page_outs > 0

# %% [markdown] tags=["answer"]
# Both are the same. The engine still chooses every token itself, from its own logits. When its choice equals the guess,
# the guess is *accepted*, and the logits after it have been computed already, which saves a pass. When it differs, the
# remaining guesses are *rejected*. Their rows stay in the pool, but they lie in the future, so lesson 3's rule hides
# them until they are overwritten. A recurrent state cannot be hidden (lesson 6), so it is computed again from the
# accepted tokens alone.

# %% [markdown]
# ## Break it: let a guess open a chunk
#
# One effect of a guess cannot be hidden by a mask. We can show it on a page table alone. This one has 22 tokens in its
# 24 slots.

# %%
table = PageTable(blocks=6, chunk=4, sinks=1, tail=2)
table.append(22)
print(table)

# %% [markdown]
# **Predict.** We append one real token and three guesses. All three are rejected, so we set the length back to 23. What
# is different from having appended only the real token?

# %% tags=["answer"]
print(*table.append(1 + 3), sep="\n")
table.length = 23
assert 1 not in table.resident()

# %% [markdown] tags=["answer"]
# The guesses reached position 24 and opened chunk 6, which evicted chunk 1. Positions 22 and 23 should still have seen
# chunk 1, and now they cannot. So the text would depend on what was guessed.

# %% [markdown]
# Our cure is simple: guesses stop at the end of the current chunk, and before the next reselect. Those are the only two
# moments at which generating changes what is resident.
#
# ## When guessing does not pay
#
# Wrong guesses do no harm, but they waste time. So a *gate* times each *round* of guessing and verifying, and switches
# speculation off while the rounds are slower than plain steps would be. To make this cell repeatable, we give the gate
# a made-up clock, on which a pass costs 1, and each further token in the pass costs 0.1.


# %%
def timed(gated):
    """Generate the text again -> the position, the number of tokens and the cost of each pass."""
    passes, forward = [], model.forward

    def counting(ids, cache):
        passes.append((int(cache.positions[0]), len(ids), 1 + 0.1 * (len(ids) - 1)))
        return forward(ids, cache)

    model.forward = counting
    gate = EmaGate(clock=lambda: sum(cost for _, _, cost in passes)) if gated else None
    assert write(proposer=Cheat(), gate=gate).tokens == plain.tokens
    del model.forward
    return np.array([each for each in passes if each[0] >= 64])


# %% [markdown]
# **Predict.** The wrong guesses begin at position 110, and the gate soon closes. After that nothing is guessed, so
# there is nothing to time. How can the gate find out that the guesses have become good again?

# %% tags=["answer"]
runs = {"no gate": timed(gated=False), "gate": timed(gated=True)}
while_wrong = {name: run[np.isin(run[:, 0], WRONG), 2].sum() for name, run in runs.items()}
for name, run in runs.items():
    print(f"{name:8} costs {run[:, 2].sum():.0f} for 256 tokens, and {while_wrong[name]:.0f} for the 100 in the middle")
assert while_wrong["gate"] < 110 and while_wrong["no gate"] > 130
pauses = np.diff(runs["gate"][runs["gate"][:, 1] > 1, 0]) - 1
assert (pauses[pauses > 8] // 32).tolist() == [1, 2]
assert all(run[:, 2].sum() < 256 for run in runs.values())

# %% tags=["answer", "plot"]
panels = canvas(3.8, rows=2, sharex=True)
for axes, (name, run) in zip(panels, runs.items(), strict=True):
    axes.axvspan(WRONG.start, WRONG.stop, color="#fde3e1")
    axes.bar(run[:, 0], run[:, 1], width=1)
    axes.set_ylabel(name)
panels[0].set_title("Tokens in each pass (pink: the guesses are wrong)")
panels[1].set_xlabel("position")
show()

# %% [markdown] tags=["answer"]
# It has to try. The gate goes by an *exponential moving average* (EMA) of the rounds' speed, so it takes a few bad
# rounds to close. It then opens again after 32 tokens, and after 64 if that fails, and so on, which is known as
# *exponential backoff*. Through the wrong guesses, that holds the loss to under 10%, where it was over 30% with no
# gate. The price is that it notices their end late.

# %% [markdown]
# ## Exercise
#
# The token at `position` is about to be run. How many guesses may follow it in the same pass? There are two limits:
#
# - No guess may lie in the next chunk.
# - Only `countdown` more tokens may be run before the next reselect, and this token is one of them.
#
# The checker compares your number with how many guesses the real engine asks a proposer for.


# %%
def guesses_allowed(position, chunk, countdown):
    """`chunk` is a chunk's size."""
    raise NotImplementedError("write guesses_allowed")


print(check_guesses_allowed(guesses_allowed))

# %% [markdown]
# ## Read next
#
# - [`refimpl/decoding/speculation/speculator.py`](../../refimpl/decoding/speculation/speculator.py): one round. Then
#   [`verifier.py`](../../refimpl/decoding/speculation/verifier.py) and [`gates.py`](../../refimpl/decoding/gates.py).
# - [Speculative decoding](../../docs/speculation.md): the real proposers, and trees of guesses.
# - Leviathan, Kalman and Matias, [Fast Inference from Transformers via Speculative
#   Decoding](https://arxiv.org/abs/2211.17192), 2022.
# - Miao et al., [SpecInfer](https://arxiv.org/abs/2305.09781), 2023: verifying a tree of guesses in one pass.
