"""The check for the lesson on sampling: with the engine's noise, the learner's sampler must pick the engine's token."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.course.grading.verdicts import exercise, require
from refimpl.decoding.sampling import Sampler, gumbel_noise

DRAWS = 40  # for each case


@exercise
def check_choose(choose: Callable[..., Any]) -> None:
    rng = np.random.default_rng(0)
    for size, offset, temperature, top_k, top_p, hint in [
        (6, 0, 0.0, 6, 1.0, "At a temperature of 0 the highest logit wins, whatever the noise."),
        (6, 0, 1.0, 6, 1.0, "Add the noise to the log-probabilities, not to the probabilities."),
        (6, 0, 0.4, 6, 1.0, "Divide the logits by the temperature, and not the noise."),
        (9, 0, 2.0, 3, 1.0, "Only the `top_k` highest may win. Return an id, and not a place among those."),
        (9, 0, 1.0, 9, 0.6, "Keep the token that takes the sum to `top_p`, and none after it."),
        (12, 0, 3.0, 4, 0.7, "Top-p goes by the probabilities after the temperature and top-k, which add up to 1."),
        (5, 1000, 0.8, 5, 0.9, "These logits are near 1,000, and exp overflows. Subtract the highest first."),
    ]:
        sampler = Sampler(temperature, top_k, top_p, seed=size)
        for position in range(DRAWS):
            logits = offset + rng.standard_normal(size)
            noise, right = gumbel_noise(sampler.seed, position, logits), sampler.choose(logits, position)
            with np.errstate(all="ignore"):
                given = choose(logits, temperature, top_k, top_p, noise)
            require(isinstance(given, int | np.integer), "it should return one id, as a whole number.")
            case = f"{temperature=}, {top_k=} and {top_p=}"
            require(given == right, f"with {case}, the engine picks {right}, not {given}.\n    {hint}")
