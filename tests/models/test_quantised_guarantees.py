"""The guarantees of tests/test_guarantees.py again, with weights that stay quantised.

Those that promise the same bits hold on either path. Those that promise float32's rounding hold unrounded.
"""

from functools import cache

import pytest
import test_guarantees as guarantees
from gguf_tools import QUANTISED, golden
from scripts import FORMATS
from searching import Subjects

from refimpl import load_model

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
    "test_exact_is_the_full_cache",
    "test_batches_shorter_and_longer_than_the_window_match_one_pass",
]
globals().update({name: getattr(guarantees, name) for name in SAME_BITS + WITHIN_ROUNDING})

loaded = cache(load_model)


def quantised(name, device, request, monkeypatch):
    model = loaded(golden(name), device, round_activations=request.node.originalname in SAME_BITS)
    monkeypatch.setattr(guarantees, "on_cpu", lambda model: loaded(golden(name), widen=True))  # the oracle, dequantised
    return model


@pytest.fixture(params=QUANTISED)
def model(request, device, monkeypatch):
    if request.node.callspec.params.get("kv") == "tq3_0":
        pytest.skip("the heads of these files are too small for tq3_0")
    return quantised(request.param, device, request, monkeypatch)


@pytest.fixture
def subjects(model):
    return Subjects([model.name], lambda name, kv: model, FORMATS, share=0.04)
