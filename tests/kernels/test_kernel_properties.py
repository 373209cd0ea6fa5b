"""Every kernel and rung, on drawn arguments: equal to NumPy, with hidden slots unread, and at any placement."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_draws import DRAWS, calls, holds
from kernel_harness import fits_the_card, in_simulator, on_gpu
from searching import is_seeded, own_draws

from refimpl import ops

# The simulator runs a Python thread for each of a kernel's, so the wider a kernel is, the fewer draws it gets.
DRAW_COUNTS = {
    "set_rows|qk_scores/rung1|attend/rung[123]_": 15,
    "attend/rung([5-9]|1[01])|attend$|attend_more|.*one_term|.*(mlp|experts)-": 2,
}
SIMULATED = {twin: next((n for name, n in DRAW_COUNTS.items() if re.match(name, twin)), 4) for twin in DRAWS}
# These take 3 to 5 s a draw.
SLOWEST = [twin for twin in DRAWS if re.match(r"attend/rung([6-9]|1[01])|.*one_term|.*(mlp|experts)-", twin)]


def search(twin, draws, on_card, test):
    @own_draws(twin)
    @settings(max_examples=draws)
    @given(calls(twin, on_card), st.integers(1, 99), st.integers(0, 9))
    def each(case, placement, spare):
        test(case, placement, spare)

    each()


@pytest.mark.hypothesis
@pytest.mark.parametrize("twin", [pytest.param(twin, marks=[pytest.mark.slow] * (twin in SLOWEST)) for twin in DRAWS])
def test_in_the_simulator(simulate, twin):
    search(
        twin, SIMULATED[twin] * (1 if is_seeded() else 4), False, lambda *drawn: simulate(holds, in_simulator, *drawn)
    )


@pytest.mark.gpu
@pytest.mark.hypothesis
@pytest.mark.parametrize("twin", DRAWS)
def test_on_a_gpu(twin):
    if not fits_the_card(twin):
        pytest.skip("this rung is not for this card")
    search(twin, 25, True, lambda *drawn: holds(on_gpu, *drawn))


def test_every_op_is_drawn_and_the_simulator_makes_200_draws():
    assert {twin.partition("/")[0] for twin in DRAWS} >= set(ops.__all__)
    assert sum(draws for twin, draws in SIMULATED.items() if twin not in SLOWEST) >= 200
