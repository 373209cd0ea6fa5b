"""A safetensors file with a checksum, written and read piece by piece.

The safetensors library opens these files, but it writes only tensors that are whole in memory, and a cache's
chunks must not be gathered into a second copy. So the container is written out here: it is only a header's
length, the header as JSON, and the tensors' bytes.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import xxhash

from refimpl.support.errors import KVFlashError
from refimpl.support.output_files import Kind, replacing

DTYPES = {
    name: np.dtype(code)
    for name, code in {
        "BOOL": "?", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8", "I8": "i1", "I16": "<i2", "I32": "<i4",
        "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8",
    }.items()
}  # fmt: skip
CHECKSUM, CHECKSUM_BYTES = "checksum", 16  # the last tensor: XXH3-128 of every byte before it, the header's too
MAX_HEADER_BYTES = 16 << 20


@dataclass(frozen=True)
class ByteRows:
    """A uint8 tensor [count, row_bytes] that is never in memory at once: `row(i)` fetches one row."""

    count: int
    row_bytes: int
    row: Callable[[int], np.ndarray]

    @property
    def nbytes(self) -> int:
        return self.count * self.row_bytes


Tensors: TypeAlias = dict[str, Any]  # of arrays and ByteRows


def nest(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def expect(tensors: Tensors, name: str, dtype: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A stored array, which must have this type and shape. With no shape, it must be a list."""
    array = tensors.get(name)
    if not isinstance(array, np.ndarray) or array.dtype != dtype or array.shape != (shape or (array.size,)):
        raise KVFlashError(f"its tensor {name} is missing or does not match its settings")
    return array


def tensor_file_kind(name: str, format: str) -> Kind:
    """Those whose metadata has this "format"."""
    return Kind(name, rb'.{8}\{"__metadata__":.*?"format": ?"%s"' % format.encode())


def write_tensor_file(path: Path, metadata: dict[str, str], tensors: Tensors) -> None:
    """Replace `path` in one step, with a file that only its owner may read. A failure leaves the old one whole."""
    header = _header(metadata, tensors)
    with replacing(path) as file:
        digest = xxhash.xxh3_128()
        for piece in _pieces(header, tensors):
            digest.update(piece)
            file.write(piece)
        file.write(digest.digest())


def _header(metadata: dict[str, str], tensors: Tensors) -> bytes:
    streamed = [name for name, tensor in tensors.items() if isinstance(tensor, ByteRows)]
    header: dict[str, Any] = {"__metadata__": metadata | {"streamed": json.dumps(streamed)}}
    names, offset = {dtype: name for name, dtype in DTYPES.items()}, 0
    shape: tuple[int, ...]
    for name, tensor in (tensors | {CHECKSUM: np.empty(CHECKSUM_BYTES, np.uint8)}).items():
        if isinstance(tensor, ByteRows):
            dtype, shape = DTYPES["U8"], (tensor.count, tensor.row_bytes)
        elif isinstance(tensor, np.ndarray) and tensor.dtype in names:
            dtype, shape = tensor.dtype, tensor.shape
        else:
            raise KVFlashError(f"cannot save {name}: it must be a NumPy array of numbers or booleans")
        size = math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": names[dtype], "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise KVFlashError(f"cannot save {len(tensors):,} separate arrays; stack them into a few")
    return len(text).to_bytes(8, "little") + text


def _pieces(header: bytes, tensors: Tensors) -> Iterator[Any]:
    yield header
    for tensor in tensors.values():
        for array in map(tensor.row, range(tensor.count)) if isinstance(tensor, ByteRows) else [tensor]:
            yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class TensorFile:
    """An open file of tensors. Its header must fit its real size, so no claim in it can cause a large allocation.

    Anything wrong raises ValueError, with words that follow "the file ...".
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._data_start = 8 + int.from_bytes(file.read(8), "little")
        if self._data_start > MAX_HEADER_BYTES + 8:
            raise ValueError("does not start with a header of a believable size")
        if self._data_start > self._size:
            raise ValueError("is cut off in its header")
        try:
            self._entries = json.loads(file.read(self._data_start - 8))
            self.metadata: dict[str, str] = dict(self._entries.pop("__metadata__", {}))
            end = self._data_start + self._claimed_bytes()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError("has a damaged header") from error
        if end > self._size:
            raise ValueError(f"is cut off: it has {self._size:,} bytes and its header claims {end:,}")
        if end < self._size:
            raise ValueError(f"is damaged: it has {self._size - end:,} bytes more than its header claims")

    def read(self) -> Tensors:
        """Verify the checksum, and only then hand anything out. ByteRows work while the file is open."""
        digest, piece = xxhash.xxh3_128(), np.empty(1 << 20, np.uint8)
        end = self._size - CHECKSUM_BYTES
        for offset in range(0, end, len(piece)):
            digest.update(self._read_into(piece[: end - offset], offset).data)
        if self._file.read() != digest.digest():
            raise ValueError("is damaged: its checksum does not match")

        tensors: Tensors = {}
        streamed = json.loads(self.metadata["streamed"])
        for name, entry in self._entries.items():
            start = self._data_start + entry["data_offsets"][0]
            if name in streamed:
                count, row_bytes = entry["shape"]
                tensors[name] = ByteRows(count, row_bytes, partial(self._row, start, row_bytes))
            elif name != CHECKSUM:
                tensors[name] = self._read_into(np.empty(entry["shape"], DTYPES[entry["dtype"]]), start)
        return tensors

    def _claimed_bytes(self) -> int:
        end = 0
        for entry in sorted(self._entries.values(), key=lambda entry: entry["data_offsets"]):
            if not all(type(n) is int and n >= 0 for n in [*entry["shape"], *entry["data_offsets"]]):
                raise ValueError("a size is not a whole number")
            size = math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize
            if entry["data_offsets"] != [end, end + size]:
                raise ValueError("the tensors do not lie end to end")
            end += size
        return end

    def _row(self, start: int, row_bytes: int, index: int) -> np.ndarray:
        return self._read_into(np.empty(row_bytes, np.uint8), start + index * row_bytes)

    def _read_into(self, array: np.ndarray, offset: int) -> np.ndarray:
        self._file.seek(offset)
        if self._file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError("was cut off while it was being read")
        return array
