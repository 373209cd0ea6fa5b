"""SIMD vectors for Numba, whose own vectoriser gives up on unpacking bits and on tiles of registers.

A function marked `@vectorised` runs once, while a kernel is compiled. Its arithmetic on `Vector`s computes nothing: it
writes LLVM instructions, so its Python loops are unrolled, and only `loop` remains a loop. The instructions name no
processor. LLVM makes a vector of 16 floats one register of AVX-512, two of AVX2 or four of NEON.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod
from typing import Any

import numpy as np
import xxhash
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic
from numpy.typing import DTypeLike

LANES = 16
VECTOR = 4 * LANES  # bytes
ROUNDER = 1.5 * 2**23  # adding it to a float leaves the nearest whole number in the last bits
FEATURES = config.CPU_FEATURES or codegen.get_host_cpu_features()
MANY_REGISTERS = "+avx512f" in FEATURES  # room for 32 vectors, rather than 8
WIDENS_HALVES = "+f16c" in FEATURES or "+sse2" not in FEATURES  # all but old x86, for which LLVM would abort
LANE_TYPES = {"float32": ir.FloatType(), "float16": ir.HalfType(), "bool": ir.IntType(1)}
INT32, INT64, BYTE = ir.IntType(32), ir.IntType(64), ir.IntType(8)

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
binding.add_symbol("kvflash_halves", HALVES.ctypes.data)  # by name, as its address differs in the next process

_builder: ContextVar[Any] = ContextVar("builder")
builder = _builder.get  # LLVM's builder for the function that is being written


def _vector_type(dtype: DTypeLike, lanes: int) -> Any:
    return ir.VectorType(LANE_TYPES.get(np.dtype(dtype).name) or ir.IntType(8 * np.dtype(dtype).itemsize), lanes)


def _call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, name), arguments)


def constant(values: Any, dtype: DTypeLike = np.float32) -> "Vector":
    return Vector(ir.Constant(_vector_type(dtype, len(values)), np.asarray(values, dtype).tolist()), dtype)


class Vector:
    """Lanes of one type. As in NumPy, a number or a single lane is broadcast."""

    def __init__(self, value: Any, dtype: DTypeLike) -> None:
        self.value, self.dtype = value, np.dtype(dtype)

    def __len__(self) -> int:
        return self.value.type.count

    def __getitem__(self, lanes: int | slice | Sequence[int] | np.ndarray) -> "Vector":
        return self.join(self, np.atleast_1d(np.arange(len(self))[lanes]))

    def join(self, other: "Vector", lanes: Sequence[int] | np.ndarray) -> "Vector":
        """These lanes of the two vectors laid end to end."""
        return Vector(builder().shuffle_vector(self.value, other.value, constant(lanes, np.int32).value), self.dtype)

    def astype(self, dtype: DTypeLike) -> "Vector":
        """To a wider type, or from integers to floats and back."""
        kinds = self.dtype.kind + np.dtype(dtype).kind
        if self.dtype == dtype:
            return self
        convert = {"ff": "fpext", "if": "sitofp", "uf": "uitofp", "fi": "fptosi", "ii": "sext"}.get(kinds, "zext")
        return Vector(getattr(builder(), convert)(self.value, _vector_type(dtype, len(self))), dtype)

    def view(self, dtype: DTypeLike) -> "Vector":
        """The same bits as another type. As booleans, there is a lane for each bit."""
        bits = 8 * self.dtype.itemsize * len(self)
        lanes = bits if np.dtype(dtype) == bool else bits // (8 * np.dtype(dtype).itemsize)
        return Vector(builder().bitcast(self.value, _vector_type(dtype, lanes)), dtype)

    def times_plus(self, factor: Any, addend: Any) -> "Vector":
        """A fused multiply-add, if the processor has one."""
        operands = self._alike(factor, addend)
        kind = operands[0].type
        return Vector(_call(f"llvm.fmuladd.v{kind.count}f32", kind, *operands), self.dtype)

    def choose(self, if_true: "Vector", if_false: "Vector") -> "Vector":
        return Vector(builder().select(self.value, if_true.value, if_false.value), if_true.dtype)

    def _alike(self, *others: Any) -> list[Any]:
        vectors = [x if isinstance(x, Vector) else constant(np.atleast_1d(x), self.dtype) for x in (self, *others)]
        lanes = max(map(len, vectors))
        return [(x if len(x) == lanes else x[[0] * lanes]).value for x in vectors]

    def _apply(self, instruction: str, other: Any) -> "Vector":
        return Vector(getattr(builder(), "f" * (self.dtype.kind == "f") + instruction)(*self._alike(other)), self.dtype)

    __add__ = partialmethod(_apply, "add")
    __sub__ = partialmethod(_apply, "sub")
    __mul__ = partialmethod(_apply, "mul")
    __truediv__ = partialmethod(_apply, "div")
    __and__ = partialmethod(_apply, "and_")
    __or__ = partialmethod(_apply, "or_")
    __lshift__ = partialmethod(_apply, "shl")
    __rshift__ = partialmethod(_apply, "lshr")

    def __lt__(self, other: Any) -> "Vector":
        compare = builder().fcmp_ordered if self.dtype.kind == "f" else builder().icmp_signed
        return Vector(compare("<", *self._alike(other)), bool)


def exp(x: Vector) -> Vector:
    """For x <= 0, within 2e-7 of the answer; below -80 it is 0. With x = n ln 2 + r, it is 2^n times a series in r."""
    rounded = x.times_plus(1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = n.times_plus(0.693359375 - math.log(2), n.times_plus(-0.693359375, x))  # ln 2 in two parts, the first exact
    series = constant([1 / math.factorial(7)])
    for power in reversed(range(7)):
        series = series.times_plus(r, 1 / math.factorial(power))
    two_to_the_n = (rounded.view(np.int32) + 127 << 23).view(np.float32)
    return (x < -80).choose(constant([0] * len(x)), series * two_to_the_n)


def pair_products(one: Vector, other: Vector) -> Vector:
    """Two vectors of 32 int16 -> 16 int32, each the sum of two neighbours' products. On x86 it is one instruction."""
    products = one.astype(np.int32) * other.astype(np.int32)
    return products[0::2] + products[1::2]


