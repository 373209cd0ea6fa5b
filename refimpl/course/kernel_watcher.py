"""Recording every access that a simulated kernel makes to memory.

`kernel_traffic.py` counts them, and `kernel_races.py` finds the races among them.
"""

import inspect
import math
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np

from cuda_kernels.dialect import SIMULATED, Kernel
from cuda_kernels.runtime import backend
from refimpl.course.watching.kernel_races import Race, check_races
from refimpl.course.watching.kernel_traffic import SHARED, Access, Launch, Layout, Site, Traffic
from refimpl.support.errors import KVFlashError

if SIMULATED:
    from numba import cuda
    from numba.cuda.simulator import kernelapi
    from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
    from numba.cuda.simulator.kernel import FakeCUDAKernel, _get_kernel_context

    from cuda_kernels.backends.simulated_threads import simulate

__all__ = ["Race", "Traffic", "watching"]

UP, DOWN = "to the device", "to the host"


@contextmanager
def watching() -> Iterator[Traffic]:
    """Watch the kernels that run inside the block, by `kernel[grid, block](...)` or by `runtime.launch`.

    Raises Race as soon as a launch has had one. Its accesses are in the traffic all the same.
    """
    if not SIMULATED:
        raise KVFlashError("set NUMBA_ENABLE_CUDASIM=1 before Numba is imported; in a notebook, restart the kernel")
    traffic, call = Traffic(), FakeCUDAKernel.__call__

    def watch(run: Callable[..., None], kernel: Kernel, grid: Any, block: Any, size: int, arguments: tuple) -> None:
        traffic.launches.append(launch := Launch(kernel, int(np.prod(block)), arguments))
        recorder = _Recorder(launch, len(traffic.launches) - 1, size)
        named = inspect.signature(kernel.py_func).bind(*arguments).arguments
        with recorder.installed():
            run(kernel, grid, block, size, tuple(recorder.wrap(*argument) for argument in named.items()))
        check_races(launch)

    def ordinary_launch(kernel: Kernel, *arguments: Any) -> Any:
        if kernel._device or _get_kernel_context():
            return call(kernel, *arguments)
        if kernel.grid_dim is None:
            raise TypeError(f"a launch needs a grid and a thread block, as in {kernel.__name__}[blocks, threads](...)")
        traffic.copies += [UP, DOWN] * sum(isinstance(argument, np.ndarray) for argument in arguments)
        arrays = tuple(each._ary if isinstance(each, FakeCUDAArray) else each for each in arguments)
        return watch(_simulated, kernel, kernel.grid_dim, kernel.block_dim, kernel.dynshared_size, arrays)

    def counting(owner: Any, name: str, direction: str) -> Any:
        copy = getattr(owner, name)

        def counted(*arguments: Any, **options: Any) -> Any:
            traffic.copies.append(direction)
            return copy(*arguments, **options)

        return patch.object(owner, name, counted)

    run = backend().run
    with (
        patch.object(backend(), "run", lambda *launch: watch(run, *launch)),
        patch.object(FakeCUDAKernel, "__call__", ordinary_launch),
        counting(cuda, "to_device", UP),
        counting(FakeCUDAArray, "copy_to_device", UP),
        counting(FakeCUDAArray, "copy_to_host", DOWN),
    ):
        yield traffic


def _simulated(kernel: Kernel, *launch: Any) -> None:
    simulate(kernel.py_func, *launch)


