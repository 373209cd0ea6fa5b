"""Choosing a token. The draw for a position depends on the seed and that position alone.

The logits stay on their device: NumPy hands each call below to the library that owns the array.
"""

import math
import secrets
from numbers import Real

import numpy as np

from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError, whole_number


class Sampler:
    """A rule for choosing tokens. It has no state, so split, resumed and speculative runs sample the same ones."""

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
        best, top = logits.argmax(), logits.max()  # any NaN shows in `top`. A GPU queues both before we wait
        if not math.isfinite(float(top)):
            raise KVFlashError(f"the logits for position {position} are not finite; check the weights, or try kv f32")
        if self.temperature == 0:
            return int(best)
        cumulative = np.cumsum(self.probabilities(logits))
        draw = np.random.default_rng([self.seed, position]).random()
        return int(np.searchsorted(cumulative, draw * cumulative[-1], side="right"))

    def probabilities(self, logits: Array) -> Array:
        """The distribution after temperature, then top-k, then top-p. [V] -> float64 [V]."""
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k is not None or self.top_p < 1:
            ranked = np.argsort(-weights, kind="stable")
            kept = np.cumsum(weights[ranked[: self.top_k]])
            weights[ranked[int(np.searchsorted(kept, self.top_p * kept[-1])) + 1 :]] = 0
        return weights / weights.sum()


class Penalties:
    """What makes repeating a token less likely, during one request.

    `repetition` divides the logit of every token in the text, as transformers does. `presence` and `frequency` are
    subtracted from tokens that this request has written: the first once, the second per use, as in OpenAI's API.
    """

    def __init__(self, repetition: float = 1.0, presence: float = 0.0, frequency: float = 0.0) -> None:
        if not isinstance(repetition, Real) or not 1e-3 <= repetition <= 1e3:
            raise KVFlashError(f"repetition_penalty must be a number from 0.001 to 1000, not {repetition!r}")
        if not all(isinstance(value, Real) and -2 <= value <= 2 for value in (presence, frequency)):
            raise KVFlashError(f"presence and frequency penalties go from -2 to 2, not {presence!r} and {frequency!r}")
        self._weights: tuple[float, ...] = float(repetition), float(presence), float(frequency)
        self._counted: int | None = None  # the tokens of the text that `_seen` and `_written` cover

    def apply(self, logits: Array, tokens: list[int]) -> Array:
        """[V] -> [V]. Only the tokens that are new since the last call are counted."""
        if self._weights == (1, 0, 0):
            return logits
        if self._counted is None or self._counted > len(tokens):  # the request starts, or the text was rewound
            self._seen, self._written, self._counted = np.zeros_like(logits), np.zeros_like(logits), len(tokens)
            self._seen[list(set(tokens))] = 1
        for token in tokens[self._counted :]:
            self._seen[token] = 1
            self._written[token] += 1
        (repetition, presence, frequency), self._counted = self._weights, len(tokens)
        logits = np.where(self._seen > 0, np.where(logits < 0, logits * repetition, logits / repetition), logits)
        return logits - presence * np.sign(self._written) - frequency * self._written
