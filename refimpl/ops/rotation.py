"""The rotations that quantised KV formats apply to spread outliers. Each `KVFormat` names its own."""

import numpy as np

from refimpl.ops.formats.tq3 import GROUP, randomised_hadamard
from refimpl.ops.hadamard import hadamard
from refimpl.ops.types import Rotation
from refimpl.support.errors import KVFlashError


def rotate(x: np.ndarray, rotation: Rotation, inverse: bool = False) -> np.ndarray:
    """Rotate into a format's stored basis, or back if `inverse`. [..., D] -> [..., D]. None returns x itself."""
    match rotation:
        case None:
            return x
        case "hadamard":
            return hadamard(x)  # its own inverse
        case "randomised" if x.shape[-1] % GROUP == 0:
            return randomised_hadamard(x, inverse)
    raise KVFlashError(f'no rotation {rotation!r} for heads of {x.shape[-1]}; "randomised" takes multiples of {GROUP}')
