# %% [markdown]
# # 10. Speculation on the pool
#
# A pass over several tokens costs little more than a pass over one. So a *proposer* guesses the next few, and the
# model checks them all at once. **Can wrong guesses change the text, or what is in the pool?**
#
# The model is a tiny hybrid Qwen with random weights, and chunks are 8 tokens here, to leave room for guesses. Our
# proposer cheats: it has seen the text to come. It tells the truth at the start and the end, and lies in the middle.

# %%
import numpy as np

from refimpl import Context
from refimpl.course.exercises import check_guesses_allowed
from refimpl.course.pictures import canvas, show
from refimpl.course.tiny_models import VOCAB, random_text, tiny_model
from refimpl.decoding.gates import EmaGate
from refimpl.paging.page_table import PageTable

model, SETTINGS = tiny_model("qwen3_5"), {"pool": 48, "chunk": 8, "tail": 2, "tau": 32}
LIES = range(110, 210)


def write(**options):
    context = Context(model, **SETTINGS, **options)
    context.feed(random_text(64), lookahead=True)
    list(context.generate(256))
    return context


plain = write()


class Cheat:
    def propose(self, context, seed, n):
        """Guesses at the n tokens after `seed`, which is certain and is about to be run."""
        truth = plain.tokens[len(context) + 1 :][:n]
        return [(token + 1) % VOCAB for token in truth] if len(context) in LIES else truth


# %% [markdown]
# **Predict.** With this proposer, is the text the same? Is the number of page-outs?

# %%
guessed = write(proposer=Cheat(), gate=None)
print(f"{guessed.stats.accepted} of {guessed.stats.guesses} guesses were right")
assert guessed.tokens == plain.tokens and guessed.resident_chunks() == plain.resident_chunks()
assert guessed.stats.page_outs == plain.stats.page_outs > 0

# %% [markdown]
# Both are. The sampler picks each token just as before, and a right guess only means that the logits after it are
# there already. A wrong guess leaves a row behind, which the position rule hides. Recurrent state is computed again
# from the right guesses alone.
#
# ## Break it: let a guess open a chunk
#
# One thing cannot be hidden by position. Here is a full pool with 22 tokens in it, on integers alone.
#
# **Predict.** We append a token and three guesses. All three are wrong, so we set the length back. What has changed?

# %%
table = PageTable(blocks=6, chunk=4, sinks=1, tail=2)
table.append(22)
print(*table.append(1 + 3), sep="\n")
table.length = 23
assert 1 not in table.resident()

# %% [markdown]
# The guesses opened chunk 6, and that evicted chunk 1. Position 23 should still see it, and now it does not,
# so the text depends on what was guessed. Our cure is plain: guesses stop at the end of the chunk, and before the
# next reselect.
#
# ## The gate
#
# Wrong guesses are harmless, but not free. A *gate* times the rounds, and stops guessing while they are slower than
# plain steps. To make this cell repeatable it gets a make-believe clock: a pass costs 1, and each further token in it
# 0.1.
#
# **Predict.** The lies begin at position 110. Once the gate has closed, nothing is guessed. How can it find out that
# they have ended?


# %%
def timed(gated):
    passes, forward = [], model.forward  # (position, tokens, cost)

    def counting(ids, cache):
        passes.append((int(cache.positions[0]), len(ids), 1 + 0.1 * (len(ids) - 1)))
        return forward(ids, cache)

    model.forward = counting
    gate = EmaGate(clock=lambda: sum(cost for _, _, cost in passes)) if gated else None
    assert write(proposer=Cheat(), gate=gate).tokens == plain.tokens
    del model.forward
    return np.array([each for each in passes if each[0] >= 64])


runs = {"no gate": timed(gated=False), "gate": timed(gated=True)}
in_lies = {name: run[np.isin(run[:, 0], LIES)] for name, run in runs.items()}
for name, run in runs.items():
    print(f"{name:8} costs {run[:, 2].sum():.0f} in all, and {in_lies[name][:, 2].sum():.0f} for {len(LIES)} lies")
assert in_lies["gate"][:, 2].sum() < 1.1 * len(LIES) < 1.3 * len(LIES) < in_lies["no gate"][:, 2].sum()
pauses = np.diff(runs["gate"][runs["gate"][:, 1] > 1, 0]) - 1
assert (pauses[pauses > 8] // 32).tolist() == [1, 2]
assert all(run[:, 2].sum() < 256 for run in runs.values())

panels = canvas(3.8, rows=2, sharex=True)
for axes, (name, run) in zip(panels, runs.items(), strict=True):
    axes.axvspan(LIES.start, LIES.stop, color="#fde3e1")
    axes.bar(run[:, 0], run[:, 1], width=1)
    axes.set_ylabel(name)
panels[0].set_title("Tokens in each pass (pink: the proposer lies)")
panels[1].set_xlabel("position")
show()

# %% [markdown]
# It closes after a few rounds, as it goes by a moving mean, and then it just tries again: after 32 tokens, then after
# 64, and so on. Through the lies, that holds the loss to under 10%, where it was over 30%. The price is that it
# notices their end late.
#
# ## Exercise
#
# How many guesses may follow the token at `position`? None may lie in the next chunk. And `countdown` tokens, this
# one among them, are left before the next reselect. The checker listens to what the real engine asks of a proposer.


# %%
def guesses_allowed(position, chunk, countdown):
    raise NotImplementedError("write guesses_allowed")


print(check_guesses_allowed(guesses_allowed))
