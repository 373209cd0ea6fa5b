"""A decoding step is hundreds of small launches. Recorded as a CUDA graph, it is one."""

import gc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cupy

Result = TypeVar("Result")


class Replay(Generic[Result]):
    """A graph keeps addresses, not arrays. So the arrays made while recording come from a pool of their own, which
    nothing else draws on and which lasts as long as the graph.
    """

    _result: Result

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._graph: Any = None
        self._memory: list[Any] = []

    def __call__(self) -> Result:
        if self._graph is None:
            self._work()  # compiles and loads the kernels, which cannot be done while recording
            self._record()
        self._graph.launch()
        return self._result

    def _record(self) -> None:
        memory: list[Any] = []

        def allocate(size: int) -> Any:
            memory.append(cupy.cuda.Memory(size))  # held here too: a pool that is short frees its idle blocks
            return cupy.cuda.MemoryPointer(memory[-1], 0)

        pool = cupy.cuda.MemoryPool(allocate)
        collecting = gc.isenabled()
        gc.disable()  # freeing some old array would wait for the device, and that breaks a recording
        try:
            with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
                stream.begin_capture()
                try:
                    self._result = self._work()
                finally:
                    graph = stream.end_capture()
        finally:
            if collecting:
                gc.enable()
        self._graph, self._memory = graph, memory
