"""Naming the mistake in a wrong answer, by finding the usual slips that give the very same numbers."""

from collections.abc import Callable, Collection, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from refimpl.course.fixtures import TOLERANCE, Fixture
from refimpl.course.grading.verdicts import require

Slips = Collection[str]
MOST_AT_ONCE = 3


def diagnose(given: np.ndarray, reference: Callable[[Slips], Any], hints: Mapping[str, str], otherwise: str) -> None:
    """`reference(slips)` is the answer of someone who made just those slips, and `hints` has a hint for each."""
    with np.errstate(all="ignore"):
        for count in range(MOST_AT_ONCE + 1):
            for slips in combinations(hints, count):
                if np.allclose(given, reference(slips), rtol=1e-4, atol=1e-4):
                    require(not slips, "\n    And ".join(hints[slip] for slip in slips))
                    return
    require(np.isfinite(given).all(), "the result has a NaN or an infinity in it.")
    raise AssertionError(f"the numbers are wrong, and not by any of the usual slips.\n    {otherwise}")


def shaped(given: Any, shape: tuple[int, ...], name: str = "the result") -> np.ndarray:
    require(given is not None, f"{name} is None. Is a `return` missing?")
    require(not isinstance(given, tuple), f"{name} should be one array, not a tuple.")
    require(np.shape(given) == shape, f"{name} should have the shape {list(shape)} here, not {list(np.shape(given))}.")
    return np.asarray(given, float)


def pair(given: Any, names: str) -> tuple[Any, Any]:
    require(isinstance(given, tuple | list) and len(given) == 2, f"it should return two things: {names}.")
    return given[0], given[1]


def matches_transformers(fixture: Fixture) -> None:
    """The last word on an answer that is in place in the fixture's model."""
    error = fixture.errors()[-1].max()
    name = type(fixture.model).__name__
    require(error <= TOLERANCE, f"it passes the small cases, but in {name} a logit is off by {error:.2g}.")
    print(f"In {name}, yours gives the logits of transformers to within {error:.0e}.")
