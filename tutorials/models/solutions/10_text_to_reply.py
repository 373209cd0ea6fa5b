"""A solution to the exercise of models lesson 10."""

import numpy as np

from refimpl.course.sampling_exercise import check_choose


def choose(logits, temperature, top_k, top_p, noise):
    if temperature == 0:
        return logits.argmax()
    scaled = logits / temperature
    best = np.argsort(-scaled)[:top_k]
    weights = np.exp(scaled[best] - scaled.max())
    chances = weights / weights.sum()
    kept = best[np.cumsum(chances) - chances < top_p]  # those before it do not reach top_p yet
    return kept[(scaled[kept] + noise[kept]).argmax()]  # `scaled` is the log-probability, plus a constant


print(check_choose(choose))
