"""Drawing, wherever a lesson runs."""

import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError:
    raise SystemExit("The lessons draw with matplotlib. In the clone, run: pip install -e '.[tutorials]'") from None

PROTECTED, RESIDENT, HOST, MARKED = "#f6c177", "#a9d0f0", "#e6e6e6", "#c0392b"


def canvas(height: float = 3.2, columns: int = 1, rows: int = 1, **options: Any) -> Any:
    """The axes of a new figure."""
    return plt.subplots(rows, columns, figsize=(8.5, height), layout="constrained", **options)[1]


def show() -> None:
    """In a notebook or a window. With no screen, in a file."""
    figure = plt.gcf()
    if "inline" in plt.get_backend() or figure.canvas.required_interactive_framework:
        plt.show()
        return
    path = _folder() / f"{Path(sys.argv[0]).stem}-{1 + len([*_folder().iterdir()])}.png"
    figure.savefig(path, dpi=100)
    plt.close(figure)
    print(f"There is no screen, so the picture is in {path}")


def tiles(axes: Any, rows: Sequence[Sequence[tuple[object, str]]], names: Sequence[str]) -> None:
    """A grid of (label, colour), with a name for each row."""
    for y, row in enumerate(rows):
        for x, (label, colour) in enumerate(row):
            axes.add_patch(plt.Rectangle((x - 0.45, y - 0.42), 0.9, 0.84, color=colour))
            axes.text(x, y, label, ha="center", va="center")
    width = max(map(len, rows))
    axes.set(xlim=(-0.6, width - 0.4), ylim=(len(rows) - 0.4, -0.6), xticks=range(width))
    axes.set_yticks(range(len(rows)), names)


@cache
def _folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="kvflash-pictures-"))
