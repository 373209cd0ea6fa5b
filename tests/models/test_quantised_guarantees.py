"""The guarantees of tests/test_guarantees.py again, with weights that stay quantised.

Those that promise the same bits hold on either path. Those that promise float32's rounding hold on the exact one.
"""

from functools import cache

import pytest
import test_guarantees as guarantees
from gguf_tools import QUANTISED, golden
from scripts import EVENTFUL, assert_close, play

from refimpl import Context, load_model

pytestmark = pytest.mark.slow

SAME_BITS = [
    "test_round_trip",
    "test_relocation",
    "test_pooled_has_the_bits_of_full_until_the_first_eviction",
    "test_bound",
    "test_resume",
    "test_a_rewind_leaves_no_trace",
    "test_a_reset_context_is_a_new_one",
]
WITHIN_ROUNDING = [
    "test_pooled_is_full_with_the_absent_chunks_masked",
    "test_narrow_formats_stay_near_the_masked_float64_answer",
    "test_schedule",
    "test_batches_shorter_and_longer_than_the_window_match_one_pass",
]
globals().update({name: getattr(guarantees, name) for name in SAME_BITS + WITHIN_ROUNDING})

loaded = cache(load_model)


@pytest.fixture(params=QUANTISED)
def model(request, device, monkeypatch):
    if request.node.callspec.params.get("kv") == "tq3_0":
        pytest.skip("the heads of these files are too small for tq3_0")
    path = golden(request.param)
    monkeypatch.setattr(guarantees, "on_cpu", lambda model: loaded(path, widen=True))  # the oracle, dequantised
    return loaded(path, device, round_activations=request.node.originalname in SAME_BITS)


@pytest.mark.parametrize("name", QUANTISED)
def test_exact_mode_with_the_cpus_kernels(name):
    (pool, script), model = EVENTFUL, loaded(golden(name), round_activations=False)
    exact, full = Context(model, exact=True, gate=None, **pool), Context(model, **pool | {"pool": None})
    assert_close(play(exact, script), play(full, script))
    assert exact.tokens == full.tokens and exact.stats.page_outs
