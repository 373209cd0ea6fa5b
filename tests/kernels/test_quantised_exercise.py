"""The check of the lesson on quantised weights gives each usual mistake its own hint."""

import pytest
from kernel_answers import edited, printed


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake",
    [
        ("offsets are missing", " + m[row, block] * x_sums[block]", ""),
        ("two neighbours", "x[block, i] +", "x[block, 2 * i] +", "i + 16]", "2 * i + 1]"),
        ("one lane's block", "(16, 8, 4, 2, 1)", "()"),
        ("by way of `x_sums`", "x_sums[block]", "sum(x[block, j] for j in range(32))"),
        ("should be", "out[row] = total", "out[row] = 0"),
    ],
    ids=lambda mistake: mistake[0],
)
def test_a_mistake_gets_its_own_hint(simulate, tmp_path, mistake):
    hint, *edits = mistake
    said = simulate(printed, edited("q4_1_kernel", *edits), tmp_path)
    assert said.startswith("Not yet") and hint in said, said
