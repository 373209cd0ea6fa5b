"""How much host memory there is, and how to say a number of bytes."""

import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

CGROUP = Path("/sys/fs/cgroup")
MAP_NORESERVE = 0x4000  # Linux's flag, which Python names only from 3.13


def total_host_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    for limit in (CGROUP / "memory.max", CGROUP / "memory/memory.limit_in_bytes"):
        if limit.is_file() and (text := limit.read_text().strip()).isdigit():
            total = min(total, int(text))
    return total


def available_host_memory() -> int:
    """What this process could still take without swapping."""
    usage = psutil.Process().memory_info()
    own = usage.rss - getattr(usage, "shared", 0)  # mapped files give way when memory is needed
    return min(psutil.virtual_memory().available, total_host_memory() - own)


def lazy_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that takes a page of memory only when that is first written. It may be larger than the machine."""
    try:
        return np.zeros(shape, dtype)
    except MemoryError:  # Linux refuses what it could never back, unless it is asked for no promise
        if sys.platform != "linux":
            raise
    try:
        memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from error
    return np.ndarray(shape, dtype, memory)


def format_bytes(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
