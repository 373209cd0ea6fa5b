"""The checks of the exercises in which the learner writes a property test: it is graded by the bugs that it catches."""

import textwrap
from collections.abc import Callable

from hypothesis import is_hypothesis_test

from refimpl.course.grading.verdicts import exercise, learners_line, require
from refimpl.course.planted_bugs import BUGS, CACHE_BUGS, PLACEMENT_BUGS, planted

Test = Callable[[], None]


def failure_of(test: Test) -> Exception | None:
    try:
        test()
    except NotImplementedError:
        raise
    except Exception as error:
        return error
    return None


def _grade(test: Test, bugs: list[str]) -> None:
    require(is_hypothesis_test(test), "the test needs @given above it.")
    if error := failure_of(test):
        words = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
        example = textwrap.indent("\n".join(getattr(error, "__notes__", [])), "    ", lambda line: True)
        raise AssertionError(f"it fails with no bug planted. {words}{learners_line(error)}\n{example}".rstrip())

    missed = []
    for name in bugs:
        with planted(name):
            missed += [] if failure_of(test) else [name]
        print(f"{'MISSED' if name in missed else 'caught'}: {name}")
    if missed:
        score = f"it catches {len(bugs) - len(missed)} of {len(bugs)} planted bugs."
        raise AssertionError(f'{score} The first that it misses is "{missed[0]}".\n    {BUGS[missed[0]].hint}')


@exercise
def check_relocation_property(test: Test) -> None:
    _grade(test, PLACEMENT_BUGS)


@exercise
def check_pooled_is_full_property(test: Test) -> None:
    _grade(test, CACHE_BUGS)
