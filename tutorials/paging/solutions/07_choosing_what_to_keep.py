"""A solution to the exercise of paging lesson 7."""

import numpy as np

from refimpl.course.exercises import check_votes


def votes(shares):
    own = (shares**8).mean(axis=0)
    return np.maximum(own, 0.9 * np.concatenate([[0], own[:-1]]))


print(check_votes(votes))
