"""A solution to the exercise of testing lesson 3."""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refimpl import Context
from refimpl.course.plain_cache import masked_logits
from refimpl.course.property_exercises import check_pooled_is_full_property
from refimpl.course.tiny_models import random_text, two_layer_models

MODELS = two_layer_models()
seeded = settings(max_examples=30, derandomize=True, phases=[Phase.generate], database=None, deadline=None)


@st.composite
def pools(draw):
    chunk, sinks, tail = draw(st.integers(2, 4)), draw(st.integers(0, 1)), draw(st.integers(1, 2))
    blocks = sinks + tail + draw(st.integers(2, 3))
    return {"pool": blocks * chunk, "chunk": chunk, "sinks": sinks, "tail": tail, "policy": "scan"}


def read(context, tokens, lookaheads=()):
    logits, resident = [], []
    for position, token in enumerate(tokens):
        logits.append(context.feed([token], lookahead=position in lookaheads))
        resident.append(context.resident_chunks())
    return np.array(logits), resident


@st.composite
def cases(draw):
    options = draw(pools())
    length = options["pool"] + draw(st.integers(4, 16))
    lookaheads = draw(st.lists(st.integers(options["pool"] + 1, length - 1), min_size=1, max_size=4))
    return draw(st.sampled_from(list(MODELS))), options, random_text(length, draw(st.integers(0, 99))), lookaheads


@seeded
@given(cases())
def test_pooled_is_full(case):
    name, options, text, lookaheads = case
    model, fits = MODELS[name], options["pool"]
    pooled, resident = read(Context(model, **options), text, lookaheads)

    full, _ = read(Context(model, **options | {"pool": None}), text[:fits], lookaheads)
    assert np.array_equal(pooled[:fits], full)
    assert np.allclose(pooled, masked_logits(model, text, resident, options["chunk"]), rtol=0, atol=2e-4)


print(check_pooled_is_full_property(test_pooled_is_full))
