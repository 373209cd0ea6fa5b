"""Rung 6: each multiprocessor gets one *persistent* thread block, which stays for a whole band of rows (`bands.py`).

So few thread blocks can each afford to round x for themselves, which rung 5 needed a launch for. They can differ in
their format, too, and finish the op that follows, as `fused.py` shows. The engine runs this one.

On a large matrix alone it is no faster than rung 5. It saves launches, which are most of a small matrix's time.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from cuda_kernels.dialect import (
    FLOATS,
    DeviceFunction,
    Kernel,
    block_index,
    cuda,
    device_function,
    specialised,
    thread_index,
)
from cuda_kernels.ops.chains.chain import chain_before
from cuda_kernels.ops.quantised.bands import REGISTERS, Plan, make_band_functions, make_multiply, plan_bands
from cuda_kernels.ops.quantised.packing import PackedMatrix
from cuda_kernels.runtime import ceil_div, empty
from refimpl.ops.types import Array


class Task(NamedTuple):
    """One of the matrices that share a launch."""

    planes: tuple
    first_block: int
    start: int  # of its outputs
    stop: int


def _make_work(plans: tuple[Plan, ...]) -> DeviceFunction:
    """(x, tasks, rows, out, memory). `tasks` pairs those of the first plan's format with the `tasks` for the others."""
    plan, is_last = plans[0], len(plans) == 1
    multiply, product = make_multiply(plan, *make_band_functions(plan.format, plan.pieces, plan.tall))

    @device_function
    def own_work(x: Array, tasks: tuple, rows: int, out: Array, memory: Array) -> None:
        task = tasks[0][0]
        for later in tasks[0]:
            if block_index()[0] >= later.first_block:
                task = later
        first = (block_index()[0] - task.first_block) * rows
        own_rows = min(rows, task.stop - task.start - first)
        multiply(x, (task.planes, first), own_rows, task.planes, memory)
        if thread_index() < own_rows:
            out[task.start + first + thread_index()] = product(memory, thread_index())

    if is_last:
        return own_work
    other_work = _make_work(plans[1:])

    @device_function
    def work(x: Array, tasks: tuple, rows: int, out: Array, memory: Array) -> None:
        others = tasks[1]
        if block_index()[0] < others[0][0].first_block:
            own_work(x, tasks, rows, out, memory)
        else:
            other_work(x, others, rows, out, memory)

    return work


@specialised
def make_kernel(*plans: Plan) -> Kernel:
    work = _make_work(plans)

    @cuda.jit
    def persistent_kernel(x: Array, tasks: tuple, rows: int, out: Array) -> None:
        work(x, tasks, rows, out, cuda.shared.array(0, FLOATS))

    persistent_kernel.most_registers = REGISTERS
    return persistent_kernel


def run_together(x: Array, weights: Sequence[PackedMatrix]) -> list[Array]:
    """x [in], and matrices in any formats -> each one's [out]."""
    ordered = sorted(weights, key=lambda weight: weight.format)
    plan, rows = plan_bands(ordered[0].format, len(x), *map(len, ordered))
    starts, blocks = [0, *accumulate(map(len, ordered))], [0, *accumulate(ceil_div(len(w), rows) for w in ordered)]
    task_of = [Task(weight.planes, blocks[at], *starts[at : at + 2]) for at, weight in enumerate(ordered)]

    formats, out = sorted({weight.format for weight in weights}), empty(starts[-1])
    tasks: tuple | None = None
    for format in reversed(formats):
        tasks = tuple(task for task, weight in zip(task_of, ordered, strict=True) if weight.format == format), tasks
    chain = chain_before(x, plan.threads)
    kernel = make_kernel(*(plan._replace(format=format, links=chain.links) for format in formats))
    chain.launch(kernel, (blocks[-1],), plan.threads, tasks, rows, out, shared_bytes=plan.shared_bytes(rows))
    return [out[task.start : task.stop] for task in (task_of[ordered.index(weight)] for weight in weights)]


def run(x: Array, weight: PackedMatrix) -> Array:
    """x [in] -> [out]."""
    return run_together(x, [weight])[0]
