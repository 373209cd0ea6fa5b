"""The arrays of a recorded decoding step, whose `+`, `*` and `copy` launch a kernel of ours.

A forward pass adds its residuals with a plain `+`. CuPy's kernel for that neither starts early nor lets the next one do
so, and the product that follows could not prefetch its weights. The bits are the same either way.
"""

from typing import Any

import cupy

from cuda_kernels.ops import arithmetic


class StepArray(cupy.ndarray):
    def __add__(self, other: Any) -> Any:
        return arithmetic.apply("add", self, other) if self._suits(other) else cupy.add(self, other)

    def __mul__(self, other: Any) -> Any:
        return arithmetic.apply("multiply", self, other) if self._suits(other) else cupy.multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def copy(self, order: str = "C") -> Any:
        return self * 1.0 if order == "C" and self._suits(1.0) else super().copy(order)

    def _suits(self, other: Any) -> bool:
        if not (2 <= self.ndim <= arithmetic.AXES and len(self) == 1 and self.size and self.dtype == cupy.float32):
            return False
        if isinstance(other, cupy.ndarray):
            return other.dtype == self.dtype and other.shape in (self.shape, self.shape[-1:], (1,))
        return type(other) is float
