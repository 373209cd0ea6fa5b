# %% [markdown]
# # 3. Write a property with an oracle: Pooled is full
#
# Relocation compares the engine with itself, so it cannot see a mistake that both runs make. For that we need a
# *test oracle*: a second source of the right answer. **What is the right answer for a cache that forgets on purpose?**
#
# We use the `Context` of lesson 2, with three tiny models. One has only full attention, one is a *hybrid* that also has
# a recurrent state, and one also has sliding windows. [Each kind](../paging/06_what_is_paged.py) takes its own path
# through the cache. `POOL` has `exact=False`, so they run under the policy `scan`, and evicted chunks are out of sight.

# %%
import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refimpl import Context
from refimpl.course.pictures import canvas, show, show_source
from refimpl.course.plain_cache import masked_logits
from refimpl.course.planted_bugs import planted
from refimpl.course.property_exercises import check_pooled_is_full_property
from refimpl.course.tiny_models import POOL, random_text, two_layer_models

MODELS = two_layer_models()
model, text = MODELS["plain"], random_text(60)
print(list(MODELS), POOL)


def read(context, tokens, lookaheads=()):
    """Feed the tokens one by one, with a lookahead at these positions -> logits [T, V], and the chunks each saw."""
    logits, resident = [], []
    for position, token in enumerate(tokens):
        logits.append(context.feed([token], lookahead=position in lookaheads))
        resident.append(context.resident_chunks())
    return np.array(logits), resident


# %% [markdown]
# ## What a comparison with itself cannot see
#
# We plant a bad bug: when a chunk is recalled from the host, its keys come back but its values do not. The model then
# reads the values of whichever chunk had that block before.
#
# **Predict.** Do two placements still give the same bits?

# %% tags=["answer"]
BUG, LOOKAHEADS = "a recall brings back the keys but not the values", [44, 52]
right, resident = read(Context(model, **POOL), text, LOOKAHEADS)
with planted(BUG):
    one, two = (read(Context(model, **POOL, placement_seed=seed), text, LOOKAHEADS)[0] for seed in (1, 2))
print(f"the placements differ by {np.abs(one - two).max()}, and both are off by {np.abs(one - right).max():.2f}")
assert np.array_equal(one, two) and not np.allclose(one, right, atol=0.01)

# %% [markdown] tags=["answer"]
# They do. Under either placement, the recalled chunk takes over the block of the same evicted chunk, whatever that
# block's number is. Both runs are wrong, and they are wrong alike.

# %% [markdown]
# ## Two oracles
#
# The obvious oracle is the *full cache*, which keeps everything: `Context(model, pool=None)`. Comparing two
# implementations like this is called *differential testing*. For exact mode, the default, that is all the oracle we
# need. But under a policy, once the pool has evicted a chunk, it is *meant* to differ from the full cache.
#
# So we need to say exactly what eviction means: **the absent chunks are masked out of full attention, and nothing else
# changes.** That is easy to compute slowly. `masked_logits` keeps every key and value in a Python list, and for each
# token it skips those of the chunks that were absent. It runs the same model, but it has its own attention, and no
# pool, blocks or copies to the host, so it cannot share a bug in any of those.

# %%
show_source(masked_logits)

# %% [markdown]
# **Predict.** The pool holds 24 tokens, and we read 60. At which positions does the correct engine have the same bits
# as the full cache? And how near is it to `masked_logits`?

# %% tags=["answer"]
full, _ = read(Context(model, **POOL | {"pool": None}), text, LOOKAHEADS)
masked = masked_logits(model, text, resident, chunk=POOL["chunk"])
from_full, from_masked = np.abs(right - full).max(axis=1), np.abs(right - masked).max(axis=1)
print(
    f"the same bits as the full cache at {(from_full == 0).sum()} positions; within {from_masked.max():.0e} of masked"
)
assert (from_full[:24] == 0).all() and (from_full[24:] > 0.001).all() and from_masked.max() < 2e-5

# %% tags=["answer", "plot"]
with planted(BUG):
    buggy, seen = read(Context(model, **POOL), text, LOOKAHEADS)
