"""Keeping a benchmark's figures, and a picture of them, in a folder."""

import importlib.util
import io
import json
from pathlib import Path
from typing import Any

from refimpl.support.display import note
from refimpl.support.errors import KVFlashError, user_path
from refimpl.support.output_files import Kind

FIGURES = Kind("a benchmark's figures", rb'\s*\{.*"(weight_bytes_per_token|memory_rate)": ')  # `context`, `kernels`
PLOT = Kind("a plot", rb"\x89PNG.*Software\0Matplotlib")


def output_folder(name: str | None, benchmark: str) -> Path | None:
    """Made now, so that a bad one is refused before the run and not after it."""
    if name is None:
        return None
    if not importlib.util.find_spec("matplotlib"):
        raise KVFlashError("--out draws a plot, which needs matplotlib; install the `tutorials` extra")
    try:
        user_path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KVFlashError(f"cannot use {name} as the folder for --out: {error.strerror}") from error
    FIGURES.refuse_others(user_path(name) / f"{benchmark}.json")
    PLOT.refuse_others(user_path(name) / f"{benchmark}.png")
    return user_path(name)


def save(folder: Path | None, benchmark: str, figures: dict[str, Any]) -> None:
    if folder is None:
        return
    FIGURES.write(folder / f"{benchmark}.json", json.dumps(figures).encode())
    from refimpl.bench.tools.plots import PLOTS

    save_plot(PLOTS[benchmark](figures), folder / f"{benchmark}.png", dpi=110)
    note(f"saved {benchmark}.json and {benchmark}.png in {folder}")


def save_plot(figure: Any, path: Path, dpi: int) -> None:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=dpi)
    PLOT.write(path, picture.getvalue())
