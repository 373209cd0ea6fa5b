"""Going to the basis in which a KV format stores its rows, and back."""

from cuda_kernels.checks import expect, expect_choice, require
from cuda_kernels.dialect import Kernel, block_index, cuda, float32, specialised, thread_index
from cuda_kernels.ops.activations import as_matrix
from cuda_kernels.ops.hadamard import hadamard
from cuda_kernels.ops.tq3 import make_rotation
from cuda_kernels.runtime import empty, launch
from refimpl.ops.formats.tq3 import GROUP
from refimpl.ops.types import Array, Rotation


@specialised
def make_randomised_kernel(inverse: bool) -> Kernel:
    rotate_element = make_rotation(inverse)

    @cuda.jit
    def randomised_hadamard_kernel(x: Array, out: Array) -> None:
        """A thread block for each group."""
        shared, (row, group, _), dim = cuda.shared.array(GROUP, float32), block_index(), thread_index()
        out[row, group * GROUP + dim] = rotate_element(x[row, group * GROUP + dim], dim, shared)

    return randomised_hadamard_kernel


def rotate(x: Array, rotation: Rotation, inverse: bool = False) -> Array:
    """[..., D] -> [..., D]. With no rotation, x itself."""
    if rotation is None:
        return x
    expect_choice("rotation", rotation, ["hadamard", "randomised"])
    if rotation == "hadamard":
        return hadamard(x)
    *_, size = shape = expect("x", x, None)
    require(size % GROUP == 0, f"the randomised rotation needs a head size that is a multiple of {GROUP}, not {size}")
    x = as_matrix(x)
    out = empty(*x.shape)
    launch(make_randomised_kernel(bool(inverse)), (len(x), size // GROUP), GROUP, x, out)
    return out.reshape(shape)