def totals(vectors: list[Vector]) -> Vector:
    """Lane i is the sum of vector i. Halves of two vectors are added at once, which takes 3 instructions a vector.

    The order of the additions does not depend on how many vectors there are, and so neither do the bits.
    """
    count, run = len(vectors), LANES  # each sum is still spread over `run` neighbouring lanes
    while run > 1:
        halves = np.arange(2 * LANES).reshape(-1, 2, run // 2)
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            one.join(other, halves[:, 0].ravel()) + one.join(other, halves[:, 1].ravel()) for one, other in pairs
        ]
        run //= 2
    return vectors[0][:count]


class Index:
    """An integer that is known only when the kernel runs."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, Index) else INT64(value) if isinstance(value, int) else value

    def __add__(self, other: "Index | int") -> "Index":
        return Index(builder().add(self.value, Index(other).value))

    def __mul__(self, other: "Index | int") -> "Index":
        return Index(builder().mul(self.value, Index(other).value))

    def __floordiv__(self, other: int) -> "Index":
        return Index(builder().udiv(self.value, INT64(other)))


class Address:
    """A place in memory. Adding to it counts in bytes. Nothing checks its bounds."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = builder().bitcast(pointer, BYTE.as_pointer())

    def __add__(self, offset: Index | int) -> "Address":
        return Address(builder().gep(self.pointer, [Index(offset).value]))

    def load(self, dtype: DTypeLike = np.float32, lanes: int = LANES) -> Vector:
        pointer = builder().bitcast(self.pointer, _vector_type(dtype, lanes).as_pointer())
        return Vector(builder().load(pointer, align=1), dtype)

    def load_half(self) -> Vector:
        """One float16, as float32."""
        return half_from_bits(self.load(np.uint16, 1))

    def load_halves(self) -> Vector:
        """16 float16, as float32."""
        if WIDENS_HALVES:
            return self.load(np.float16).astype(np.float32)
        lanes = constant([0] * LANES)
        for lane in range(LANES):
            lanes = constant(np.arange(LANES) == lane, bool).choose((self + 2 * lane).load_half()[[0] * LANES], lanes)
        return lanes

    def load_index(self) -> Index:
        return Index(builder().load(builder().bitcast(self.pointer, INT64.as_pointer())))

    def store(self, vector: Vector) -> None:
        builder().store(vector.value, builder().bitcast(self.pointer, vector.value.type.as_pointer()), align=1)

    def prefetch(self) -> None:
        """Start bringing this line into the cache. It may lie outside any array."""
        _call("llvm.prefetch.p0", ir.VoidType(), self.pointer, INT32(0), INT32(3), INT32(1))