class _Recorder:
    """Stands in for a launch's arrays, shared memory and barriers, and logs their use."""

    def __init__(self, launch: Launch, number: int, shared_bytes: int) -> None:
        self.launch, self.number, self.shared_bytes = launch, number, shared_bytes
        self._shared: dict[tuple, _Watched] = {}
        self._shared_cells: Counter[tuple] = Counter()  # of each thread block
        self._warp_barriers: Counter[tuple] = Counter()  # passed by each thread

    def installed(self) -> AbstractContextManager:
        syncwarp = kernelapi.FakeCUDAModule.syncwarp

        def warp_barrier(*mask: int) -> None:
            self._warp_barriers[self._who()] += 1
            syncwarp(None, *mask)

        stand_ins: dict[str, Any] = {"shared": SimpleNamespace(array=self.shared_array), "syncthreads": self.barrier}
        return patch.multiple(kernelapi.FakeCUDAModule, **stand_ins, syncwarp=staticmethod(warp_barrier))

    def wrap(self, name: str, value: Any) -> Any:
        if hasattr(value, "_fields"):
            return value._make(self.wrap(f"{name}.{part}", getattr(value, part)) for part in value._fields)
        if isinstance(value, np.ndarray):
            return _Watched(self, name, Layout(name, value.shape), value, np.arange(value.size).reshape(value.shape))
        return value

    def shared_array(self, shape: int | tuple[int, ...], dtype: Any) -> "_Watched":
        """It starts as NaN, since a real one starts as whatever was there."""
        (block, _), site = self._who(), _site(sys._getframe(1))
        if (block, site) not in self._shared:
            dtype = np.dtype(getattr(dtype, "name", dtype))
            data = np.full(shape or self.shared_bytes // dtype.itemsize, math.nan if dtype.kind == "f" else 77, dtype)
            variable = re.match(r"\w+(?= =|, )", site.text)
            layout = Layout(variable[0] if variable else SHARED, data.shape, self._shared_cells[block])
            cells = layout.first_cell + np.arange(data.size).reshape(data.shape)
            self._shared[block, site] = _Watched(self, SHARED, layout, data, cells)
            self._shared_cells[block] += data.size
        return self._shared[block, site]

    def barrier(self) -> None:
        self.launch.barriers.setdefault(self._who(), []).append(_site(sys._getframe(1)))
        threading.current_thread().syncthreads()  # type: ignore[attr-defined]

    def note(self, array: "_Watched", cells: np.ndarray, values: np.ndarray, writes: bool) -> None:
        (block, thread), frame = self._who(), sys._getframe(2)
        if atomic := frame.f_code.co_filename == kernelapi.__file__:  # only `cuda.atomic` touches arrays from there
            frame = sys._getframe(3)
        when = len(self.launch.barriers.get((block, thread), ())), self._warp_barriers[block, thread], _site(frame)
        for cell, value in zip(cells.ravel().tolist(), values.ravel().tolist(), strict=True):
            where = array.kind, array.layout, cell, cell * array.dtype.itemsize
            self.launch.accesses.append(Access(*where, value, writes, atomic, block, thread, *when))

    def _who(self) -> tuple[tuple[int, ...], int]:
        thread: Any = threading.current_thread()
        return (self.number, *thread.blockIdx), thread.thread_id


class _Watched:
    """An array, or a view of one. `cells` is indexed along with the data, and so tells which elements were meant."""

    def __init__(self, recorder: _Recorder, kind: str, layout: Layout, data: np.ndarray, cells: np.ndarray) -> None:
        self._recorder, self._data, self._cells, self.kind, self.layout = recorder, data, cells, kind, layout
        self.shape, self.dtype, self.size, self.ndim = data.shape, data.dtype, data.size, data.ndim

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return repr(self._data)

    def __getitem__(self, index: Any) -> Any:
        if (cells := self._cells_at(index)).ndim:
            return _Watched(self._recorder, self.kind, self.layout, self._data[index], cells)
        self._recorder.note(self, cells, self._data[index], writes=False)
        return self._data[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        cells = self._cells_at(index)
        if isinstance(value, _Watched):
            self.__array__()
        self._data[index] = value
        self._recorder.note(self, cells, self._data[index], writes=True)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is not for NumPy")

    def _cells_at(self, index: Any) -> np.ndarray:
        parts, name = index if isinstance(index, tuple) else (index,), self.layout.name
        for part, length in zip(parts, self.shape, strict=False):
            if isinstance(part, kernelapi.Dim3):
                raise TypeError(f"{name} got three axes as one index. Take one of them, as in cuda.threadIdx.x")
            if isinstance(part, float | np.floating):
                raise TypeError(f"{name} got {part} as an index, which is a float. To divide whole numbers, use //")
            if isinstance(part, int | np.integer) and not 0 <= part < length:
                element = f"{name}[{', '.join(map(str, parts))}]"
                if part < 0:
                    raise IndexError(f"{element} has a negative index. On a GPU it would wrap around to the far end")
                raise IndexError(f"{element} is outside {self.shape}. Is a guard missing, or the index wrong?")
        return self._cells[index]


def _site(frame: FrameType) -> Site:
    return _sites(frame.f_code, frame.f_code.co_filename)[frame.f_lasti // 2]


@cache
def _sites(code: CodeType, file: str) -> list[Site]:
    """For each unit of bytecode. Its own offset would not do, as that shifts when Python specialises a hot loop.

    Equal code from two files is equal as a key, so the `file` is part of it.
    """
    return [Site(code, line or 0, (left or 0, right or 0)) for line, _, left, right in code.co_positions()]
