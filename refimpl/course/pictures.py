"""Drawing, wherever a lesson runs."""

import html
import inspect
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError:
    raise SystemExit("The lessons draw with matplotlib. Run: pip install matplotlib") from None

PROTECTED, RESIDENT, HOST, MARKED = "#f6c177", "#a9d0f0", "#e6e6e6", "#c0392b"


def canvas(height: float = 3.2, columns: int = 1, rows: int = 1, **options: Any) -> Any:
    """The axes of a new figure."""
    return plt.subplots(rows, columns, figsize=(8.5, height), layout="constrained", **options)[1]


def show(description: str = "") -> None:
    """In a notebook or a window. With no screen, in a file.

    The `description` is for a reader who cannot see the picture. By default it is made of the picture's own labels.
    """
    figure = plt.gcf()
    description = description or _described(figure)
    if "inline" in plt.get_backend():
        sys.modules["IPython.display"].display(figure, metadata={"alt": description})
    elif figure.canvas.required_interactive_framework:
        plt.show()
        return
    else:
        path = _next_file(".png")
        figure.savefig(path, dpi=100, metadata={"Description": description})
        print(f"There is no screen, so the picture is in {path}")
    plt.close(figure)


def _described(figure: Any) -> str:
    sentences = []
    for axes in figure.axes:
        labels = " against ".join(filter(None, [axes.get_ylabel(), axes.get_xlabel()]))
        legend = [text.get_text() for text in axes.get_legend().get_texts()] if axes.get_legend() else []
        sentences += [axes.get_title(), labels, ", ".join(legend)]
    return ". ".join(" ".join(each.split()).rstrip(".") for each in dict.fromkeys(sentences) if each)


def show_page(page: str, height: int = 560) -> None:
    """A whole web page, such as a stepper: in a frame in a notebook, and otherwise in a file."""
    look = f'title="A stepper" style="width: 100%; height: {height}px; border: 1px solid #ccc"'
    if not _displayed("text/html", f'<iframe {look} sandbox="allow-scripts" srcdoc="{html.escape(page)}"></iframe>'):
        path = _next_file(".html")
        path.write_text(page, encoding="utf-8")
        print(f"To step through it, open {path.as_uri()} in a browser")


def show_source(code: Any, language: str = "python") -> None:
    """Some text, or the source of a function or class as it stands in its file."""
    text = (code if isinstance(code, str) else textwrap.dedent(inspect.getsource(code))).rstrip()
    if not _displayed("text/markdown", f"```{language}\n{text}\n```"):
        print(text, end="\n\n")


def tiles(axes: Any, rows: Sequence[Sequence[tuple[object, str]]], names: Sequence[str]) -> None:
    """A grid of (label, colour), with a name for each row."""
    for y, row in enumerate(rows):
        for x, (label, colour) in enumerate(row):
            axes.add_patch(plt.Rectangle((x - 0.45, y - 0.42), 0.9, 0.84, color=colour))
            axes.text(x, y, label, ha="center", va="center")
    width = max(map(len, rows))
    axes.set(xlim=(-0.6, width - 0.4), ylim=(len(rows) - 0.4, -0.6), xticks=range(width))
    axes.set_yticks(range(len(rows)), names)


def _displayed(mime_type: str, content: str) -> bool:
    """Show it if this is a notebook, and say whether it is."""
    if "ipykernel" in sys.modules:
        sys.modules["IPython.display"].display({mime_type: content}, raw=True)
    return "ipykernel" in sys.modules


def _next_file(suffix: str) -> Path:
    return _folder() / f"{Path(sys.argv[0]).stem}-{1 + len([*_folder().iterdir()])}{suffix}"


@cache
def _folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="kvflash-pictures-"))
