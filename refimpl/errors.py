"""The one exception that bad input raises, and the checks that most callers share."""

from numbers import Integral


class KVFlashError(Exception):
    """Something the caller can put right. The message is one line: the cause, then the cure."""


def whole_number(name: str, value: object, least: int) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise KVFlashError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
