"""Choosing a token. The draw for a position depends on the seed and that position alone.

The logits stay on their device: NumPy hands each call below to the library that owns the array.
"""

import math
import secrets
from numbers import Real

import numpy as np

from refimpl.errors import KVFlashError, whole_number
from refimpl.ops.types import Array


class Sampler:
    """It has no state, so runs that are split, resumed or speculative sample the same tokens."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int

    def __init__(
        self, temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise KVFlashError(f"temperature must be a number of at least 0, not {temperature!r}")
        if not isinstance(top_p, Real) or not 0 < top_p <= 1:
            raise KVFlashError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self.temperature, self.top_p = temperature, top_p
        self.top_k = None if top_k is None else whole_number("top_k", top_k, least=1)
        self.seed = secrets.randbits(32) if seed is None else whole_number("seed", seed, least=0)

    def choose(self, logits: Array, position: int) -> int:
        """The token at `position`, from its logits [V]."""
        best, top = logits.argmax(), logits.max()  # a NaN wins this. Both are asked for before the first is waited for
        if not math.isfinite(float(top)):
            raise KVFlashError(f"the logits for position {position} are not finite; check the weights, or try kv f32")
        if self.temperature == 0:
            return int(best)
        cumulative = np.cumsum(self.probabilities(logits))
        draw = np.random.default_rng([self.seed, position]).random()
        return int(np.searchsorted(cumulative, draw * cumulative[-1], side="right"))

    def probabilities(self, logits: Array) -> Array:
        """After temperature, then top-k, then top-p. [V] -> float64 [V]."""
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k is not None or self.top_p < 1:
            ranked = np.argsort(-weights, kind="stable")
            kept = np.cumsum(weights[ranked[: self.top_k]])
            weights[ranked[int(np.searchsorted(kept, self.top_p * kept[-1])) + 1 :]] = 0
        return weights / weights.sum()
