"""A tree of guesses, as kernels get it: row i of `paths` [T, T] leads from the root to node i, and then holds -1."""

from cuda_kernels.dialect import device_function
from refimpl.ops.types import Array


@device_function
def path_length(path: Array) -> int:
    """The nodes on a path. Anything that is no node ends it."""
    length = 0
    while length < len(path) and 0 <= path[length] < len(path):
        length += 1
    return length
