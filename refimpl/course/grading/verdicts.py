"""Turning a check into a verdict for the learner: "Right.", or "Not yet" and why."""

import sysconfig
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platlib")]
_NOT_THE_LEARNERS = [_PACKAGE, _PACKAGE.with_name("cuda_kernels"), *_LIBRARIES]


def exercise(check: Callable[[Any], None]) -> Callable[[Any], str]:
    """A check raises AssertionError with a hint. An error in the answer itself is reported with its line."""

    @wraps(check)
    def verdict(answer: Any) -> str:
        try:
            check(answer)
        except Exception as error:
            return f"Not yet: {explained(error)}"
        return "Right."

    return verdict


def require(condition: object, hint: str) -> None:
    if not condition:
        raise AssertionError(hint)


def explained(raised: Exception) -> str:
    """A check's hint as it is, or any other error followed by the learner's line that led to it."""
    if isinstance(raised, AssertionError) and not _is_the_learners(traceback.extract_tb(raised.__traceback__)[-1]):
        return str(raised)
    error = raised.__cause__ or raised  # a policy's errors come wrapped
    if isinstance(error, NotImplementedError):
        return f"{error}."
    return f"{type(error).__name__}: {error}{learners_line(error)}"


def learners_line(error: BaseException) -> str:
    """The last line of the learner's own code in the error's traceback, indented to follow a verdict."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_learners(frame)]
    return "".join(f"\n    in {frame.name}, line {frame.lineno}:\n        {frame.line}" for frame in frames[-1:])


def _is_the_learners(frame: traceback.FrameSummary) -> bool:
    return bool(frame.line) and not any(Path(frame.filename).is_relative_to(folder) for folder in _NOT_THE_LEARNERS)
