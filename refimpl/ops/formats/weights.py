"""Weights that stay quantised in memory. `weight_blocks.py` defines the formats."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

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
    count = math.prod(shape) // stored.block_weights
    signs = np.random.default_rng([seed, 1]).choice([-1.0, 1.0], (count, 1))  # so that any remaining mean cancels
    blocks = _random_blocks(stored, count, {field: value * signs for field, value in scales.items()}, seed)
    return QuantisedMatrix(format, blocks.view(np.uint8).reshape(size), tuple(shape))


def _random_blocks(stored: WeightFormat, count: int, scales: Mapping[str, Any], seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, count * stored.block_bytes, np.uint8).view(stored.layout)
    for field, value in scales.items():
        if stored.name == "mxfp4":  # a power of two: the one below or above, so that the mean square is right
            power = np.floor(np.log2(np.maximum(np.abs(value), 2.0**-128)))
            blocks["e"] = 128 + power + (3 * rng.random((count, 1)) < np.square(value) / 4**power - 1)
        elif stored.name == "iq1_m":
            quarters = np.asarray(value, np.float16).view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16)
            blocks["scales"] = (blocks["scales"].view("<u2") & 0xFFF | quarters << 12).view(np.uint8)
        else:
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
