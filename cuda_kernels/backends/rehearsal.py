"""Compiling kernels side by side. One at a time, each at its first launch, they take most of a first answer's time.

Which kernels a model needs shows only when it runs. So it first runs as a *rehearsal*, in which a launch does nothing
but hand its kernel to a pool of processes.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextvars import ContextVar
from importlib import import_module

from cuda_kernels.backends import compiler
from cuda_kernels.backends.compiler import Recipe, Variant

MOST_WORKERS = 8  # each takes a second or two to start, and the longest kernel sets the time anyway

# During a rehearsal, what a launch calls in place of the driver.
understudy: ContextVar[Callable[[Variant], None] | None] = ContextVar("understudy", default=None)


def compile_ahead(occasion: str, rehearse: Callable[[], None], card: tuple[int, int]) -> None:
    """Fill the compile cache with whatever `rehearse` launches. It does so just once for each `occasion`."""
    if (done := compiler.cache_folder() / f"rehearsed-{compiler.key_of(occasion, card)}").exists():
        return
    jobs: dict[Variant, Future[None]] = {}
    workers = ProcessPoolExecutor(
        min(MOST_WORKERS, os.cpu_count() or 1),
        multiprocessing.get_context("spawn"),  # CUDA does not survive a fork
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )

    def hand_over(variant: Variant) -> None:
        if variant not in jobs and not compiler.cache_path(variant, card).exists():
            compiler.announce(variant)
            jobs[variant] = workers.submit(_compile, compiler.recipe_of(variant.kernel), variant[1:], card)

    outside = understudy.set(hand_over)
    try:
        rehearse()
        for job in jobs.values():
            job.result()
    finally:
        understudy.reset(outside)
        workers.shutdown(wait=False, cancel_futures=True)
    compiler.write_whole(done, b"")


def _compile(recipe: Recipe, details: tuple, card: tuple[int, int]) -> None:
    """A kernel cannot be sent to another process, so it is made again there."""
    module, name, constants = recipe
    found = getattr(import_module(module), name)
    compiler.machine_code(Variant(found if constants is None else found(*constants), *details), card)
