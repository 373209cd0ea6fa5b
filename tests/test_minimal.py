"""`minimal.py` is the engine in miniature: the same tokens and resident chunks at every step."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scripts import assert_close, random_ids, seeds
from tiny_checkpoints import tiny_model

from refimpl import Context
from refimpl.minimal import MinimalContext


@settings(max_examples=40)
@given(st.sampled_from([3, 4, 8]), st.integers(0, 2), st.integers(1, 2), st.integers(0, 3), st.booleans(), st.data())
def test_the_minimal_context_is_the_engine(chunk, sinks, tail, spare, exact, data):
    model, blocks, tau = tiny_model("llama"), sinks + tail + 2 + spare, data.draw(st.integers(1, 5))
    text = random_ids(blocks * chunk + data.draw(st.integers(1, 30)), data.draw(seeds))
    question = random_ids(data.draw(st.integers(1, tail * chunk)), data.draw(seeds))
    small = MinimalContext(model, blocks, chunk, sinks, tail, exact)
    engine = Context(model, blocks * chunk, None if exact else "qk", "f32", chunk, sinks, tail, tau)

    def compare():
        assume(np.diff(sorted(engine.scores.values())).min(initial=1) > 1e-5)  # or rounding could decide a reselect
        assert (small.tokens, sorted(small.block_of)) == (engine.tokens, engine.resident_chunks())
        assert_close(small.logits, engine.logits)

    for token in text:
        small.feed([token]), engine.feed([token])
        compare()
    small.ask(question), engine.feed(question, lookahead=True)
    compare()

    feed, steps = small.feed, engine.generate(12, stop=[])
    small.feed = lambda ids: (feed(ids), next(steps), compare())
    assert small.generate(12, tau) == engine.tokens[-12:]


@pytest.mark.real_model
def test_it_runs_the_real_model():
    lines = subprocess.check_output([sys.executable, "-m", "refimpl.minimal"], text=True).splitlines()
    assert len(lines) == 2 and "Biscuit" in lines[0]
