"""What an op refuses before it launches anything. A kernel checks no bounds, so a wrong shape would corrupt memory."""

from collections.abc import Collection

import numpy as np

from cuda_kernels.runtime import BFLOAT16, backend
from refimpl.ops.formats.kv import kv_format
from refimpl.ops.types import Array, Rows
from refimpl.support.errors import KVFlashError

FLOAT32, INT32 = (np.dtype(np.float32),), (np.dtype(np.int32),)
WEIGHT_TYPES = (BFLOAT16, np.dtype(np.float16), np.dtype(np.float32))
MAX_HEAD_SIZE = 512  # kernels keep a head in shared memory

Shape = tuple[int | None, ...]  # None is any length


def require(condition: bool, message: str) -> None:
    if not condition:
        raise KVFlashError(message)


def expect(name: str, array: Array, shape: Shape | None, dtypes: Collection[np.dtype] = FLOAT32) -> tuple[int, ...]:
    """Return the shape of `array`, or refuse it by name. With no `shape`, any with an axis will do."""
    kind = backend().arrays.ndarray
    if not isinstance(array, kind):
        raise KVFlashError(f"{name} must be a {kind.__module__} array, not {type(array)}; upload it first")
    if array.dtype not in dtypes:
        raise KVFlashError(f"{name} must be {' or '.join(map(str, dtypes))}, not {array.dtype}")
    expect_shape(name, array.shape, (None,) * max(array.ndim, 1) if shape is None else shape)
    if array.size and any(offset % array.itemsize for offset in (backend().address(array), *array.strides)):
        raise KVFlashError(f"{name} must be aligned to its {array.itemsize}-byte elements")
    return array.shape


def expect_shape(name: str, actual: tuple[int, ...], shape: Shape) -> None:
    if len(actual) != len(shape) or any(want not in (None, got) for want, got in zip(shape, actual, strict=True)):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise KVFlashError(f"{name} must have the shape [{wanted}], not {list(actual)}")


def expect_rows(name: str, rows: Rows) -> tuple[int, int, int, int]:
    """Return B, G, C and D, or refuse `rows` by name."""
    stored = kv_format(rows.format)
    blocks, heads, chunk, codes = expect(f"{name}.codes", rows.codes, (None,) * 4, [np.dtype(stored.code_dtype)])
    size = stored.head_size(codes)
    require(rows.codes.size > 0, f"{name} must have room for at least one row")
    expect_head_size(size)
    stored.row_bytes(size)  # refuses a size that the format cannot hold
    expect(f"{name}.scales", rows.scales, (blocks, heads, chunk, stored.scales_per_row(size)), [np.dtype(np.float16)])
    require(_dense_blocks(rows.codes) and _dense_blocks(rows.scales), f"each block of {name} must be contiguous")
    return blocks, heads, chunk, size


def _dense_blocks(part: Array) -> bool:
    return part.size == 0 or part[0].flags.c_contiguous


def expect_head_size(size: int) -> None:
    require(1 <= size <= MAX_HEAD_SIZE, f"the GPU kernels take head sizes from 1 to {MAX_HEAD_SIZE}, not {size}")


def expect_groups(heads: int, kv_heads: int) -> int:
    """Return the number of heads that share each KV head."""
    require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads evenly")
    return heads // kv_heads


def expect_choice(name: str, choice: str, choices: Collection[str]) -> None:
    require(choice in choices, f"unknown {name} {choice!r}; choose one of {', '.join(choices)}")