axes = canvas(3.6)
axes.plot(from_full, "o", markersize=4, label="correct engine against the full cache")
axes.plot(from_masked, "s", markersize=4, label="correct engine against masked_logits")
axes.plot(np.abs(buggy - masked_logits(model, text, seen, 4)).max(axis=1), "x", label="the bug against masked_logits")
axes.axhline(2e-4, color="0.5", linestyle=":", label="our tolerance")
axes.set_yscale("symlog", linthresh=1e-7, linscale=0.5)
axes.set(xlabel="position", ylabel="largest difference in a logit", ylim=(-3e-8, 30))
axes.legend(loc="upper left", fontsize=9)
show()

# %% [markdown] tags=["answer"]
# It has the full cache's bits at the first 24 positions, and is far from them afterwards. It stays within rounding of
# `masked_logits` throughout. The engine with the bug does so only until its first recall, and is then off by thousands
# of times as much.

# %% [markdown]
# Choose a tolerance from such a measurement: well above the rounding, and well below any real mistake. We use `2e-4`,
# for keys and values in `f32`. Where the very same arithmetic should be done, use none at all.
#
# ## Break it: a comparison that NaN passes
#
# A kernel that reads memory which was never written often returns NaN. Here are four ways to compare, each of which
# is found in real test suites.
#
# **Predict.** Which of them accept logits that are all NaN?

# %% tags=["answer"]
got = np.full_like(right, np.nan)
accepts = {
    "no difference is above the tolerance": not (np.abs(got - right) > 2e-4).any(),
    "every difference is within the tolerance": bool((np.abs(got - right) <= 2e-4).all()),
    "np.allclose": np.allclose(got, right, rtol=0, atol=2e-4),
    "np.testing.assert_array_equal, against a second such run": np.testing.assert_array_equal(got, got.copy()) is None,
}
print(*(name for name, accepted in accepts.items() if accepted), sep="\n")
assert list(accepts.values()) == [True, False, False, True]

# %% [markdown] tags=["answer"]
# The first and the last. Every comparison with NaN is false, so "not above" is not the same as "within". And
# `np.testing`'s functions count two NaNs as equal, which matters when both runs have the bug. `np.allclose` and
# `np.array_equal` both reject NaN.

# %% [markdown]
# ## Exercise
#
# **Pooled is full** has two halves:
#
# 1. At the first `pool` positions, before anything is evicted, the logits have the same bits as the full cache's.
# 2. At every position, they are within `2e-4` of `masked_logits`.
#
# Write it as one property, with its strategy. `read` and `pools` are there to be used. Leave `kv` at its default,
# `f32`, and give the full cache the same settings as the pool, apart from `pool=None`. Your test must pass on the
# engine as it is, and fail under each of six planted bugs. Every path through the cache that your cases never take is a
# place where one can hide.

# %%
seeded = settings(max_examples=30, derandomize=True, phases=[Phase.generate], database=None, deadline=None)


@st.composite
def pools(draw):
    chunk, sinks, tail = draw(st.integers(2, 4)), draw(st.integers(0, 1)), draw(st.integers(1, 2))
    blocks = sinks + tail + draw(st.integers(2, 3))
    return {"pool": blocks * chunk, "chunk": chunk, "sinks": sinks, "tail": tail, "policy": "scan"}


@st.composite
def cases(draw):
    options = draw(pools())  # and what else?
    return options


@seeded
@given(cases())
def test_pooled_is_full(case):
    raise NotImplementedError("write cases and test_pooled_is_full")


print(check_pooled_is_full_property(test_pooled_is_full))

# %% [markdown]
# ## Read next
#
# - [`tests/oracles.py`](../../tests/oracles.py): the project's oracles. They go one step further than yours, and work
#   out for themselves which chunks should be resident.
# - [`tests/test_state_machine.py`](../../tests/test_state_machine.py): the same comparison after every step of a random
#   mix of feeding, generating, pinning, saving and loading.
# - [Testing](../../docs/testing.md): each planted bug of the project, and the test that catches it.
# - McKeeman, *Differential Testing for Software*, Digital Technical Journal, 1998.
# - Barr et al., [The Oracle Problem in Software Testing](https://doi.org/10.1109/TSE.2014.2372785), 2015.
