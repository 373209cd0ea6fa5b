"""The check for the lesson that looks inside a trained model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.course.grading.verdicts import exercise, require
from refimpl.course.plain_cache import PlainCache
from refimpl.course.village import NAMES, load_trained, riddle
from refimpl.models.model import Model


def weights_of(q: np.ndarray, keys: Sequence[np.ndarray], scale: float) -> np.ndarray:
    """Attention's weights. One token's queries [H, D], and keys [S, G, D] -> [H, S]."""
    scores = scale * np.einsum("hd,shd->hs", q, np.repeat(keys, len(q) // len(keys[0]), axis=1))
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


class Watched(PlainCache):
    """Also keeps the last query [H, D]."""

    def attend(self, layer: int, q: np.ndarray) -> np.ndarray:
        self.query = q[0]
        return super().attend(layer, q)


def _last_weights(model: Model, text: str) -> np.ndarray:
    assert model.tokenizer
    cache = Watched(model)
    for token in model.tokenizer.encode(text):
        cache.run(token)
    return weights_of(cache.query, cache.keys[1], cache.layout[1].heads.scale)


@exercise
def check_retrieval_head(retrieval_head: Callable[..., Any]) -> None:
    # Head 0 is the sharpest, but looks elsewhere. Heads 1 and 3 each win one riddle, and head 2 wins on average.
    on_the_deed, positions = np.array([[0, 0.9, 0.7, 0.1], [0, 0.1, 0.7, 0.9]]), [1, 3]
    made_up = [np.zeros((4, length)) for length in (3, 5)]
    for own, deed, position in zip(made_up, on_the_deed, positions, strict=True):
        own[:, 0], own[:, position] = 1 - deed, deed
    hints = ["Look only at each riddle's own position.", "Average over all the riddles."]
    given = retrieval_head(made_up, positions)
    require(given == 2, f"on two made-up riddles it gives {given}, not 2. {hints[bool(np.any(given))]}")

    riddles = [riddle(seed, words=50 + 7 * seed, facts=8) for seed in range(3)]
    for name in NAMES:
        model = load_trained(name)
        weights = [_last_weights(model, each.prompt) for each in riddles]
        totals = sum(own[:, each.position] for own, each in zip(weights, riddles, strict=True))
        given = retrieval_head(weights, [each.position for each in riddles])
        require(given == np.argmax(totals), f"in the trained {name} it gives head {given}, not {np.argmax(totals)}.")
        print(f"{name}: head {given} puts {np.max(totals) / len(riddles):.0%} of its weight on the deed")