class Array:
    """A kernel's array. Indexing it, by its leading axes, gives an address."""

    def __init__(self, array: Any) -> None:
        self.start = Address(array.data)
        self.shape = [*map(Index, cgutils.unpack_tuple(builder(), array.shape))]
        self.strides = [*map(Index, cgutils.unpack_tuple(builder(), array.strides))]

    def __getitem__(self, indices: Any) -> Address:
        address = self.start
        for stride, index in zip(self.strides, indices if isinstance(indices, tuple) else [indices], strict=False):
            address += stride * index
        return address


def half_from_bits(bits: Vector) -> Vector:
    """One float16, as float32. Looking it up takes a load, and leaves the busy vector units alone."""
    module = builder().module
    table = module.globals.get("kvflash_halves") or ir.GlobalVariable(module, BYTE, "kvflash_halves")
    place = builder().zext(builder().extract_element(bits.value, INT32(0)), INT64)
    return (Address(table) + Index(place) * 4).load(np.float32, 1)


def _stored(table: np.ndarray) -> Address:
    """A constant in the kernel's memory. It is named after its bytes, so that all its look-ups share one copy."""
    name, content = f"table_{xxhash.xxh64_hexdigest(table.tobytes())}", bytearray(table.tobytes())
    if name not in builder().module.globals:
        cgutils.global_constant(builder(), name, cgutils.make_bytearray(content)).align = VECTOR
    return Address(builder().module.globals[name])


def look_up(table: np.ndarray, places: Vector) -> Vector:
    """table[places]. A table of up to 16 entries is one vector, and the look-up becomes a shuffle."""
    found = constant([0] * len(places), table.dtype).value
    if len(table) > LANES:
        stored = builder().bitcast(_stored(table).pointer, found.type.element.as_pointer())
    else:
        entries = constant(table, table.dtype).value
    for lane in map(INT32, range(len(places))):
        place = builder().extract_element(places.value, lane)
        if len(table) > LANES:
            entry = builder().load(builder().gep(stored, [place]))
        else:
            entry = builder().extract_element(entries, place)
        found = builder().insert_element(found, entry, lane)
    return Vector(found, table.dtype)


class Running:
    """A vector that changes in the course of a loop, such as a sum of products. It lives in a register."""

    def __init__(self, start: float = 0) -> None:
        self._place = cgutils.alloca_once_value(builder(), constant([start] * LANES).value)

    @property
    def lanes(self) -> Vector:
        return Vector(builder().load(self._place), np.float32)

    def set(self, lanes: Vector) -> None:
        builder().store(lanes.value, self._place)

    def add(self, one: Vector, times: Any) -> None:
        self.set(one.times_plus(times, self.lanes))


@contextmanager
def loop(count: Index) -> Iterator[Index]:
    with cgutils.for_range(builder(), count.value) as turn:
        yield Index(turn.index)


def call(function: Index, *arguments: Address | Index) -> None:
    """Call the machine code at an address."""
    values = [each.pointer if isinstance(each, Address) else each.value for each in arguments]
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder().call(builder().inttoptr(function.value, signature.as_pointer()), values)


def vectorised(write: Callable[..., None]) -> Any:
    """Make `write` callable from a kernel. Its arguments become `Array`, `Address` or `Index`; strings stay."""

    def lower(context: Any, own_builder: Any, signature: Any, arguments: Any) -> None:
        _builder.set(own_builder)

        def wrapped(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return Array(context.make_array(kind)(context, builder(), value))
            if kind == types.voidptr:
                return Address(value)
            if isinstance(kind, types.StringLiteral):
                return kind.literal_value
            return Index(context.cast(builder(), value, kind, types.int64))

        write(*map(wrapped, signature.args[0], cgutils.unpack_tuple(builder(), arguments[0])))

    def typed(context: Any, *kinds: Any) -> Any:
        return types.void(types.StarArgTuple(kinds)), lower

    return intrinsic(prefer_literal=True)(typed)
