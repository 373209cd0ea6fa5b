"""A decoding step is hundreds of small launches. Recorded as a CUDA graph, it is one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import cupy

from cuda_kernels.backends.step_arrays import StepArray
from cuda_kernels.runtime import array_type
from refimpl.support.memory import no_garbage_collection

TUNE = dict(arrays=StepArray)
Result = TypeVar("Result")
_recording: ContextVar[list[Callable[[], None]] | None] = ContextVar("recording", default=None)


class Replay(Generic[Result]):
    """Work that is recorded once and then replayed. A graph keeps addresses, not arrays, so the arrays made while
    recording come from a pool of their own, which lasts as long as the graph.
    """

    _result: Result

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._steps: list[Callable[[], None]] = []  # launching a graph, or between two, a call of `unrecorded`'s
        self._memory: list[Any] = []

    def __call__(self) -> Result:
        if not self._steps:
            return self._run_and_record()
        for step in self._steps:
            step()
        return self._result

    def _run_and_record(self) -> Result:
        outside = array_type.set(TUNE["arrays"])
        try:
            result = self._work()  # also compiles and loads the kernels, which cannot be done while recording
            cupy.get_default_memory_pool().free_all_blocks()  # or the graph's own would come on top of them
            self._record()
        finally:
            array_type.reset(outside)
        return result

    def _record(self) -> None:
        memory: list[Any] = []

        def allocate(size: int) -> Any:
            memory.append(cupy.cuda.Memory(size))  # held here too: a pool that is short frees its idle blocks
            return cupy.cuda.MemoryPointer(memory[-1], 0)

        pool, steps = cupy.cuda.MemoryPool(allocate), list[Callable[[], None]]()
        _recording.set(steps)
        try:
            with (
                no_garbage_collection(),  # freeing some old array would wait for the device, which breaks a recording
                cupy.cuda.Stream(non_blocking=True) as stream,
                cupy.cuda.using_allocator(pool.malloc),
            ):
                stream.begin_capture()
                try:
                    self._result = self._work()
                finally:
                    steps.append(stream.end_capture().launch)
        finally:
            _recording.set(None)
        self._steps, self._memory = steps, memory


def unrecorded(work: Callable[[], None]) -> None:
    """While recording, end the graph here and begin another, with `work` between them: a *piecewise* graph."""
    if (steps := _recording.get()) is None:
        work()
        return
    stream = cupy.cuda.get_current_stream()
    steps += [stream.end_capture().launch, work]
    stream.begin_capture()
