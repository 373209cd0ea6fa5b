"""Pictures of grids, warps and fragments, for the kernel lessons."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cuda_kernels.dialect import WARP
from refimpl.course.pictures import HOST, plt
from refimpl.course.watching.kernel_traffic import BANKS, Traffic

COLOURS = ["#a9d0f0", "#f6c177", "#b9dfb5", "#e3b8e0", "#f4e98c", "#f2b0a8", "#a8e3dc", "#cfc6b8"]


def _box(axes: Any, x: float, y: float, label: object, colour: str, size: float = 10, width: float = 1) -> None:
    axes.add_patch(plt.Rectangle((x - 0.47, y - 0.45), width - 0.06, 0.9, facecolor=colour))
    axes.text(x + (width - 1) / 2, y, label, ha="center", va="center", fontsize=size)


def _frame(axes: Any, columns: int, rows: int) -> None:
    axes.set(xlim=(-0.6, columns - 0.4), ylim=(rows - 0.4, -0.6), xticks=[], yticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw_grid(axes: Any, blocks: int, threads: int, elements: int) -> None:
    """A 1-D grid over an array, with each thread's numbers. Threads past the array's end are grey."""
    for block in range(blocks):
        _box(axes, block * threads, 0, f"thread block {block}", COLOURS[block], width=threads)
        for thread in range(threads):
            index = block * threads + thread
            _box(axes, index, 1, thread, COLOURS[block])
            _box(axes, index, 2, index, COLOURS[block] if index < elements else HOST)
            _box(axes, index, 3, f"x[{index}]" if index < elements else "none", HOST if index >= elements else "white")
    _frame(axes, blocks * threads, 4)
    axes.set_yticks(range(4), ["cuda.blockIdx.x", "cuda.threadIdx.x", "cuda.grid(1)", "its element"])


def draw_writers(axes: Any, traffic: Traffic, array: str, label: Callable[[int], object] = str) -> None:
    """A 1-D or 2-D array, with the thread that wrote each element, in the colour of its thread block."""
    writes = [access for access in traffic.to(array) if access.writes]
    blocks, (rows, columns) = sorted({access.block for access in writes}), (1, *writes[0].layout.shape)[-2:]
    for access in writes:
        row, column = divmod(access.cell, columns)
        _box(axes, column, row, label(access.thread), COLOURS[blocks.index(access.block) % len(COLOURS)])
    _frame(axes, columns, rows)
    axes.set(xticks=range(columns), yticks=range(rows) if rows > 1 else [])


def draw_warps(axes: Any, threads: int) -> None:
    """A thread block, cut into warps."""
    warps = -(-threads // WARP)
    for thread in range(warps * WARP):
        warp, lane = divmod(thread, WARP)
        label, colour = (thread, COLOURS[warp]) if thread < threads else ("", HOST)
        _box(axes, lane, warp, label, colour, size=8)
    _frame(axes, WARP, warps)
    axes.set_yticks(range(warps), [f"warp {warp}" for warp in range(warps)])
    axes.set_xticks(range(WARP), range(WARP), fontsize=8)
    axes.set(xlabel="lane", title=f"cuda.threadIdx.x in a thread block of {threads}")


def draw_shuffles(axes: Any, held: np.ndarray, offsets: tuple[int, ...]) -> None:
    """held [rounds + 1, 32]: each lane's sum before the first shfl_down_sync and after each. Lane 0's part is blue."""
    for turn, (values, needed) in enumerate(zip(held, (WARP, *offsets), strict=True)):
        for lane, value in enumerate(values):
            _box(axes, lane, 2 * turn, f"{value:g}", COLOURS[0] if lane < needed else HOST, size=7)
            for source in (lane, lane + needed) if turn and lane < needed else ():
                axes.plot([source, lane], [2 * turn - 1.55, 2 * turn - 0.45], color="0.4", linewidth=0.7)
    _frame(axes, WARP, 2 * len(held) - 1)
    axes.set_yticks(range(0, 2 * len(held), 2), ["at first", *(f"offset {offset}" for offset in offsets)])
    axes.set_xticks(range(WARP), range(WARP), fontsize=8)
    axes.set(xlabel="lane")


def draw_fragments(axes: Any, traffic: Traffic, array: str, lane: int) -> None:
    """A matrix, with the lane that touched each element. One `lane` is picked out."""
    accesses = traffic.to(array)
    rows, columns = accesses[0].layout.shape
    for access in accesses:
        colour = COLOURS[1] if access.thread == lane else COLOURS[0] if access.thread // 4 % 2 else HOST
        row, column = access.place
        _box(axes, column, row, access.thread, colour, size=7)
    _frame(axes, columns, rows)
    axes.set(xticks=range(0, columns, 2), yticks=range(0, rows, 2), aspect="equal")
    axes.tick_params(labelsize=8)


def draw_banks(axes: Any, pitch: int) -> None:
    """Each word's bank, in a tile of 8 rows that lie `pitch` words apart. A fragment is orange, and padding white."""
    for row, column in np.ndindex(8, pitch):
        colour = COLOURS[1] if column < 4 else HOST if column < WARP else "white"
        _box(axes, column, row, (row * pitch + column) % BANKS, colour, size=7)
    _frame(axes, WARP + 4, 8)
    axes.set(yticks=range(8), ylabel="row")
    axes.tick_params(labelsize=8)
