"""The check for the lesson on measuring: the least time that a card allows for attention."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from refimpl.course.grading.verdicts import exercise, require

NAMES = ["queries", "keys", "heads", "kv_heads", "size", "kv_bytes", "memory_rate", "arithmetic_rate"]
# The first two are bound by memory, and the others by arithmetic.
CASES = [
    (1, 4096, 24, 4, 256, 2, 3e12, 7e14),
    (3, 500, 10, 2, 64, 34 / 32, 9e11, 1e14),
    (512, 4096, 24, 4, 256, 2, 3e12, 7e14),
    (100, 900, 6, 6, 128, 4, 3e11, 2e12),
]


@exercise
def check_attention_floor(attention_floor: Callable[..., Any]) -> None:
    for case in CASES:
        queries, keys, heads, kv_heads, size, kv_bytes, memory_rate, arithmetic_rate = case
        stored, in_and_out = 2 * keys * kv_heads * size * kv_bytes, 2 * queries * heads * size * 4
        moving, computing = (stored + in_and_out) / memory_rate, 4 * queries * heads * keys * size / arithmetic_rate
        given, right = attention_floor(*case), max(moving, computing)
        require(isinstance(given, Real), "it should return one number.")
        if math.isclose(given, moving + computing):
            hint = "Bytes move while the card computes, so take the larger of the two times, and not their sum."
        elif moving > computing:
            hint = f"Memory binds: {stored:,.0f} bytes of keys and values, and {in_and_out:,} of queries and outputs."
        else:
            hint = "Arithmetic binds: each query head does 4 * size operations for each key."
        shown = ", ".join(f"{name}={value:g}" for name, value in zip(NAMES, case, strict=True))
        require(
            math.isclose(given, right, rel_tol=1e-6), f"with {shown}, it is {right:.4g}, not {given:.4g}.\n    {hint}"
        )
