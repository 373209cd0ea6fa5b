"""A solution to the exercise of models lesson 11."""

import numpy as np

from refimpl.course.village.heads_exercise import check_retrieval_head


def retrieval_head(weights, positions):
    on_the_deed = [own[:, position] for own, position in zip(weights, positions, strict=True)]  # [riddles, heads]
    return np.mean(on_the_deed, axis=0).argmax()


print(check_retrieval_head(retrieval_head))
