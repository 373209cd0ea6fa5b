"""Diagrams of how data flows through a layer, and pictures of small matrices."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from refimpl.course.pictures import PROTECTED, RESIDENT, canvas, show


def flow(title: str, grid: Sequence[Sequence[str]], paths: str, orange: Collection[str] = ()) -> None:
    """Boxes in rows, from the top down, joined by arrows.

    Each box is "name: its text", or "" for a gap. `paths` is like "a>b>c a>d". Boxes are blue, or else `orange`.
    """
    axes, place, boxes = canvas(0.72 * len(grid) + 0.5), {}, {}
    for y, row in enumerate(grid):
        for x, cell in enumerate(row):
            if cell:
                name, text = cell.split(": ", 1)
                style = {"boxstyle": "round,pad=0.35", "fc": PROTECTED if name in orange else RESIDENT, "ec": "none"}
                place[name], boxes[name] = (x, y), axes.text(x, y, text, ha="center", va="center", size=9, bbox=style)
    axes.set(xlim=(-0.5, max(map(len, grid)) - 0.5), ylim=(len(grid) - 0.5, -0.5), title=title)
    axes.axis("off")
    axes.figure.draw_without_rendering()  # so that the arrows know where the boxes end

    for source, target in (pair for path in paths.split() for pair in pairwise(path.split(">"))):
        (x0, y0), (x1, y1), route = place[source], place[target], "arc3"
        if x0 != x1 and y1 - y0 > 1:  # turn a corner, by the way that no box blocks
            blocked = any((x0, y) in place.values() for y in range(y0 + 1, y1 + 1))
            route = "angle,angleA=0,angleB=90,rad=6" if blocked else "angle,angleA=90,angleB=0,rad=6"
        ends = {"patchA": boxes[source].get_bbox_patch(), "patchB": boxes[target].get_bbox_patch()}
        arrow = {"arrowstyle": "-|>", "color": "0.3", "connectionstyle": route} | ends
        axes.annotate("", place[target], place[source], arrowprops=arrow)
    steps = (
        " to ".join(" ".join(boxes[name].get_text().split()) for name in path.split(">")) for path in paths.split()
    )
    show(f"{title}. Arrows lead from {'; from '.join(steps)}")


def matrices(panels: dict[str, np.ndarray], rows: Sequence[str], columns: Sequence[str]) -> None:
    """Small matrices side by side, each under its title, with their numbers written in. Blue is positive."""
    (all_axes,) = canvas(0.9 + 7.5 / max(len(panels), 4), columns=len(panels), sharey=True, squeeze=False)
    for axes, (title, matrix) in zip(all_axes, panels.items(), strict=True):
        axes.imshow(matrix, cmap="RdBu", vmin=-2, vmax=2)
        for (y, x), value in np.ndenumerate(matrix):
            axes.text(x, y, f"{value + 0:.3g}", ha="center", va="center", color="k" if value else "0.7", size=9)
        axes.set_title(title, size=10)
        axes.set_xticks(range(len(columns)), columns, size=8)
        axes.set_yticks(range(len(rows)), rows)
    show(f"Matrices with the columns {', '.join(columns)}: {'; '.join(panels)}")
