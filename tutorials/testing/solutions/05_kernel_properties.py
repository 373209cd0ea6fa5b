"""A solution to the exercise of testing lesson 5."""

import os

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"  # before Numba is imported

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refimpl.course.planted_kernels import check_kernel_property

seeded = settings(max_examples=20, derandomize=True, phases=[Phase.generate], database=None, deadline=None)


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
    scores = k.astype(float) @ q
    weights = np.exp(scores - scores.max())
    return weights @ v / weights.sum()


@st.composite
def cases(draw):
    q, k, v = text_of(draw(st.sampled_from([37, 14, 1, 8, 33])), draw(st.integers(0, 99)))
    q[0] = 1
    k[:, 0] += draw(st.sampled_from([0, -120, 120]))
    return q, k, v, draw(st.integers(0, 99))


@seeded
@given(case=cases())
def test_attention(attend, case):
    q, k, v, placement = case
    result = attend(q, *paged(k, v, placement, hidden=np.nan))
    assert np.allclose(result, oracle(q, k, v), rtol=0, atol=1e-4)
    assert np.array_equal(result, attend(q, *paged(k, v)))


print(check_kernel_property(test_attention))
