# %% [markdown]
# # 2. Write a property: Relocation
#
# Lesson 1 tested a table of integers. Now we test the whole engine, with a model running on it. Its inputs are a model,
# a text and half a dozen settings, and most of its code runs only when those combine in the right way.
# **How do you write a strategy that gets there?**
#
# We work through one property together, and then you write one of the engine's main guarantees yourself.
#
# ## The engine in a few lines
#
# A `Context` is one text that a model is reading. `feed` gives it tokens. It returns the *logits*, which are the
# model's scores for the next token: after the last token, or with `all_logits` after each.

# %%
import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refimpl import Context
from refimpl.course.pictures import MARKED, canvas, show
from refimpl.course.planted_bugs import planted
from refimpl.course.property_exercises import check_relocation_property, failure_of
from refimpl.course.tiny_models import VOCAB, random_text, tiny_model

model = tiny_model("llama")  # with random weights, which is all that these tests need
context = Context(model, pool=24, chunk=4, sinks=1, tail=2, policy="scan")
logits = context.feed(random_text(60), all_logits=True)
print(f"logits {logits.shape}; chunks {context.resident_chunks()}; {context.stats.page_ins} recalls")
context.feed(random_text(3, seed=1), lookahead=True)
print(f"after a lookahead: chunks {context.resident_chunks()}; {context.stats.page_ins} recalls")

# %% [markdown]
# | Setting | What it means | What is allowed |
# |---|---|---|
# | `chunk` | the tokens in a chunk | 1 or more |
# | `sinks`, `tail` | the protected chunks at the start, and before the newest | from 0, and from 1 |
# | `pool` | the tokens that the pool holds | `chunk` times at least `sinks + tail + 2` |
# | `policy` | what scores the chunks | `"scan"`, `"qk"`, or `"lru"`, which never recalls |
# | `kv` | how keys and values are stored | `"f32"`, `"f16"`, or the quantised `"q8_0"` and `"q4_0"` |
# | `batch` | the chunks that go through the model at once | 1 or more |
# | `placement_seed` | shuffles the order in which blocks are handed out | `None`, or a number from 0 |
#
# We always name a policy, so that attention reads the pool alone. With none, a context is in
# [exact mode](../paging/11_exact_mode.py), and reads the evicted chunks too.
#
# Plain feeding only ever evicts. `lookahead=True` also asks the policy for a reselect, and that is what recalls chunks.
#
# ## A first attempt
#
# The guarantee called **Schedule** says that it does not matter how a text is cut into calls. The sums are then
# grouped differently, so the logits may differ by rounding, and we allow a small tolerance.


# %%
def assert_schedule(options, text, cut):
    whole = Context(model, **options).feed(text, all_logits=True)
    context = Context(model, **options)
    pieces = [context.feed(piece, all_logits=True) for piece in (text[:cut], text[cut:]) if piece]
    assert np.allclose(np.concatenate(pieces), whole, rtol=0, atol=2e-4)


# Thirty examples, the same ones every time, and no shrinking, as we only want to know whether a test fails.
seeded = settings(max_examples=30, derandomize=True, phases=[Phase.generate], database=None, deadline=None)
tried = {"first attempt": [], "second attempt": []}  # the size of the pool and of the text, in each example


@seeded
@given(text=st.lists(st.integers(0, VOCAB - 1), min_size=1), cut=st.integers(0, 100))
def first_attempt(text, cut):
    tried["first attempt"].append((64, len(text)))
    assert_schedule({"pool": 64, "chunk": 8, "tail": 2, "policy": "scan"}, text, cut)


first_attempt()

# %% [markdown]
# It passes, on lists of any length.
#
# **Predict.** In how many of its 30 examples was the text longer than the pool, so that a chunk was evicted?

# %% tags=["answer"]
evicting = sum(length > pool for pool, length in tried["first attempt"])
print(f"{evicting} did. The longest text had {max(length for _, length in tried['first attempt'])} tokens")
assert evicting == 0

# %% [markdown] tags=["answer"]
# In none. Hypothesis favours short lists, so our test of a paged cache never paged. Nothing warned us of that, and
# this is the usual way for a property test to be useless. Always count how often the interesting thing happens.

