"""The twins in Numba's simulator."""

import inspect
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
from kernel_cases import CASES, QUICK, SLOW, names
from kernel_harness import assert_close, check_case, in_simulator
from kernel_properties import PROPERTIES, tq3_0_has_these_properties_too

from cuda_kernels.cards import CARDS
from refimpl import ops


@pytest.mark.slow
@pytest.mark.parametrize("name", names(QUICK, SLOW))
def test_twin_matches_numpy(simulate, name):
    """The written-out cases. The quick tests draw theirs, in test_kernel_properties.py."""
    simulate(check_case, in_simulator, name)


def check_case_on(card, name):
    from cuda_kernels.runtime import backend

    slabs = patch.object(import_module("cuda_kernels.ops.linear"), "SLAB_BYTES", 300)  # so that there are several
    with slabs, patch.multiple(backend(), **CARDS[card]._asdict()):
        check_case(in_simulator, name)


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("sm_75", "linear-bf16-3x5x37"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("sm_75", "gated_mlp-batch"),
                ("sm_75", "attend-f16-11-1-256-wide-group"),
                ("sm_75", "attend-f16-6-1-512-teams"),
                ("sm_75", "attend/rung9_shared_tiles-five-warps"),
                ("sm_86", "attend/rung9_shared_tiles-one-stack"),
            ]
        ),
    ],
)
def test_a_small_cards_kernels_match_numpy(simulate, card, name):
    simulate(check_case_on, card, name)


@pytest.mark.slow
@pytest.mark.parametrize("check", [*PROPERTIES, tq3_0_has_these_properties_too])
def test_property(simulate, check):
    simulate(check, in_simulator)


def signatures(module):
    """Names and defaults. The annotations differ, as the arrays do."""
    parameters = {name: inspect.signature(getattr(module, name)).parameters.values() for name in module.__all__}
    return {
        name: [(each.name, each.kind.name, repr(each.default)) for each in all_] for name, all_ in parameters.items()
    }


def twin_signatures():
    from cuda_kernels import ops as twins

    return signatures(twins)


def test_twins_have_the_same_names_and_arguments(simulate):
    assert simulate(twin_signatures) == signatures(ops)


def test_every_op_has_a_quick_case():
    assert {CASES[name].op for name in names(QUICK)} == set(ops.__all__)


def draw(seed):
    from cuda_kernels.random_weights import random_weights

    return random_weights((20, 50), 0.5, seed).astype(np.float32)


def test_random_weights_are_normal_and_follow_the_seed(simulate):
    first, other = simulate(draw, 1), simulate(draw, 2)
    assert abs(first.mean()) < 0.06 and abs(first.std() - 0.5) < 0.05
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.12


@pytest.mark.parametrize(("wrong", "tolerance"), [(np.nan, 1e-3), (np.inf, 1e-3), (0.01, 1e-3), (-0.0, 0)])
def test_the_comparison_can_fail(wrong, tolerance):
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        assert_close(np.float32([1, wrong]), np.float32([1, 0]), tolerance)
