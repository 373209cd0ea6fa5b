"""Adding and multiplying one token's activations, with CuPy's bits. `step_arrays.py` says why."""

from cuda_kernels.dialect import Kernel, cuda, device_function, specialised, uint32
from cuda_kernels.runtime import backend, element, empty, launch_per_element
from refimpl.ops.types import Array

AXES = 4


@device_function
def _add(x: float, y: float) -> float:
    return x + y


@device_function
def _multiply(x: float, y: float) -> float:
    return x * y


OPERATORS = {"add": _add, "multiply": _multiply}


@specialised
def make_arithmetic_kernel(operator: str) -> Kernel:
    combine = OPERATORS[operator]

    @cuda.jit
    def arithmetic_kernel(x: Array, y: Array | None, number: float, out: Array) -> None:
        row, column = element()
        outer, inner = divmod(uint32(row), uint32(out.shape[1]))
        if column < out.shape[2]:
            out[outer, inner, column] = combine(
                x[outer, inner, column], number if y is None else y[outer, inner, column]
            )

    return arithmetic_kernel


def apply(operator: str, x: Array, y: Array | float) -> Array:
    """x [1, ...] of up to four axes, and a number or an array that broadcasts to it -> contiguous [1, ...]."""
    own, out = (0, *[None] * (AXES - x.ndim)), empty(*x.shape)
    operands = (None, y) if isinstance(y, float) else (backend().arrays.broadcast_to(y, x.shape)[own], 0.0)
    launch_per_element(
        make_arithmetic_kernel(operator), out.size // x.shape[-1], x.shape[-1], x[own], *operands, out[own]
    )
    return out
