"""A solution to the exercise of models lesson 5."""

import numpy as np

from refimpl.course.model_exercises import check_route
from refimpl.ops.activations import sigmoid


def softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


def route(logits, top_k, scoring, bias):
    scores = softmax(logits) if scoring == "softmax" else sigmoid(logits)
    chosen = np.argsort(-(scores + bias))[:top_k]
    return chosen, scores[chosen] / scores[chosen].sum()


print(check_route(route))
