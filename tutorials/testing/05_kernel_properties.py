# %% [markdown]
# # 5. Properties of a kernel
#
# A *kernel* is a function that runs on a GPU, in many threads at once. It checks no bounds and raises no errors, and
# its rounding differs from NumPy's. The usual test gives it one random input of a round size.
#
# **Which bugs get past that test, and what would catch them?**
#
# You need not have taken [the part on kernels](../kernels/05_attention.py), as we treat ours as a black box. It is a
# real `@cuda.jit` kernel, which the first cell has Numba's simulator run on the CPU. In a notebook, restart Python
# first.
#
# It computes attention for one query. A token's *score* is the dot product of the query and its key, and the result is
# the mean of the values, weighted by `exp(score)`. The keys and values lie in a pool, in chunks of 4 tokens, and
# `blocks` says which block holds each chunk. `attention_with(bug)` gives that kernel with a planted bug, or with none.

# %%
import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

from functools import partial

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refimpl.course.pictures import HOST, RESIDENT, canvas, show, tiles
from refimpl.course.planted_kernels import HINTS, attention_with, check_kernel_property
from refimpl.course.property_exercises import failure_of


def text_of(length, seed):
    """A query [2], and each token's key and value [length, 2]."""
    rng = np.random.default_rng(seed)
    return rng.standard_normal(2, np.float32), *rng.standard_normal((2, length, 2), np.float32)


def paged(k, v, placement=None, hidden=0.0):
    """Lay a text out in a pool -> keys, values, blocks and length. A seed for `placement` shuffles the blocks."""
    count, positions = -(-len(k) // 4), np.arange(len(k))
    blocks = np.arange(count) if placement is None else np.random.default_rng(placement).permutation(count)
    keys, values = np.full((2, count, 4, 2), hidden, np.float32)  # what a slot holds if no token is in it
    keys[blocks[positions // 4], positions % 4], values[blocks[positions // 4], positions % 4] = k, v
    return keys, values, blocks, len(k)


def oracle(q, k, v):
    """The definition, in float64. It knows nothing of pools."""
    scores = k.astype(float) @ q
    weights = np.exp(scores - scores.max())
    return weights @ v / weights.sum()


def usual_test(attend):
    q, k, v = text_of(16, seed=0)
    assert np.allclose(attend(q, *paged(k, v)), oracle(q, k, v), rtol=0, atol=1e-4)


def bugs_caught_by(test):
    assert failure_of(partial(test, attention_with(None))) is None, "a test must pass on the correct kernel"
    return [bug for bug in HINTS if failure_of(partial(test, attention_with(bug)))]


print(*HINTS, sep="\n")

# %% [markdown]
# ## Break it: one random input
#
# **Predict.** `usual_test` compares with a sound oracle, on 16 random tokens. How many of those seven bugs does it
# catch?

# %% tags=["answer"]
caught = {"one random input": bugs_caught_by(usual_test)}
print(caught)
assert caught["one random input"] == ["old sums do not shrink"]

# %% [markdown] tags=["answer"]
# One. The numbers were random, but nothing else was. The blocks were in order, the last chunk was full, the text was
# short, and the scores were near 0. A kernel's bugs are at the edges of its loops and of float32, and random numbers do
# not go there by themselves.

# %% [markdown]
# ## Properties that need no oracle
#
# Each of these follows from what attention means, and aims at one of those edges.
#
# - **A mean of equal values is that value,** whatever the scores are.
# - **Hidden slots do not matter,** even if they hold NaN. Filling unused memory so is called *poisoning* it.
# - **Adding one number to all the scores changes nothing** but the rounding. We add it by way of a key's first element.
# - **The placement changes no bit.**
#
# Hypothesis fills the arguments that `@given` names, and we pass the kernel ourselves.

# %%
seeded = settings(max_examples=20, derandomize=True, phases=[Phase.generate], database=None, deadline=None)
texts = st.builds(text_of, length=st.integers(1, 14), seed=st.integers(0, 99))


@seeded
@given(text=texts)
def equal_values(attend, text):
    q, k, v = text
    assert np.allclose(attend(q, *paged(k, np.full_like(v, 3))), 3, rtol=0, atol=1e-4)


@seeded
@given(text=texts)
def poisoned_slots(attend, text):
    q, k, v = text
    assert np.array_equal(attend(q, *paged(k, v)), attend(q, *paged(k, v, hidden=np.nan)))


@seeded
@given(text=texts, shift=st.sampled_from([-120, 120]))
def shifted_scores(attend, text, shift):
    q, k, v = text
    q[0] = 1
    shifted = k + np.float32([shift, 0])
    assert np.allclose(attend(q, *paged(k, v)), attend(q, *paged(shifted, v)), rtol=0, atol=1e-4)


@seeded
@given(text=texts, placement=st.integers(0, 99))
def any_placement(attend, text, placement):
    q, k, v = text
    assert np.array_equal(attend(q, *paged(k, v)), attend(q, *paged(k, v, placement)))


# %% [markdown]
# **Predict.** Two of the seven bugs get past all four properties. Which?

# %% tags=["answer"]
for test in (equal_values, poisoned_slots, shifted_scores, any_placement):
    caught[test.__name__.replace("_", " ")] = bugs_caught_by(test)
missed = [bug for bug in HINTS if not any(bug in bugs for bugs in list(caught.values())[1:])]
print(missed)
assert missed == ["old sums do not shrink", "it stops after 8 chunks"]

# %% tags=["answer", "plot"]
axes = canvas(3.6)
rows = [[("caught", RESIDENT) if bug in bugs else ("", HOST) for bugs in caught.values()] for bug in HINTS]
tiles(axes, rows, list(HINTS))
axes.set_xticks(range(len(caught)), list(caught), size=9)
axes.set_title("Which test catches which bug")
show()

# %% [markdown] tags=["answer"]
# A kernel whose sums do not shrink gives the wrong weights, but the same wrong weights every time, so only the oracle
# sees it. And no claim can catch a kernel that stops after 8 chunks, while the strategy stops at 14 tokens. Read a
# kernel for its constants, such as the size of a tile, and draw sizes on both sides of each.

# %% [markdown]
# ## Exercise
#
# Write one property that catches all seven. Put the edges into the strategy, and then two claims are enough: the result
# is within `1e-4` of the oracle's, and it has the same bits under another placement.
#
# Hypothesis favours small numbers, and has only 20 examples here. `st.sampled_from` and `|` let you name the sizes that
# matter.


# %%
@st.composite
def cases(draw):
    q, k, v = draw(texts)  # and what else?
    return q, k, v


@seeded
@given(case=cases())
def test_attention(attend, case):
    raise NotImplementedError("write cases and test_attention")


print(check_kernel_property(test_attention))

# %% [markdown]
# ## Read next
#
# - [`planted_kernels.py`](../../refimpl/course/planted_kernels.py): the kernel, and its bugs.
# - [`refimpl/conformance/strategies.py`](../../refimpl/conformance/strategies.py): the project's strategies for
#   kernels.
# - [Copies, shared memory and warps](../kernels/02_cooperation.py): data races, which no comparison of results can be
#   relied on to find.
# - Chen et al., [Metamorphic Testing: A Review of Challenges and Opportunities](https://doi.org/10.1145/3143561), 2018.
