"""A solution to the exercise of paging lesson 10."""

from refimpl.course.exercises import check_guesses_allowed


def guesses_allowed(position, chunk, countdown):
    return min(chunk - position % chunk, countdown) - 1  # less the token itself


print(check_guesses_allowed(guesses_allowed))
