"""A solution to the exercise of paging lesson 5."""

import numpy as np

from refimpl.course.exercises import check_q8_0


def q8_0_round_trip(x):
    groups = x.reshape(-1, 32)
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
    steps = (groups * (1 / np.where(scales > 0, scales, 1))).astype(float)  # in float32, adding 0.5 could round
    codes = np.sign(steps) * np.floor(np.abs(steps) + 0.5)
    return (codes * scales.astype(np.float16)).astype(np.float32).reshape(x.shape)


print(check_q8_0(q8_0_round_trip))
