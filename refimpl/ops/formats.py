"""The four formats that keys and values are stored in.

q8_0 and q4_0 take ggml's values: each group of 32 elements shares one float16 scale. The layout is
ours: scales lie apart from codes, so that a kernel's wide loads stay aligned.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refimpl.errors import KVFlashError

GROUP = 32  # elements that share a scale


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


@dataclass(frozen=True)
class KVFormat:
    name: str
    code_dtype: type[np.generic]
    bits: int  # per element, scales aside
    quantise: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None

    @property
    def quantised(self) -> bool:
        return self.quantise is not None

    def codes_per_row(self, head_size: int) -> int:
        return head_size // 2 if self.bits == 4 else head_size

    def scales_per_row(self, head_size: int) -> int:
        return head_size // GROUP if self.quantised else 0

    def row_bytes(self, head_size: int) -> int:
        """The bytes of one head's key, or value, at one position."""
        if self.quantised and head_size % GROUP:
            raise KVFlashError(
                f"{self.name} needs a head size that is a multiple of {GROUP}, "
                f"and this model's is {head_size}; use f16 or f32"
            )
        return head_size * self.bits // 8 + 2 * self.scales_per_row(head_size)

    def encode(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """float32 [..., D] -> codes and scales."""
        if self.quantise is None:
            return x.astype(self.code_dtype, copy=False), np.empty((*x.shape[:-1], 0), np.float16)
        return self.quantise(x)

    def decode(self, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Codes and scales -> float32 [..., D]."""
        if self.bits == 4:
            halves = np.stack([codes & 15, codes >> 4], axis=-1)
            codes = halves.reshape(*codes.shape[:-1], 2 * codes.shape[-1]).astype(np.int8) - 8
        x = codes.astype(np.float32, copy=False)
        if not self.quantised:
            return x
        with np.errstate(invalid="ignore"):  # a slot that nobody will look at may hold any bytes
            return (_groups(x) * scales.astype(np.float32)[..., None]).reshape(x.shape)


FORMATS = {
    "f32": KVFormat("f32", np.float32, 32),
    "f16": KVFormat("f16", np.float16, 16),
    "q8_0": KVFormat("q8_0", np.int8, 8, quantise_q8_0),
    "q4_0": KVFormat("q4_0", np.uint8, 4, quantise_q4_0),
}


def kv_format(name: object) -> KVFormat:
    if not isinstance(name, str) or name not in FORMATS:
        raise KVFlashError(f"unknown KV format {name!r}; choose one of {', '.join(FORMATS)}")
    return FORMATS[name]
