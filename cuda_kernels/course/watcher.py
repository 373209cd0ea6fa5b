"""Recording every access that a simulated kernel makes to memory, to count them and to find races.

Whether a missing barrier spoils an answer is a matter of luck. Whether two threads touched the same shared cell
between the same two barriers is not, so this finds it every time.
"""

import inspect
import itertools
import math
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np

from cuda_kernels.dialect import SIMULATED, WARP, Kernel, cuda
from cuda_kernels.runtime import backend
from refimpl.errors import KVFlashError

SHARED = "shared"
LINE_BYTES = 128  # what the cache serves to a warp at once


class Race(AssertionError):
    """The result would depend on the order in which threads happen to run."""


class Site(NamedTuple):
    """A place in a kernel's code."""

    function: str
    line: int
    columns: tuple[int, int]

    def __str__(self) -> str:
        return f"line {self.line} ({self.function})"


class Access(NamedTuple):
    array: str  # the argument's name, or SHARED
    cell: int  # as if the array were flat
    byte: int
    writes: bool
    block: tuple[int, ...]  # the launch's number, then the thread block's index
    thread: int
    barriers: int  # that the thread has passed
    site: Site


@dataclass
class Traffic:
    """In elements. An `array` is named by any part of its name, such as "keys"; "" is all of global memory."""

    accesses: list[Access] = field(default_factory=list)

    def to(self, array: str = "") -> list[Access]:
        return [each for each in self.accesses if array in each.array and (each.array == SHARED) == (array == SHARED)]

    def reads(self, array: str = "") -> int:
        return sum(not access.writes for access in self.to(array))

    def writes(self, array: str = "") -> int:
        return sum(access.writes for access in self.to(array))

    def longest_chain(self, array: str = "") -> int:
        """The most accesses that any one thread makes, one after another."""
        return max(Counter((access.block, access.thread) for access in self.to(array)).values(), default=0)

    def requests(self, array: str = "") -> int:
        """A warp's lanes run an instruction together, and those that fall in one line of the cache share a request."""
        turns: Counter[tuple] = Counter()
        requests = set()
        for name, _, byte, _, block, thread, _, site in self.to(array):
            turns[block, thread, site] += 1
            requests.add((block, thread // WARP, site, turns[block, thread, site], name, byte // LINE_BYTES))
        return len(requests)

    def __str__(self) -> str:
        return (
            f"global memory: {self.reads():,} reads, {self.writes():,} writes; "
            f"shared memory: {self.reads(SHARED):,} reads, {self.writes(SHARED):,} writes"
        )


@contextmanager
def watching() -> Iterator[Traffic]:
    """Watch the kernels that `runtime.launch` runs inside the block. Raises Race as soon as one has had one."""
    if not SIMULATED:
        raise KVFlashError("set NUMBA_ENABLE_CUDASIM=1 before Numba is imported; in a notebook, restart the kernel")
    traffic, run, numbers = Traffic(), backend().run, itertools.count()

    def watched_run(kernel: Kernel, grid: tuple[int, ...], threads: int, shared_bytes: int, arguments: tuple) -> None:
        launch = _Launch(next(numbers), shared_bytes)
        names = inspect.signature(kernel.py_func).bind(*arguments).arguments
        with patch.dict(vars(cuda), shared=SimpleNamespace(array=launch.shared_array), syncthreads=launch.barrier):
            run(kernel, grid, threads, shared_bytes, tuple(launch.wrap(*argument) for argument in names.items()))
        traffic.accesses += launch.accesses
        launch.check_barriers(threads)
        _check_races(launch.accesses)

    with patch.object(backend(), "run", watched_run):
        yield traffic


class _Launch:
    def __init__(self, number: int, shared_bytes: int) -> None:
        self.number, self.shared_bytes = number, shared_bytes
        self.accesses: list[Access] = []
        self._passed: dict[tuple, list[Site]] = {}  # the barriers, for each block and thread
        self._shared: dict[tuple, _Watched] = {}
        self._shared_cells, self._lock = 0, threading.Lock()

    def wrap(self, name: str, value: Any) -> Any:
        if hasattr(value, "_fields"):
            return value._make(self.wrap(f"{name}.{part}", getattr(value, part)) for part in value._fields)
        if isinstance(value, np.ndarray):
            return _Watched(self, name, value, np.arange(value.size).reshape(value.shape))
        return value

    def shared_array(self, shape: int | tuple[int, ...], dtype: Any) -> "_Watched":
        """It starts as NaN, since a real one starts as whatever was there."""
        with self._lock:
            if (key := (self._who()[0], _site(1))) not in self._shared:
                dtype = np.dtype(getattr(dtype, "name", dtype))
                data = np.full(
                    shape or self.shared_bytes // dtype.itemsize, math.nan if dtype.kind == "f" else 77, dtype
                )
                cells = self._shared_cells + np.arange(data.size).reshape(data.shape)
                self._shared[key], self._shared_cells = _Watched(self, SHARED, data, cells), cells.max() + 1
            return self._shared[key]

    def barrier(self) -> None:
        self._passed.setdefault(self._who(), []).append(_site(1))
        threading.current_thread().syncthreads()  # type: ignore[attr-defined]

    def note(self, array: "_Watched", cells: np.ndarray, writes: bool) -> None:
        who, site, size = self._who(), _site(2), array.dtype.itemsize
        barriers = len(self._passed.get(who, ()))
        for cell in cells.ravel().tolist():
            self.accesses.append(Access(array.name, cell, cell * size, writes, *who, barriers, site))

    def check_barriers(self, threads: int) -> None:
        for block in {block for block, _ in self._passed}:
            paths = [self._passed.get((block, thread), []) for thread in range(threads)]
            longest = max(paths, key=len)
            for thread, path in enumerate(paths):
                if path != longest:
                    site = next(site for turn, site in enumerate(longest) if path[turn : turn + 1] != [site])
                    raise Race(f"thread {thread} misses the barrier on {site}, and every thread must reach it.")

    def _who(self) -> tuple[tuple[int, ...], int]:
        thread: Any = threading.current_thread()
        return (self.number, *thread.blockIdx), thread.thread_id


class _Watched:
    """An array, or a view of one. `cells` is indexed along with the data, and so tells which elements were meant."""

    def __init__(self, launch: _Launch, name: str, data: np.ndarray, cells: np.ndarray) -> None:
        self._launch, self._data, self._cells = launch, data, cells
        self.name, self.shape, self.dtype, self.size, self.ndim = name, data.shape, data.dtype, data.size, data.ndim

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        if (cells := self._cells_at(index)).ndim:
            return _Watched(self._launch, self.name, self._data[index], cells)
        self._launch.note(self, cells, writes=False)
        return self._data[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._launch.note(self, self._cells_at(index), writes=True)
        self._data[index] = value

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("NumPy does not run in a kernel; index the array down to one number, and use `math`")

    def _cells_at(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, int | np.integer) and part < 0 for part in parts):
            raise IndexError(f"{self.name} got a negative index, which wraps round to its end")
        return self._cells[index]


def _site(callers: int) -> Site:
    frame = sys._getframe(callers + 1)
    return _sites(frame.f_code)[frame.f_lasti // 2]


@cache
def _sites(code: CodeType) -> list[Site]:
    """For each unit of bytecode. Its own offset would not do, as that shifts when Python specialises a hot loop."""
    return [Site(code.co_name, line or 0, (left or 0, right or 0)) for line, _, left, right in code.co_positions()]


def _check_races(accesses: list[Access]) -> None:
    between_barriers = defaultdict(list)
    for access in accesses:
        if access.array == SHARED:
            between_barriers[access.block, access.barriers, access.cell].append(access)
    for _, touches in sorted(between_barriers.items()):  # sorted, so that the same race is named every time
        for writer in sorted(access for access in touches if access.writes):
            if others := sorted(access for access in touches if access.thread != writer.thread):
                raise Race(_described(writer, others[0], accesses))


def _described(writer: Access, other: Access, accesses: list[Access]) -> str:
    stretch, earlier = attrgetter("block", "thread", "barriers"), accesses[: accesses.index(writer)]
    since_barrier = [each for each in earlier if stretch(each) == stretch(writer)]
    if not other.writes and any(each.site == other.site for each in since_barrier):  # the read comes first in the code
        return (
            f"thread {other.thread} reads a shared cell on {other.site}, and then thread {writer.thread} goes on to "
            f"overwrite it on {writer.site}, with no barrier between them."
        )
    return (
        f"thread {writer.thread} writes a shared cell on {writer.site} and thread {other.thread} "
        f"{'writes' if other.writes else 'reads'} it on {other.site}, with no barrier between them."
    )
