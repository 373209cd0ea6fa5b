"""The check for the lesson on exact mode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.course.grading.verdicts import exercise, require

Part = tuple[np.ndarray, float]


def _attention(scores: np.ndarray, values: np.ndarray) -> Part:
    """[S], [S, D] -> the answer [D], and the log of the softmax's denominator."""
    log_mass = float(np.logaddexp.reduce(scores))
    return np.exp(scores - log_mass) @ values, log_mass


@exercise
def check_join(join: Callable[[Part, Part], Any]) -> None:
    rng = np.random.default_rng(0)
    far_apart = "it fails when one part's scores are 1,000 above the other's. Subtract the larger log, or that of both."
    for shifts, size, hint in [
        ((0, 0), 4, "weigh each answer by its share of the two denominators together; `log_mass` is the log of one."),
        ((1000, 1000), 4, "it fails on scores of about 1,000, as exp(1000) overflows. Subtract logs before `exp`."),
        ((-1000, -1000), 3, "it fails on scores of about -1,000, as exp(-1000) is 0. Subtract logs before `exp`."),
        ((0, 1000), 2, far_apart),
        ((1000, 0), 5, far_apart),
    ]:
        scores, values = 2 * rng.standard_normal(12) + np.repeat(shifts, [5, 7]), rng.standard_normal((12, size))
        parts = [_attention(scores[part], values[part]) for part in (slice(5), slice(5, None))]
        with np.errstate(all="ignore"):
            given = join(*parts)
        require(isinstance(given, tuple) and len(given) == 2, "return a pair: the joined answer, and its log mass.")
        mixed, log_mass = _attention(scores, values)
        require(np.shape(given[0]) == mixed.shape and np.allclose(given[0], mixed), hint)
        carried = "the answer is right, but a third part needs the log of the SUM of both denominators."
        require(np.isclose(given[1], log_mass, rtol=0, atol=1e-6), hint if any(shifts) else carried)
