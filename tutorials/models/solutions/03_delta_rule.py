"""A solution to the exercise of models lesson 3."""

import numpy as np

from refimpl.course.model_exercises import check_delta_step


def delta_step(memory, q, k, v, decay, beta):
    faded = decay * memory
    error = v - k @ faded
    corrected = faded + np.outer(k, beta * error)
    return q @ corrected, corrected


print(check_delta_step(delta_step))
