"""How much host memory there is, and how to say a number of bytes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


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
