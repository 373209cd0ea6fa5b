"""Turning a check into a line for the learner."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any


def exercise(check: Callable[[Any], None]) -> Callable[[Any], str]:
    """A check raises AssertionError with a hint. The answer's own errors become hints too."""

    @wraps(check)
    def verdict(answer: Any) -> str:
        try:
            check(answer)
        except AssertionError as hint:
            return f"Not yet: {hint}"
        except Exception as raised:
            error = raised.__cause__ or raised  # a policy's errors come wrapped
            if isinstance(error, NotImplementedError):
                return f"Not yet: {error}."
            words = re.sub(r"^tid=\[(\d+).*?\] ctaid=\[.*?\]", r"in thread \1", str(error))  # the simulator's prefix
            if "_Watched" in words:
                words = "a kernel works on one number at a time, so index an array down to one, and use `math`"
            return f"Not yet: {type(error).__name__}: {words}"
        return "Right."

    return verdict


def require(condition: object, hint: str) -> None:
    if not condition:
        raise AssertionError(hint)
