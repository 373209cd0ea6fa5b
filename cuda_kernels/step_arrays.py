"""The arrays of a recorded decoding step, whose `+`, `*` and `copy` are links of a chain (`ops/chains/`).

A forward pass adds its residuals with a plain `+`. CuPy's kernel for that could join no chain, and would neither start
early nor let the next one do so. The bits are the same either way.
"""

from typing import Any

import cupy

from cuda_kernels.ops.chains.chain import apply, serves


class StepArray(cupy.ndarray):
    def __add__(self, other: Any) -> Any:
        return apply("add", self, other) if serves("add", self, other) else cupy.add(self, other)

    def __mul__(self, other: Any) -> Any:
        return apply("multiply", self, other) if serves("multiply", self, other) else cupy.multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def copy(self, order: str = "C") -> Any:
        return self * 1.0 if order == "C" and serves("multiply", self, 1.0) else super().copy(order)
