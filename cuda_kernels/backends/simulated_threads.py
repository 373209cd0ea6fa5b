"""Warps for Numba's simulator, which has thread blocks and barriers but no shuffles.

Each CUDA thread is a Python thread, as in Numba. Here they take turns: one runs until it must wait, at a barrier or
for its warp, and then the next one does. So every run is the same, a debugger holds the whole launch still, and a warp
that can never meet is an error and not a hang.

Importing this file installs it, for `launch` and for an ordinary `kernel[grid, block](...)` alike.
"""

import threading
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
from numba.cuda.simulator import kernel as numba_simulator
from numba.cuda.simulator.kernelapi import FakeCUDAModule, swapped_cuda_module

from cuda_kernels.dialect import WARP

ALL_LANES = 0xFFFFFFFF


class State(Enum):
    READY = auto()
    AT_BARRIER = auto()
    AT_MEETING = auto()  # of its warp: a shuffle, a vote or an mma
    DONE = auto()


class _Abandoned(BaseException):
    """Unwinds a waiting thread after another has failed."""


class CudaThread(numba_simulator.BlockThread):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state = State.READY
        self.error: BaseException | None = None
        self.carried: Any = None  # to a meeting of its warp, and then from it
        self._own_turn, self._turn_over = threading.Lock(), threading.Lock()
        self._own_turn.acquire()
        self._turn_over.acquire()

    def take_turn(self) -> None:
        """Called by the thread block. It returns once this thread waits or is done."""
        if self.ident is None:
            self.start()
        else:
            self._own_turn.release()
        self._turn_over.acquire()

    def abandon(self) -> None:
        self.abort = True
        if self._own_turn.locked():
            self._own_turn.release()

    def run(self) -> None:
        try:
            with np.errstate(all="ignore"):  # a GPU gives infinity or NaN in silence
                threading.Thread.run(self)
        except BaseException as error:
            error.add_note(f"in {self}")
            self.error = error
        self.state = State.DONE
        if not self.abort:
            self._turn_over.release()

    def syncthreads(self) -> None:
        self._wait(State.AT_BARRIER)

    def meet_warp(self, value: Any) -> tuple[list[Any], int]:
        self.carried = value
        self._wait(State.AT_MEETING)
        if isinstance(self.carried, Exception):
            raise self.carried  # here, so that its traceback shows the kernel's line
        return self.carried, self.thread_id % WARP

    def _wait(self, state: State) -> None:
        self.state = state
        self._turn_over.release()
        self._own_turn.acquire()
        if self.abort:
            raise _Abandoned

    def __str__(self) -> str:
        return f"thread {_short(self.threadIdx, self._manager.block)} of thread block {self._manager.name}"


def _short(index: Any, sizes: tuple[int, ...]) -> str:
    """An index without the axes that are not in use."""
    x, y, z = index
    return str((x, y, z) if sizes[2] > 1 else (x, y) if sizes[1] > 1 else x)


class ThreadBlock(numba_simulator.BlockManager):
    def run(self, index: tuple[int, ...], *arguments: Any) -> None:
        self.block, self.name = self._block_dim, _short(index, self._grid_dim)
        places = [(x, y, z) for z, y, x in np.ndindex(*self.block[::-1])]  # x runs fastest, as in a warp
        threads = [CudaThread(lambda: self._f(*arguments), self, index, place, self._debug) for place in places]
        try:
            while waiting := [thread for thread in threads if thread.state != State.DONE]:
                for thread in waiting:
                    thread.state = State.READY
                for first in range(0, len(threads), WARP):
                    _run_to_barrier(threads[first : first + WARP])
        finally:
            for thread in threads:
                thread.abandon()


def _run_to_barrier(warp: list[CudaThread]) -> None:
    while ready := [lane for lane in warp if lane.state == State.READY]:
        for lane in ready:
            lane.take_turn()
            if lane.error:
                raise lane.error
        meeting = [lane for lane in warp if lane.state == State.AT_MEETING]
        gathered: Any = [lane.carried for lane in meeting]
        if 0 < len(meeting) < len(warp):
            gathered = RuntimeError(f"all {len(warp)} lanes of the warp must reach this, and only {len(meeting)} do")
        for lane in meeting:
            lane.carried, lane.state = gathered, State.READY


def simulate(function: Callable[..., None], grid: Any, block: Any, shared_bytes: int, arguments: tuple) -> None:
    """Unlike Numba's own launch, this takes the arrays as they are: it copies none, and allows strided ones."""
    grid, block = numba_simulator.normalize_kernel_dimensions(grid, block)
    cuda = FakeCUDAModule(grid, block, shared_bytes)
    with numba_simulator._push_kernel_context(cuda), swapped_cuda_module(function, cuda):
        for index in np.ndindex(*grid):
            ThreadBlock(function, grid, block, False).run(index, *arguments)


def _meet(mask: int, value: Any) -> tuple[list[Any], int]:
    if mask & ALL_LANES != ALL_LANES:
        raise ValueError("the first argument is the mask of lanes that take part, and here it must be 0xFFFFFFFF")
    thread: Any = threading.current_thread()
    return thread.meet_warp(value)


def _shuffle(source_of: Callable[[int, int], int]) -> Callable[..., Any]:
    def shuffle(_cuda: Any, *arguments: Any) -> Any:
        if len(arguments) != 3:
            raise TypeError("a shuffle takes three arguments: a mask, a value, and a lane or an offset")
        mask, value, operand = arguments
        values, lane = _meet(mask, value)
        if len(values) < WARP:
            raise ValueError(f"a shuffle needs a whole warp of {WARP}, and this one has {len(values)} threads")
        source = source_of(lane, int(operand))
        return values[source if 0 <= source < WARP else lane]  # from beyond the warp, a lane gets its own back

    return shuffle


numba_simulator.BlockManager = ThreadBlock
FakeCUDAModule.shfl_sync = _shuffle(lambda lane, source: source % WARP)
FakeCUDAModule.shfl_up_sync = _shuffle(lambda lane, delta: lane - delta % WARP)
FakeCUDAModule.shfl_down_sync = _shuffle(lambda lane, delta: lane + delta % WARP)
FakeCUDAModule.shfl_xor_sync = _shuffle(lambda lane, bits: lane ^ bits % WARP)
FakeCUDAModule.syncwarp = lambda _cuda, mask=ALL_LANES: _meet(mask, None)
