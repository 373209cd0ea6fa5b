"""Choosing a token. The draw for a position depends on the seed and that position alone.

The logits stay on their device: NumPy hands each call below to the library that owns the array.
"""

import copy
import math
import secrets
from collections.abc import Callable, Iterable
from numbers import Real

import numpy as np

from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError, whole_number

Constraint = Callable[[np.ndarray], np.ndarray]  # changes the logits [V]; minus infinity rules a token out


def gumbel_noise(seed: int, position: int, like: Array) -> Array:
    """float64 [V], on the device of `like` [V]. It is SplitMix64 over the token ids, so every device draws the same."""
    key = np.random.SeedSequence([seed, position]).generate_state(1, np.uint64)[0]
    x = np.full_like(like, 0x9E3779B97F4A7C15, dtype=np.uint64).cumsum() + key
    for shift, multiplier in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        x = (x ^ x >> np.uint64(shift)) * np.uint64(multiplier)
    uniform = ((x >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52  # never 0 or 1
    return -np.log(-np.log(uniform))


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
        finite = np.isfinite(logits.max())  # a NaN wins the maximum
        if (best := int(np.where(finite, self.scores(logits, position).argmax(), -1))) < 0:  # a GPU is waited for once
            raise KVFlashError(f"the logits for position {position} are not finite; check the weights, or try kv f32")
        return best

    def scores(self, logits: Array, position: int) -> Array:
        """[V] -> [V], whose largest is the token. This is the *Gumbel-max trick*: add noise to the log-probabilities.

        Similar logits give the same winner under the same noise, so a draft that uses it mostly agrees with its target.
        """
        if self.temperature == 0:
            return logits
        with np.errstate(divide="ignore", invalid="ignore"):  # tokens that are ruled out get minus infinity
            return np.log(self.probabilities(logits)) + gumbel_noise(self.seed, position, like=logits)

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
    """What makes some tokens less likely, during one request.

    `repetition` divides the logit of every token in the text, as transformers does. `presence` and `frequency` are
    subtracted from tokens that this request has written: the first once, the second per use, as in OpenAI's API.
    The `suppressed` tokens are never written at all.
    """

    def __init__(
        self, repetition: float = 1.0, presence: float = 0.0, frequency: float = 0.0, suppressed: Iterable[int] = ()
    ) -> None:
        if not isinstance(repetition, Real) or not 1e-3 <= repetition <= 1e3:
            raise KVFlashError(f"repetition_penalty must be a number from 0.001 to 1000, not {repetition!r}")
        if not all(isinstance(value, Real) and -2 <= value <= 2 for value in (presence, frequency)):
            raise KVFlashError(f"presence and frequency penalties go from -2 to 2, not {presence!r} and {frequency!r}")
        self._weights: tuple[float, ...] = float(repetition), float(presence), float(frequency)
        self._counted: int | None = None  # the tokens of the text that `_seen` and `_written` cover
        self._suppressed: tuple[int, ...] = tuple(suppressed)

    def fork(self) -> "Penalties":
        """A copy, for a draft to count its guesses in."""
        return copy.deepcopy(self)

    def apply(self, logits: Array, tokens: list[int]) -> Array:
        """[V] -> [V]. Only the tokens that are new since the last call are counted."""
        if self._suppressed:
            logits = logits.copy()
            logits[[token for token in self._suppressed if token < len(logits)]] = -math.inf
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
