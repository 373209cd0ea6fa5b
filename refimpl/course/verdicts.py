"""Turning a check into a line for the learner."""

import traceback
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
            return "\n".join([f"Not yet: {hint}", *getattr(hint, "__notes__", [])[:1]])
        except Exception as raised:
            error = raised.__cause__ or raised  # a policy's errors come wrapped
            if isinstance(error, NotImplementedError):
                return f"Not yet: {error}."
            return f"Not yet: {type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}: {error}"
        return "Right."

    return verdict


def require(condition: object, hint: str) -> None:
    if not condition:
        raise AssertionError(hint)
