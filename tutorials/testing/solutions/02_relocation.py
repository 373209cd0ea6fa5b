"""A solution to the exercise of testing lesson 2."""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refimpl import Context
from refimpl.course.property_exercises import check_relocation_property
from refimpl.course.tiny_models import random_text, tiny_model

model = tiny_model("llama")
seeded = settings(max_examples=30, derandomize=True, phases=[Phase.generate], database=None, deadline=None)


@st.composite
def pools(draw):
    chunk, sinks, tail = draw(st.integers(2, 4)), draw(st.integers(0, 1)), draw(st.integers(1, 2))
    blocks = sinks + tail + draw(st.integers(2, 3))
    return {"pool": blocks * chunk, "chunk": chunk, "sinks": sinks, "tail": tail}


@st.composite
def cases(draw):
    options = draw(pools())
    options["kv"] = draw(st.sampled_from(["f32", "f16", "q8_0", "q4_0"]))
    options["batch"] = draw(st.integers(1, 3))
    options["policy"] = draw(st.sampled_from(["scan", "qk"]))
    lengths = [options["pool"] + draw(st.integers(1, 20)), *draw(st.lists(st.integers(1, 6), min_size=3, max_size=5))]
    return options, [random_text(length, seed=draw(st.integers(0, 99))) for length in lengths]


@seeded
@given(cases(), st.integers(0, 999))
def test_relocation(case, placement_seed):
    options, pieces = case
    plain, shuffled = Context(model, **options), Context(model, **options, placement_seed=placement_seed)
    for piece in pieces:
        one, two = (context.feed(piece, lookahead=True, all_logits=True) for context in (plain, shuffled))
        assert np.array_equal(one, two)


print(check_relocation_property(test_relocation))
