"""Reading and writing one row in each KV format. The bytes are exactly those of `refimpl.ops.formats`."""

from typing import NamedTuple

import numpy as np

from cuda_kernels.dialect import ONE, ZERO, device_function, float32, int32
from cuda_kernels.primitives import rounded_product
from refimpl.ops.formats import GROUP
from refimpl.ops.types import Array, Rows

SMALLEST_NORMAL = np.finfo(np.float32).tiny


class Stored(NamedTuple):
    """`Rows` as a kernel takes them. The format is compiled in."""

    codes: Array
    scales: Array


def stored(rows: Rows) -> Stored:
    return Stored(rows.codes, rows.scales)


# A reader gives element `dim` of the row at `place`, which is (block, head, row).


@device_function
def read_float(rows: Stored, place: tuple[int, int, int], dim: int) -> float:
    return float32(rows.codes[place][dim])


@device_function
def read_q8_0(rows: Stored, place: tuple[int, int, int], dim: int) -> float:
    return float32(rows.codes[place][dim]) * float32(rows.scales[place][dim // GROUP])


@device_function
def read_q4_0(rows: Stored, place: tuple[int, int, int], dim: int) -> float:
    code = rows.codes[place][dim // 2] >> dim % 2 * 4 & 15
    return (float32(code) - float32(8)) * float32(rows.scales[place][dim // GROUP])


READERS = {"f32": read_float, "f16": read_float, "q8_0": read_q8_0, "q4_0": read_q4_0}

# A writer stores one unit of x [D] in that row: an element, or a group that shares a scale.


@device_function
def write_float(rows: Stored, place: tuple[int, int, int], x: Array, dim: int) -> None:
    rows.codes[place][dim] = x[dim]


@device_function
def _peak(x: Array, first: int) -> float:
    """The group's first element of largest magnitude. A NaN wins, so that the scale passes it on."""
    peak = x[first]
    for offset in range(1, GROUP):
        value = x[first + offset]
        if abs(value) > abs(peak) or value != value:
            peak = value
    return peak


@device_function
def _reciprocal(scale: float) -> float:
    return ONE / scale if abs(scale) >= SMALLEST_NORMAL else ZERO


@device_function
def _truncate(x: float) -> int:
    return int32(x) if x == x else int32(0)


@device_function
def write_q8_0(rows: Stored, place: tuple[int, int, int], x: Array, group: int) -> None:
    first = group * GROUP
    scale = abs(_peak(x, first)) / float32(127)
    rows.scales[place][group] = scale
    reciprocal = _reciprocal(scale)
    for offset in range(GROUP):
        steps = rounded_product(x[first + offset], reciprocal)
        whole = _truncate(steps)
        rows.codes[place][first + offset] = whole + _truncate(float32(2) * (steps - float32(whole)))


@device_function
def _q4_0_code(value: float, reciprocal: float) -> int:
    return min(_truncate(rounded_product(value, reciprocal) + float32(8.5)), 15)


@device_function
def write_q4_0(rows: Stored, place: tuple[int, int, int], x: Array, group: int) -> None:
    first = group * GROUP
    scale = _peak(x, first) / float32(-8)
    rows.scales[place][group] = scale
    reciprocal = _reciprocal(scale)
    for offset in range(0, GROUP, 2):
        dim = first + offset
        rows.codes[place][dim // 2] = _q4_0_code(x[dim], reciprocal) | _q4_0_code(x[dim + 1], reciprocal) << 4


WRITERS = {"f32": write_float, "f16": write_float, "q8_0": write_q8_0, "q4_0": write_q4_0}
