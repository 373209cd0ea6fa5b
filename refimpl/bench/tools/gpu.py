"""Measuring on a GPU: times by its own clock, and the ceilings that they are held against."""

import gc
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.device import Device
from refimpl.support.errors import KVFlashError

SAMPLES, ROUNDS = 15, 5
LONG = 10_000  # microseconds; a call that takes longer is timed just once
PROBE_BYTES = 1 << 30  # far more than the L2 cache holds
PROBE_SIDE = 8192


def torch_with_cuda() -> Any:
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return torch
    raise KVFlashError("this benchmark needs PyTorch with CUDA; install kvflash[peers]")


def microseconds(work: Callable[[], object]) -> float:
    """The median time of one call. PyTorch and CuPy share the default stream."""
    work()
    once = _sample(work, rounds=1)
    if once > LONG:
        return once
    samples = []
    for _ in range(SAMPLES):
        work()  # keeps the GPU busy while the timed calls are queued
        samples.append(_sample(work, ROUNDS))
    return statistics.median(samples)


def _sample(work: Callable[[], object], rounds: int) -> float:
    import cupy

    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    for _ in range(rounds):
        work()
    stop.record()
    stop.synchronize()
    return 1000 * cupy.cuda.get_elapsed_time(start, stop) / rounds


def torch_microseconds(work: Callable[[], object]) -> float:
    """Replayed as a CUDA graph, as our own work is, so that Python's share does not count."""
    import torch

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return microseconds(graph.replay)


def memory_rate(device: Device) -> float:
    """Bytes a second that a copy within the device reads and writes."""
    source, target = device.random((PROBE_BYTES // 2,), 1.0, seed=0), device.zeros((PROBE_BYTES,), np.uint8)
    return 2 * PROBE_BYTES * 1e6 / microseconds(lambda: target.data.copy_from_device_async(source.data, PROBE_BYTES))


def arithmetic_rate(device: Device) -> float:
    """Operations a second in one large bfloat16 product by cuBLAS; before sm_80, a float16 one."""
    from cuda_kernels.runtime import backend  # needs Numba's CUDA target, as the benchmarks on a CPU do not

    x, weight = (device.random((PROBE_SIDE, PROBE_SIDE), 1.0, seed) for seed in range(2))
    if backend().capability < (8, 0):
        x, weight = x.view(np.float16), weight.view(np.float16)
    return 2 * PROBE_SIDE**3 * 1e6 / microseconds(lambda: backend().matmul(x, weight))


def host_copy_rate(device: Device) -> float:
    """Bytes a second that one large copy brings from pinned memory."""
    source, target = device.host_memory(PROBE_BYTES // 4), device.zeros((PROBE_BYTES // 4,), np.uint8)
    time = microseconds(lambda: target.data.copy_from_host_async(source.ctypes.data, source.nbytes))
    return source.nbytes * 1e6 / time


def used_memory() -> int:
    """Bytes, by the driver's count. It includes whatever CuPy keeps for reuse, and so the most that was ever held."""
    import cupy

    free, total = cupy.cuda.runtime.memGetInfo()
    return total - free


def release_cached_memory(device: Device) -> None:
    gc.collect()
    device.synchronize()
    device.release_idle_memory()


def pinning_overhead(device: Device) -> float:
    """The device memory that the driver takes for each byte of pinned host memory, to map it."""
    before = used_memory()
    slabs = [device.host_memory(PROBE_BYTES // 8) for _ in range(16)]
    return (used_memory() - before) / sum(slab.nbytes for slab in slabs)
