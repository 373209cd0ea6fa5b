"""95% confidence intervals. A trial is the unit: the tokens within one are far from independent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z = 1.959964
RESAMPLES = 10_000


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def show(self, form: str) -> str:
        interval = "" if math.isnan(self.low) else f" [{self.low:{form}}, {self.high:{form}}]"
        return f"{self.mean:{form}}{interval}"


def wilson(shares: Sequence[float]) -> Estimate:
    """For scores of 0 or 1, and on the wide side for shares in between. It stays honest when all trials agree."""
    count, mean = len(shares), float(np.mean(shares))
    centre = (count * mean + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
    return Estimate(mean, max(centre - half, 0.0), min(centre + half, 1.0))


def bootstrap(values: Sequence[float]) -> Estimate:
    """For any mean. With a handful of values it is too narrow, and with one there is none."""
    if len(values) == 1:
        return Estimate(values[0], math.nan, math.nan)
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return Estimate(float(np.mean(values)), float(low), float(high))
