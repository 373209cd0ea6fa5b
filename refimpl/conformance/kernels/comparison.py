"""Comparing an output with its answer, and saying where it is worst."""

import numpy as np

from refimpl.conformance.answers import OPS

NEAR_MISS = 4  # times the tolerance


class WrongOutput(AssertionError):
    """An output that is beyond its tolerance, or lacks bits that it should share with another."""


def compare(op: str, output: np.ndarray, expected: np.ndarray, tolerance: np.ndarray) -> float:
    """Return the largest share of its tolerance that any element uses. NaN is always wrong."""
    if output.shape != expected.shape:
        raise WrongOutput(f"the shape is {list(output.shape)}, and should be {list(expected.shape)}")
    with np.errstate(all="ignore"):
        error = np.nan_to_num(np.abs(output.astype(np.float64) - expected), nan=np.inf, posinf=np.inf)
        share = np.where(error == 0, 0, error / tolerance)
    if wrong := int((~(error <= tolerance)).sum()):
        worst = np.unravel_index(np.argmax(share if tolerance.any() else error), error.shape)
        allowed = f"within {tolerance[worst]:.2g}" if tolerance[worst] else "exactly"
        hint = f"; {OPS[op].near_miss}" if OPS[op].near_miss and share[worst] < NEAR_MISS else ""
        raise WrongOutput(
            f"{wrong:,} of {error.size:,} elements are wrong; the worst is at {_place(op, worst)}: "
            f"{float(output[worst]):.9g}, and should be {expected[worst]:.9g} {allowed}{hint}"
        )
    return float(share.max())


def compare_bits(op: str, output: np.ndarray, twin: np.ndarray, twin_name: str) -> None:
    """For two right outputs whose inputs differ only in where the chunks lie."""
    if len(differing := np.argwhere(output != twin)):
        raise WrongOutput(
            f"it is right within rounding, but differs from {twin_name} in the last bits of {len(differing):,} "
            f"elements, first at {_place(op, tuple(differing[0]))}; sum in the table's order, not the slots'"
        )


def compare_ties(output: np.ndarray, ties: tuple[int, ...]) -> None:
    if len(set(output.ravel()[list(ties)].tolist())) > 1:
        raise WrongOutput(f"elements {list(ties)} have equal inputs, and are {output.ravel()[list(ties)].tolist()}")


def _place(op: str, index: tuple) -> str:
    return ", ".join(f"{axis} {number}" for axis, number in zip(OPS[op].axes, index, strict=True))
