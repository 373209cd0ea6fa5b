"""The small ops. For one token, NumPy's dozen calls in each cost more than their arithmetic."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import types

from refimpl import ops
from refimpl.cpu_kernels.compiling import kernel, reads, writes
from refimpl.cpu_kernels.vectors import LANES, Array, constant, exp, loop, vectorised
from refimpl.ops.rows import check_slots
from refimpl.ops.types import Activation, Rows


@vectorised
def _gate_all(activation: str, x: Array, gates: Array, out: Array) -> None:
    """SiLU is g * sigmoid(g), and GELU's tanh form is g * sigmoid(a cubic of g)."""
    with loop(x.shape[0] // LANES) as step:
        g = gates[step * LANES].load()
        inner = g if activation == "silu" else (g * g).times_plus(0.044715, 1) * g * (2 * math.sqrt(2 / math.pi))
        negative = inner < 0
        small = exp(negative.choose(inner, inner * -1))  # so that nothing overflows
        sigmoid = negative.choose(small, constant([1] * LANES)) / (small + 1)
        out[step * LANES].store(x[step * LANES].load() * (g * sigmoid))


@cache
def _gate(activation: str) -> Any:
    @kernel(reads(np.float32, 1), reads(np.float32, 1), writes(np.float32, 1), variant=activation)
    def gate(x: np.ndarray, gates: np.ndarray, out: np.ndarray) -> None:
        _gate_all(activation, x, gates, out)

    return gate


def gate(x: np.ndarray, gates: np.ndarray, activation: Activation) -> np.ndarray:
    if activation not in ("silu", "gelu") or x.shape != gates.shape or x.shape[-1] % LANES:
        return ops.gate(x, gates, activation)
    out = np.empty(x.shape, np.float32)
    _gate(activation)(x.ravel(), gates.ravel(), out.ravel())
    return out


@kernel(reads(np.float32, 2), reads(np.float32, 1), types.float32, writes(np.float32, 2), fastmath={"reassoc"})
def _rms_norm(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    rows, size = x.shape
    for row in range(rows):
        squares = np.float32(0)
        for i in range(size):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1) / np.sqrt(squares / np.float32(size) + eps)
        for i in range(size):
            out[row, i] = x[row, i] * scale * weight[i]


def rms_norm(x: np.ndarray, weight: np.ndarray | None, eps: float) -> np.ndarray:
    if weight is None or weight.shape != x.shape[-1:]:
        return ops.rms_norm(x, weight, eps)
    out = np.empty(x.shape, np.float32)
    _rms_norm(x.ravel().reshape(-1, len(weight)), weight.ravel(), eps, out.reshape(-1, len(weight)))
    return out


@lru_cache(maxsize=4)  # every layer of a kind asks for the same
def _turns(positions: bytes, frequencies: bytes, gain: float) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines, each [T, P]."""
    angles = np.frombuffer(positions, np.float32)[:, None] * np.frombuffer(frequencies, np.float32)
    return np.cos(angles) * np.float32(gain), np.sin(angles) * np.float32(gain)


@kernel(writes(np.float32, 3), reads(np.float32, 2), reads(np.float32, 2))
def _turn(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    pairs = cos.shape[1]
    for token in range(len(x)):
        for head in range(x.shape[1]):
            first, second = x[token, head, :pairs], x[token, head, pairs:]
            for i in range(pairs):
                a, b = first[i], second[i]
                first[i], second[i] = a * cos[token, i] - b * sin[token, i], b * cos[token, i] + a * sin[token, i]


def rope(x: np.ndarray, positions: np.ndarray, frequencies: np.ndarray, gain: float = 1.0) -> np.ndarray:
    if len(positions) != len(x) or 2 * len(frequencies) > x.shape[2] or len(x) > 1024:  # too long to keep its turns
        return ops.rope(x, positions, frequencies, gain)
    out = x.copy()
    _turn(out, *_turns(positions.astype(np.float32).tobytes(), frequencies.tobytes(), gain))
    return out


@kernel(writes(np.float32, 4, "A"), reads(np.float32, 3, "A"), reads(np.int32, 1, "A"))
def _set_rows(codes: np.ndarray, x: np.ndarray, slots: np.ndarray) -> bool:
    blocks, heads, chunk, size = codes.shape
    for slot in slots:
        if not 0 <= slot < blocks * chunk:
            return False
    for token, slot in enumerate(slots):
        for head in range(heads):
            for i in range(size):
                codes[slot // chunk, head, slot % chunk, i] = x[token, head, i]
    return True


def set_rows(rows: Rows, x: np.ndarray, slots: np.ndarray, *, trusted: bool = False) -> None:
    if rows.format != "f32" or x.shape != (len(slots), *rows.codes.shape[1::2]):
        ops.set_rows(rows, x, slots)
    elif not _set_rows(rows.codes, x, slots):
        check_slots(rows, slots)  # which says what is wrong
