"""A solution to the exercise of paging lesson 11."""

import numpy as np

from refimpl.course.exact_exercise import check_join


def join(one, other):
    (mixed, log_mass), (other_mixed, other_log_mass) = one, other
    both = np.logaddexp(log_mass, other_log_mass)
    return np.exp(log_mass - both) * mixed + np.exp(other_log_mass - both) * other_mixed, both


print(check_join(join))
