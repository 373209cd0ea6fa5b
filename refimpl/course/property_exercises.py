"""The checks of the exercises in which the learner writes a property test: it is graded by the bugs that it catches."""

import textwrap
from collections.abc import Callable, Mapping
from contextlib import nullcontext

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


def grade(failure_with: Callable[[str | None], Exception | None], hints: Mapping[str, str]) -> None:
    """`failure_with(bug)` runs the test under that bug, or under none. `hints` has one for each bug."""
    if error := failure_with(None):
        words = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
        example = textwrap.indent("\n".join(getattr(error, "__notes__", [])), "    ", lambda line: True)
        raise AssertionError(f"it fails with no bug planted. {words}{learners_line(error)}\n{example}".rstrip())

    missed = []
    for name in hints:
        missed += [] if failure_with(name) else [name]
        print(f"{'MISSED' if name in missed else 'caught'}: {name}")
    if missed:
        score = f"it catches {len(hints) - len(missed)} of {len(hints)} planted bugs."
        raise AssertionError(f'{score} The first that it misses is "{missed[0]}".\n    {hints[missed[0]]}')


def _grade_on_the_engine(test: Test, bugs: list[str]) -> None:
    def failure_with(bug: str | None) -> Exception | None:
        with planted(bug) if bug else nullcontext():
            return failure_of(test)

    require(is_hypothesis_test(test), "the test needs @given above it.")
    grade(failure_with, {name: BUGS[name].hint for name in bugs})


@exercise
def check_relocation_property(test: Test) -> None:
    _grade_on_the_engine(test, PLACEMENT_BUGS)


@exercise
def check_pooled_is_full_property(test: Test) -> None:
    _grade_on_the_engine(test, CACHE_BUGS)