# %% [markdown]
# ## A strategy that aims
#
# Three changes make a good strategy here.
#
# - **Make the system small.** With chunks of 2 to 4 tokens, a text of 40 overflows the pool several times, and takes
#   milliseconds to run.
# - **Construct valid inputs, and do not filter for them.** The pool's size depends on `chunk`, `sinks` and `tail`, and
#   the text's length should depend on the pool. `@st.composite` lets a strategy `draw` one value after another, so that
#   each can depend on those before it.
# - **Draw what matters.** The length of the text matters, and the tokens in it do not, so one seed stands for them all.


# %%
@st.composite
def pools(draw):
    chunk, sinks, tail = draw(st.integers(2, 4)), draw(st.integers(0, 1)), draw(st.integers(1, 2))
    blocks = sinks + tail + draw(st.integers(2, 3))
    return {"pool": blocks * chunk, "chunk": chunk, "sinks": sinks, "tail": tail, "policy": "scan"}


@st.composite
def cut_texts(draw):
    options = draw(pools())
    length = options["pool"] + draw(st.integers(-2, 20))  # mostly beyond the pool, and sometimes right at its edge
    return options, random_text(length, seed=draw(st.integers(0, 99))), length - draw(st.integers(0, length))


@seeded
@given(cut_texts())
def second_attempt(case):
    options, text, cut = case
    tried["second attempt"].append((options["pool"], len(text)))
    assert_schedule(options, text, cut)


second_attempt()

# %% tags=["plot"]
axes = canvas()
axes.fill_between([0, 70], [0, 70], 70, color="#fde3e1", label="a chunk is evicted")
for (name, sizes), colour, marker in zip(tried.items(), ["0.3", MARKED], "xo", strict=True):
    axes.scatter(*zip(*sizes, strict=True), color=colour, marker=marker, s=20, label=name)
axes.set(xlim=(0, 70), ylim=(0, 70), xlabel="tokens in the pool", ylabel="tokens in the text")
axes.set_title("Where each strategy's 30 examples fall")
axes.legend(loc="upper left")
show()

# %% [markdown]
# ## Break it: plant a bug
#
# The real measure of a test is the bugs that it catches. `planted` puts one into the running engine. In this one, when
# a new chunk takes over an evicted chunk's block, the rows that it has not yet overwritten stay visible.
#
# **Predict.** Both tests assert the very same thing. Which of them fails?

# %% tags=["answer"]
with planted("a reused block's old rows are not masked"):
    caught = {test.__name__: failure_of(test) is not None for test in (first_attempt, second_attempt)}
print(caught)
assert caught == {"first_attempt": False, "second_attempt": True}

# %% [markdown] tags=["answer"]
# Only the second. A property test has two halves, the claim and the strategy, and it is as weak as the weaker of them.

# %% [markdown]
# ## Exercise
#
# **Relocation** says: *which block holds which chunk changes no bit of any logit.* Write it as a property. Give two
# contexts the same settings and the same calls, but different values of `placement_seed`, and compare their logits.
#
# The checker first runs your test on the engine as it is, where it must pass. Then it plants five bugs, one at a time,
# and your test must fail under each. The strategy below is a start, and catches only some of them. Go through the table
# of settings, and ask what else a case should vary. `st.sampled_from([...])` draws one item of a list.
#
# The calls must vary too, and they must cause recalls: once the pool is full, feed several more pieces, each with
# `lookahead=True`.


# %%
@st.composite
def cases(draw):
    options = draw(pools())
    text = random_text(options["pool"] + draw(st.integers(1, 20)), seed=draw(st.integers(0, 99)))
    return options, text


@seeded
@given(cases(), st.integers(0, 999))
def test_relocation(case, placement_seed):
    raise NotImplementedError("write test_relocation")


print(check_relocation_property(test_relocation))

# %% [markdown]
# ## Read next
#
# - [`tests/test_guarantees.py`](../../tests/test_guarantees.py): the project's own `test_relocation`, which also fills
#   the unused slots with NaN. Its strategies are in [`tests/scripts.py`](../../tests/scripts.py).
# - [`refimpl/course/planted_bugs.py`](../../refimpl/course/planted_bugs.py): the bugs, once you have caught them.
# - [Why a row may move](../paging/04_moving_rows.py): how the engine earns this guarantee.
# - Hughes, [How to Specify It!](https://doi.org/10.1007/978-3-030-47147-7_4), 2020: five kinds of property, compared by
#   the planted bugs that they find.
