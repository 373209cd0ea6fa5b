"""The formats that keys and values are stored in. Each says how it encodes and decodes a row, and in how many bytes.

q8_0 and q4_0 take ggml's values: each group of 32 elements shares one float16 scale. The layout is
ours: scales lie apart from codes, so that a kernel's wide loads stay aligned. tq3_0 is in `tq3.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refimpl.ops.formats import tq3
from refimpl.ops.types import Rotation
from refimpl.support.errors import KVFlashError

GROUP = 32  # elements for each stored scale


def _groups(x: np.ndarray) -> np.ndarray:
    """[..., D] -> [..., D / 32, 32]."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)


def _reciprocal(scales: np.ndarray) -> np.ndarray:
    """1 / scale, but 0 for a scale so small that it is stored as 0 anyway."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny)


def quantise_q8_0(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """float32 [..., D] -> int8 codes [..., D], float16 scales [..., D / 32]. The largest magnitude becomes 127."""
    groups = _groups(x)
    scales = np.abs(groups).max(axis=-1) / np.float32(127)
    steps = groups * _reciprocal(scales)[..., None]
    whole = np.trunc(steps)
    codes = whole + np.trunc(2 * (steps - whole))  # halves round away from zero, as in C; np.rint rounds to even
    return codes.astype(np.int8).reshape(x.shape), scales.astype(np.float16)


def quantise_q4_0(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """float32 [..., D] -> uint8 codes [..., D / 2], float16 scales [..., D / 32].

    Codes 0 to 15 mean -8 to 7, and the first element of largest magnitude becomes -8, whatever its sign.
    Byte `i` holds element `2i` in its low half and element `2i + 1` in its high half.
    """
    groups = _groups(x)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
    scales = peaks / np.float32(-8)
    steps = groups * _reciprocal(scales)[..., None] + np.float32(8.5)
    codes = np.minimum(steps, 15).astype(np.uint8).reshape(x.shape)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.astype(np.float16)


def _as_float32(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.float32, copy=False)


def _q4_0_levels(codes: np.ndarray) -> np.ndarray:
    """uint8 [..., D / 2] -> float32 [..., D]."""
    halves = np.stack([codes & 15, codes >> 4], axis=-1)
    return _as_float32(halves.reshape(*codes.shape[:-1], 2 * codes.shape[-1]).astype(np.int8) - 8)


@dataclass(frozen=True)
class KVFormat:
    """One storage format for keys and values. Rows may be stored rotated: `decode` leaves that to `ops.rotate`."""

    name: str
    code_dtype: type[np.generic]
    bits: int  # per element, scales aside
    group: int = 1  # elements that are encoded together
    quantise: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    levels: Callable[[np.ndarray], np.ndarray] = _as_float32  # codes -> what the scales multiply, [..., D]
    key_rotation: Rotation = None  # queries get it too, which keeps their dot products
    value_rotation: Rotation = None  # it is undone once, on attention's output
    rotates_itself: bool = False  # whether `quantise` does the rotating

    @property
    def quantised(self) -> bool:
        return self.quantise is not None

    @property
    def rotation_before_encoding(self) -> Rotation:
        """The rotation that the caller must apply to keys before `encode`. Values never need one."""
        return None if self.rotates_itself else self.key_rotation

    def code_bytes(self, elements: int) -> int:
        return elements * self.bits // 8

    def codes_per_row(self, head_size: int) -> int:
        return self.code_bytes(head_size) // np.dtype(self.code_dtype).itemsize

    def head_size(self, codes_per_row: int) -> int:
        return codes_per_row * np.dtype(self.code_dtype).itemsize * 8 // self.bits

    def scales_per_row(self, head_size: int) -> int:
        return head_size // GROUP if self.quantised else 0

    def row_bytes(self, head_size: int) -> int:
        """The bytes of one head's key, or value, at one position."""
        if head_size % self.group:
            *others, last = (name for name, other in FORMATS.items() if head_size % other.group == 0)
            raise KVFlashError(
                f"{self.name} needs a head size that is a multiple of {self.group}, "
                f"and this model's is {head_size}; use {', '.join(others)} or {last}"
            )
        return self.code_bytes(head_size) + 2 * self.scales_per_row(head_size)

    def encode(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """float32 [..., D] -> codes and scales."""
        if self.quantise is None:
            return x.astype(self.code_dtype, copy=False), np.empty((*x.shape[:-1], 0), np.float16)
        return self.quantise(x)

    def decode(self, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Codes and scales -> float32 [..., D]."""
        x = self.levels(codes)
        if not self.quantised:
            return x
        with np.errstate(invalid="ignore"):  # a masked slot may hold any bytes
            return (_groups(x) * scales.astype(np.float32)[..., None]).reshape(x.shape)


FORMATS = {
    "f32": KVFormat("f32", np.float32, 32),
    "f16": KVFormat("f16", np.float16, 16),
    "q8_0": KVFormat("q8_0", np.int8, 8, GROUP, quantise_q8_0, key_rotation="hadamard"),
    "q4_0": KVFormat("q4_0", np.uint8, 4, GROUP, quantise_q4_0, _q4_0_levels, key_rotation="hadamard"),
    "tq3_0": KVFormat(
        "tq3_0", np.uint8, 3, tq3.GROUP, tq3.quantise, tq3.levels, "randomised", "randomised", rotates_itself=True
    ),
}


def kv_format(name: object) -> KVFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise KVFlashError(f"unknown KV format {name!r}; choose one of {', '.join(FORMATS)}")
    return FORMATS[name]
