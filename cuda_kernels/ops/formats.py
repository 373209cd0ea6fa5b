"""Reading a row in each KV format, and quantising one. The bytes are exactly those of `refimpl.ops.formats.kv`."""

from typing import NamedTuple

import numpy as np

from cuda_kernels.dialect import ONE, ZERO, device_function, float32, int32
from cuda_kernels.ops.tq3 import centroid, high_place, low_place
from cuda_kernels.primitives import rounded_product
from refimpl.ops.formats.kv import GROUP
from refimpl.ops.types import Array, Rows

SMALLEST_NORMAL = np.finfo(np.float32).tiny

Place = tuple[int, int, int]  # a block, a KV head and a row


class Stored(NamedTuple):
    """`Rows` as a kernel takes them. The format is compiled in."""

    codes: Array
    scales: Array


def stored(rows: Rows) -> Stored:
    return Stored(rows.codes, rows.scales)


# A reader gives element `dim` of the row at `place`.


@device_function
def read_float(rows: Stored, place: Place, dim: int) -> float:
    return float32(rows.codes[place][dim])


@device_function
def read_q8_0(rows: Stored, place: Place, dim: int) -> float:
    return float32(rows.codes[place][dim]) * float32(rows.scales[place][dim // GROUP])


@device_function
def read_q4_0(rows: Stored, place: Place, dim: int) -> float:
    code = rows.codes[place][dim // 2] >> dim % 2 * 4 & 15
    return (float32(code) - float32(8)) * float32(rows.scales[place][dim // GROUP])


@device_function
def read_tq3_0(rows: Stored, place: Place, dim: int) -> float:
    row = rows.codes[place]
    (low, low_bit), (high, high_bit) = low_place(dim), high_place(row, dim)
    code = row[low] >> low_bit & 3 | (row[high] >> high_bit & 1) << 2
    return centroid(code) * float32(rows.scales[place][dim // GROUP])


READERS = {"f32": read_float, "f16": read_float, "q8_0": read_q8_0, "q4_0": read_q4_0, "tq3_0": read_tq3_0}

# The quantisers' arithmetic. A group's *peak* is its first element of largest magnitude.


@device_function
def _reciprocal(scale: float) -> float:
    return ONE / scale if abs(scale) >= SMALLEST_NORMAL else ZERO


@device_function
def _truncate(x: float) -> int:
    return int32(x) if x == x else int32(0)


@device_function
def q8_0_scale(peak: float) -> float:
    return abs(peak) / float32(127)


@device_function
def q8_0_code(value: float, scale: float) -> int:
    steps = rounded_product(value, _reciprocal(scale))
    whole = _truncate(steps)
    return whole + _truncate(float32(2) * (steps - float32(whole)))


@device_function
def q4_0_scale(peak: float) -> float:
    return peak / float32(-8)


@device_function
def q4_0_code(value: float, scale: float) -> int:
    return min(_truncate(rounded_product(value, _reciprocal(scale)) + float32(8.5)), 15)
