"""Weights that stay quantised in memory. `weight_blocks.py` defines the formats."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

import numpy as np

from refimpl.ops.formats.weight_blocks import WEIGHT_FORMATS, WeightFormat
from refimpl.support.errors import KVFlashError


def weight_format(name: str) -> WeightFormat:
    if name not in WEIGHT_FORMATS:
        raise KVFlashError(f"unknown weight format {name!r}; choose one of {', '.join(WEIGHT_FORMATS)}")
    return WEIGHT_FORMATS[name]


def stored_shape(format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """[..., out, in] -> [..., out, row bytes]."""
    stored = weight_format(format)
    if shape[-1] % stored.block_weights:
        raise KVFlashError(f"{format} needs rows of a multiple of {stored.block_weights} weights, not {shape[-1]}")
    return (*shape[:-1], stored.row_bytes(shape[-1]))


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """A matrix of weights, or a stack of them, in one of ggml's formats. The ops take it in place of an array.

    Weight blocks run along a row, so rows and experts can be indexed and sliced, and columns cannot.
    """

    format: str  # such as "q4_k"
    blocks: np.ndarray  # uint8 [..., out, row bytes], as in a GGUF file
    shape: tuple[int, ...]  # [..., out, in]
    unrounded: bool = False  # forbids a kernel to round activations or weights for speed; NumPy never does

    def __post_init__(self) -> None:
        wanted = stored_shape(self.format, self.shape)
        if self.blocks.dtype != np.uint8 or self.blocks.shape != wanted:
            raise KVFlashError(
                f"{self.format} weights of shape {list(self.shape)} are stored as uint8 {list(wanted)}, "
                f"not {self.blocks.dtype} {list(self.blocks.shape)}"
            )

    @property
    def dtype(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.format]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray | tuple) -> "QuantisedMatrix":
        axes = index if isinstance(index, tuple) else (index,)
        if len(axes) >= self.ndim or any(axis is Ellipsis for axis in axes):
            raise KVFlashError(f"the columns of a {self.format} matrix cannot be indexed")
        blocks = self.blocks[index]
        return replace(self, blocks=blocks, shape=(*blocks.shape[:-1], self.shape[-1]))

    def dequantise(self) -> np.ndarray:
        """float32 [..., out, in]."""
        return self.dtype.dequantise(self.blocks)


Matrix: TypeAlias = np.ndarray | QuantisedMatrix


def widened(weights: Matrix) -> np.ndarray:
    """The weights in float32, which holds every stored type without loss."""
    return weights.dequantise() if isinstance(weights, QuantisedMatrix) else weights.astype(np.float32, copy=False)


def random_matrix(format: str, shape: tuple[int, ...], deviation: float, seed: int) -> QuantisedMatrix:
    """A quantised matrix of random codes, with a mean of 0 and a standard deviation of about `deviation`."""
    stored, size = weight_format(format), stored_shape(format, shape)
    scales = {field: deviation * value for field, value in _unit_scales(format).items()}
    blocks = _random_blocks(stored, math.prod(shape) // stored.block_weights, scales, seed)
    signs = np.random.default_rng([seed, 1]).choice(np.array([-1, 1], np.float16), (len(blocks), 1))
    for field in scales:  # random signs make any remaining mean cancel between weight blocks
        blocks[field] *= signs
    return QuantisedMatrix(format, blocks.view(np.uint8).reshape(size), tuple(shape))


def _random_blocks(stored: WeightFormat, count: int, scales: dict[str, float], seed: int) -> np.ndarray:
    blocks = np.random.default_rng(seed).integers(0, 256, count * stored.block_bytes, np.uint8).view(stored.layout)
    for field, value in scales.items():
        blocks[field] = value
    return blocks


@cache
def _unit_scales(format: str) -> dict[str, float]:
    """Values for a weight block's scale and any offset that give random codes a mean of 0 and an RMS of 1."""
    stored = WEIGHT_FORMATS[format]

    def sample(**scales: float) -> np.ndarray:
        return stored.decode(_random_blocks(stored, 256, scales, seed=0))

    scales = {"d": 1.0}
    for offset in {"m", "dmin"}.intersection(stored.layout.names or ()):
        scales[offset] = -float(sample(d=1, **{offset: 0}).mean() / sample(d=0, **{offset: 1}).mean())
    size = math.sqrt(np.square(sample(**scales)).mean())
    return {field: value / size for field, value in scales.items()}
