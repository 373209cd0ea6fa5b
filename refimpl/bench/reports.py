"""Keeping a benchmark's figures, and a picture of them, in a folder."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from refimpl.display import note
from refimpl.errors import KVFlashError, user_path


def output_folder(name: str | None) -> Path | None:
    """Made now, so that a bad one is refused before the run and not after it."""
    if name is None:
        return None
    if not importlib.util.find_spec("matplotlib"):
        raise KVFlashError("--out draws a plot, which needs matplotlib; install the `tutorials` extra")
    try:
        user_path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KVFlashError(f"cannot use {name} as the folder for --out: {error.strerror}") from error
    return user_path(name)


def save(folder: Path | None, benchmark: str, figures: dict[str, Any]) -> None:
    if folder is None:
        return
    (folder / f"{benchmark}.json").write_text(json.dumps(figures))
    from refimpl.bench.plots import PLOTS

    PLOTS[benchmark](figures).savefig(folder / f"{benchmark}.png", dpi=110)
    note(f"saved {benchmark}.json and {benchmark}.png in {folder}")
