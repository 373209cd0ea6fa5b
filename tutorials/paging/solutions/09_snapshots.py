"""A solution to the exercise of paging lesson 9."""

from refimpl.course.exercises import check_usable_prefix


def usable_prefix(entries, prompt, window):
    before_the_window = prompt[:-window]
    return max((len(entry) for entry in entries if before_the_window[: len(entry)] == entry), default=0)


print(check_usable_prefix(usable_prefix))
