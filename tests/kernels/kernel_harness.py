"""Running the twins on NumPy arguments, in the simulator or on a GPU, and comparing what comes back."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from kernel_cases import CASES

from refimpl import ops as numpy_ops
from refimpl.ops.formats.weights import QuantisedMatrix


def switch_simulator_on():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"


@contextmanager
def simulated_process():
    """The simulator is switched on at import, so this gives a way to call functions in a process of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=switch_simulator_on) as worker:
        yield lambda function, *args, **settings: worker.submit(function, *args, **settings).result()


def map_arrays(function, value):
    """`value`, with `function` applied to each array in it."""
    if isinstance(value, tuple):
        items = [map_arrays(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return function(value) if hasattr(value, "strides") else value


def arrays_in(value):
    found = []
    map_arrays(found.append, value)
    return found


def owner(array):
    """All the memory that `array` is a view of, as bytes."""
    return (array if array.base is None else array.base).reshape(-1).view(np.uint8)


def twin(name):
    """An op by its name, one rung of it by "op/rung", or that of `precise=False` by "op/one_term"."""
    from cuda_kernels import ops
    from cuda_kernels.ops import one_term

    op, _, rung = name.partition("/")
    function = {"": getattr(ops, op), "one_term": getattr(one_term.OPS, op), **ops.LADDERS.get(op, {})}[rung]
    return lambda *arguments, **options: function(*map(packed, arguments), **options)


@lru_cache(maxsize=8)  # a graph cannot record the packing, so it must find the matrices of its first run
def _pack(matrix):
    from cuda_kernels.ops.quantised.packing import pack

    return pack(matrix)


def packed(argument):
    return _pack(argument) if isinstance(argument, QuantisedMatrix) else argument


def in_simulator(op, *arguments, **options):
    return twin(op)(*arguments, **options)


def on_gpu(op, *arguments, **options):
    """As `in_simulator`: views keep their strides and alignment, and what the op writes shows in `arguments`."""
    import cupy

    buffers = {}

    def upload(array):
        if array.size == 0:
            return cupy.empty(array.shape, array.dtype)
        memory = owner(array)
        _, copy = buffers.setdefault(memory.ctypes.data, (memory, cupy.asarray(memory)))
        return cupy.ndarray(
            array.shape, array.dtype, copy.data + (array.ctypes.data - memory.ctypes.data), array.strides
        )

    allocate = cupy.cuda.get_allocator()

    def poisoned(size):  # so that an element that no thread writes cannot pass by luck
        memory = allocate(size)
        memory.memset_async(0xFF, size)
        return memory

    on_device = map_arrays(upload, arguments)
    with cupy.cuda.using_allocator(poisoned):
        result = twin(op)(*on_device, **options)
    for memory, copy in buffers.values():
        memory[:] = copy.get()
    return map_arrays(cupy.asnumpy, result)


def assert_close(actual, expected, tolerance, what="the result"):
    """A tolerance of 0 means the same bytes. Any other fails on NaN."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if tolerance == 0 or expected.dtype.kind != "f":
        bits = f"u{expected.itemsize}"
        wrong = actual.view(bits) != expected.view(bits)
    else:
        wrong = ~(np.abs(actual - expected) <= tolerance * np.abs(expected).max())
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {wrong.sum()} of {wrong.size} places; "
            f"at {place} it is {actual[place]!r} and should be {expected[place]!r}"
        )


def fits_the_card(name, card=None):
    """Rungs 10 and 11 need sm_90 itself, and rung 9's tiles for heads of 512 more shared memory than sm_75 has."""
    from cuda_kernels.runtime import backend

    card = card or backend()
    if re.search("rung1[01]", name):
        return card.capability == (9, 0)
    return not re.search("rung9.*two-slices", name) or card.shared_bytes > 64 << 10


def check_case(run, name):
    check(run, CASES[name])


def check(run, case):
    """The twin returns what the NumPy op does, writes what it does, and writes nothing else. Gives its result."""
    before, theirs, ours = case.arguments(), case.arguments(), case.arguments()
    expected, actual = getattr(numpy_ops, case.op)(*theirs), run(case.twin, *ours)
    for got, wanted in zip(arrays_in(actual), arrays_in(expected), strict=True):
        assert_close(got, wanted, case.tolerance)

    arguments = list(enumerate(zip(arrays_in(ours), arrays_in(theirs), arrays_in(before), strict=True)))
    for index, (got, wanted, original) in arguments:
        if wanted.tobytes() != original.tobytes():
            assert_close(got, wanted, case.tolerance, f"array argument {index}")
            got[...] = original
    for index, (got, _, original) in arguments:
        assert_close(owner(got), owner(original), 0, f"the memory around array argument {index}")
    return actual
