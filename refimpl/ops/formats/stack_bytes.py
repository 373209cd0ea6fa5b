"""A stack of experts as plain bytes, so that they can be moved one by one whatever their format."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from refimpl.ops.formats.weights import QuantisedMatrix
from refimpl.ops.types import Array

# A stack taken apart: its arrays, each as uint8 [X, bytes], and a function that rebuilds a stack from such arrays.
# The function must hold no reference to the original stack, so that its memory can be freed.
Apart: TypeAlias = tuple[list[Array], Callable[[Sequence[Array]], Array]]


def array_apart(stack: Array) -> Apart:
    """Take apart an unquantised stack [X, out, in], on either device."""
    dtype, matrix = stack.dtype, stack.shape[1:]
    return [stack.reshape(len(stack), -1).view(np.uint8)], lambda parts: parts[0].view(dtype).reshape(-1, *matrix)


def take_apart(stack: Sequence[np.ndarray] | np.ndarray | QuantisedMatrix) -> Apart:
    """Take apart any stack that the CPU's `mix_experts` takes."""
    if not isinstance(stack, QuantisedMatrix):
        return array_apart(np.ascontiguousarray(stack))
    rows, as_blocks = take_apart(stack.blocks)
    format, matrix, unrounded = stack.format, stack.shape[1:], stack.unrounded
    return rows, lambda parts: QuantisedMatrix(format, as_blocks(parts), (len(parts[0]), *matrix), unrounded)
