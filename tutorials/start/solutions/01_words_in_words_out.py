"""A solution to the exercise of the first lesson."""

from refimpl.course.village.exercise import check_pool

POOL = 16 * (1 + 53)  # chunk 0, and the 53 chunks from 10 to 62
print(check_pool(POOL))
