"""What the benchmarks on random weights share: text to feed, and a clock that waits for the device."""

import time
from collections.abc import Callable

import numpy as np

from refimpl.context import Context


def random_ids(context: Context, count: int) -> list[int]:
    """Each has a neighbour `id ^ 1` in the vocabulary, with which `bench exact` spoils a guess."""
    return np.random.default_rng(len(context)).integers(context.model.vocab_size // 2 * 2, size=count).tolist()


def seconds(context: Context, work: Callable[[], object]) -> float:
    context.model.device.synchronize()
    started = time.perf_counter()
    work()
    context.model.device.synchronize()
    return time.perf_counter() - started
