"""The header of a GGUF file: its keys, and the table that says where each tensor lies.

    "GGUF", version, tensor count, key count | keys | tensor table | padding | tensor data

Everything is little-endian. No count or offset is believed until it has been checked against the file's size.
"""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from refimpl.checkpoints.stored_types import GGML_TYPES, block_weights, stored_bytes
from refimpl.support.errors import KVFlashError

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct's codes
STRING, ARRAY = 8, 9
UNSUPPORTED_TYPES = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4",
}  # fmt: skip

# Far above any real model's. In a file of many GiB, its size alone would not stop an absurd count.
MOST_ENTRIES = 1 << 17
LONGEST_ARRAY = 1 << 22
LONGEST_HEADER = 1 << 28
LONGEST_NAME = 1 << 10


class Content(Protocol):
    """A file's bytes, which may be memory-mapped or still on a server."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Any: ...


class Entry(NamedTuple):
    """One tensor."""

    type: str  # such as "f16" or "q4_k"
    shape: tuple[int, ...]  # outermost first, as in NumPy; the file lists it the other way round
    start: int  # its bytes in the file
    stop: int


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of strings, left as bytes: a vocabulary is most of a header, and only the tokenizer wants it."""

    count: int
    packed: bytes  # each string is a u64 length and UTF-8

    def decoded(self) -> list[str]:
        strings, stop, packed, length_at = [], 0, self.packed, struct.Struct("<Q").unpack_from
        for _ in range(self.count):
            start = stop + 8
            stop = start + length_at(packed, stop)[0]
            strings.append(packed[start:stop].decode())
        return strings

    def first(self, count: int) -> "Strings":
        stop, length_at = 0, struct.Struct("<Q").unpack_from
        for _ in range(count):
            stop += 8 + length_at(self.packed, stop)[0]
        return Strings(count, self.packed[:stop])

    def __repr__(self) -> str:
        return f"a list of {self.count:,} strings"


class Header(NamedTuple):
    keys: dict[str, Any]  # numbers, booleans, strings, NumPy arrays and `Strings`
    tensors: dict[str, Entry]


def read_header(content: Content, name: str) -> Header:
    """`name` is what messages call the file."""
    return _Reader(content, name).header()


class _Reader:
    def __init__(self, content: Content, name: str) -> None:
        self.content, self.name, self.size = content, name, len(content)
        self.buffer, self.position = b"", 0  # the start of the file, as far as it has been needed

    def header(self) -> Header:
        if self.take(4) != b"GGUF":
            raise KVFlashError(f"{self.name} is not a GGUF file: it does not begin with those four letters")
        if (version := self.number("I")) not in (2, 3):
            raise KVFlashError(f"{self.name} is GGUF version {version}; kvflash reads 2 and 3, little-endian")
        tensor_count = self.count("tensors", least_bytes_each=32, most=MOST_ENTRIES)
        key_count = self.count("keys", least_bytes_each=13, most=MOST_ENTRIES)

        keys: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.new_name(keys)
            keys[key] = self.value(key)
        table: dict[str, Entry] = {}
        for _ in range(tensor_count):
            tensor = self.new_name(table)
            table[tensor] = self.entry(tensor)
        return Header(keys, self.placed(table, keys.get("general.alignment", 32)))

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind in SCALARS:
            return self.number(SCALARS[kind])
        if kind == STRING:
            return self.string(f"bytes in {key}", LONGEST_HEADER)
        if kind != ARRAY:
            self.refuse(f"{key} has the unknown value type {kind}")
        kind = self.number("I")
        if kind == STRING:
            return self.strings(key)
        if kind not in SCALARS:
            self.refuse(f"{key} is an array of value type {kind}")
        dtype = np.dtype("<" + SCALARS[kind])
        return np.frombuffer(self.take(dtype.itemsize * self.count(f"items in {key}", dtype.itemsize)), dtype)

    def strings(self, key: str) -> Strings:
        count, length_at = self.count(f"strings in {key}", least_bytes_each=8), struct.Struct("<Q").unpack_from
        stop, buffered = self.position, 0
        for _ in range(count):
            if stop + 8 > buffered:
                buffered = self.reach(stop + 8)
            stop += 8 + length_at(self.buffer, stop)[0]
        return Strings(count, self.take(stop - self.position))

    def entry(self, tensor: str) -> Entry:
        """Its offsets still count from the start of the data."""
        if not 1 <= (rank := self.number("I")) <= 4:
            self.refuse(f"tensor {tensor} claims {rank:,} axes")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        type_id, offset = self.number("I"), self.number("Q")
        if type_id not in GGML_TYPES:
            raise KVFlashError(
                f"tensor {tensor} in {self.name} has the type {UNSUPPORTED_TYPES.get(type_id, type_id)}; "
                f"kvflash reads {', '.join(GGML_TYPES.values()).upper()}"
            )
        stored = GGML_TYPES[type_id]
        if not 0 < math.prod(shape) < 2**48 or shape[-1] % block_weights(stored):
            self.refuse(f"tensor {tensor} claims the shape {list(shape)} in {stored.upper()}")
        return Entry(stored, shape, offset, offset + stored_bytes(stored, shape))

    def placed(self, table: dict[str, Entry], alignment: Any) -> dict[str, Entry]:
        """The table with offsets from the start of the file, once it is sure that each tensor has bytes of its own."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self.refuse("general.alignment is no power of two")
        data = -(-self.position // alignment) * alignment
        in_order = sorted(table, key=lambda tensor: table[tensor].start)
        for tensor in in_order:
            if data + table[tensor].stop > self.size:
                self.refuse(f"tensor {tensor} ends at byte {data + table[tensor].stop:,} of {self.size:,}")
            if table[tensor].start % alignment:
                self.refuse(f"tensor {tensor} does not start at a multiple of {alignment}")
        for one, following in itertools.pairwise(in_order):
            if table[one].stop > table[following].start:
                self.refuse(f"tensors {one} and {following} overlap")
        return {name: e._replace(start=data + e.start, stop=data + e.stop) for name, e in table.items()}

    def new_name(self, taken: dict[str, Any]) -> str:
        name = self.string("bytes in a name", LONGEST_NAME)
        if not name.isprintable():
            self.refuse(f"{name[:40]!r} is no name")
        if name in taken:
            self.refuse(f"{name} comes twice")
        return name

    def string(self, what: str, longest: int) -> str:
        try:
            return self.take(self.count(what, least_bytes_each=1, most=longest)).decode()
        except UnicodeDecodeError:
            self.refuse(f"the {what} are not UTF-8")

    def count(self, what: str, least_bytes_each: int, most: int = LONGEST_ARRAY) -> int:
        count = self.number("Q")
        if count > most or count * least_bytes_each > self.size - self.position:
            self.refuse(f"it claims {count:,} {what}, and is {self.size:,} bytes long")
        return count

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def take(self, size: int) -> bytes:
        self.reach(self.position + size)
        self.position += size
        return self.buffer[self.position - size : self.position]

    def reach(self, stop: int) -> int:
        """Buffer the file up to `stop` at least, doubling so that a server is asked only a few times."""
        if stop > min(self.size, LONGEST_HEADER):
            self.refuse(f"its header runs to byte {stop:,} of {self.size:,}")
        if stop > len(self.buffer):
            self.buffer += self.content[len(self.buffer) : min(max(2 * stop, 1 << 16), self.size)]
        return len(self.buffer)

    def refuse(self, why: str) -> NoReturn:
        raise KVFlashError(f"{self.name} is cut off or damaged ({why}); download it again")
