"""A batch's activations, as the tensor cores take them.

They must have the weights' type, and bfloat16 would keep just 8 of a float32's 24 bits. So each becomes two *terms*:
its rounded value, and what the rounding lost. That doubles the arithmetic, but not the reading of the weights.
"""

from functools import cache

import numpy as np

from cuda_kernels.dialect import (
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    float16,
    float32,
    specialised,
)
from cuda_kernels.ops.activations import ACTIVATIONS
from cuda_kernels.primitives import WIDEN, to_bfloat
from cuda_kernels.runtime import EACH, empty, launch_per_few, load_own, own_column
from refimpl.ops.types import Activation, Array

TERMS = 2


@device_function
def _to_half(x: float) -> float:
    return float16(x)


@cache
def _make_write(dtype: str) -> DeviceFunction:
    narrow, widen = to_bfloat if dtype == "bfloat16" else _to_half, WIDEN[dtype]

    @device_function
    def write(values: Array, terms: Array) -> None:
        for turn in range(EACH):
            row, column, rounded = block_index()[0], own_column(turn), narrow(values[turn])
            if column < terms.shape[2]:
                terms[0, row, column], terms[1, row, column] = rounded, narrow(values[turn] - widen(rounded))

    return write


@specialised
def make_split_kernel(dtype: str) -> Kernel:
    write = _make_write(dtype)

    @cuda.jit
    def split_kernel(x: Array, terms: Array) -> None:
        values = cuda.local.array(EACH, float32)
        load_own(x, values)
        write(values, terms)

    return split_kernel


def split(x: Array, dtype: np.dtype) -> Array:
    """[T, in] -> 16-bit [2, T, in]."""
    terms = empty(TERMS, *x.shape, dtype=dtype)
    launch_per_few(make_split_kernel(dtype.name), *x.shape, x, terms)
    return terms


@specialised
def make_gated_split_kernel(dtype: str, activation: Activation) -> Kernel:
    write, activate = _make_write(dtype), ACTIVATIONS[activation]

    @cuda.jit
    def gated_split_kernel(x: Array, gates: Array, terms: Array) -> None:
        values, own_gates = cuda.local.array(EACH, float32), cuda.local.array(EACH, float32)
        load_own(x, values)
        load_own(gates, own_gates)
        for turn in range(EACH):
            values[turn] *= activate(own_gates[turn])
        write(values, terms)

    return gated_split_kernel


def gated_split(x: Array, gates: Array, activation: Activation, dtype: np.dtype) -> Array:
    """split(gate(x, gates)), without writing and rereading the widest activations of a model."""
    terms = empty(TERMS, *x.shape, dtype=dtype)
    launch_per_few(make_gated_split_kernel(dtype.name, activation), *x.shape, x, gates, terms)
    return terms
