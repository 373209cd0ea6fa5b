"""For the cells that need the real SmolLM2 or a GPU. Each runs if it can, and otherwise says why not."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

from refimpl.checkpoints.hub import SMOLLM
from refimpl.models.load import load_model
from refimpl.models.model import Model


def real_model() -> Model | None:
    """SmolLM2, if it is on this machine already. A lesson never downloads it."""
    with warnings.catch_warnings(action="ignore"):  # in a notebook, its progress bars ask for widgets
        from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(SMOLLM, "model.safetensors")
    if isinstance(weights, str) and Path(weights).with_name("tokenizer.json").exists():
        return load_model(Path(weights).parent)
    print(f"Skipped: this cell needs {SMOLLM}, which is not on this machine. `kvflash demo` downloads it.")
    return None


def run_on_a_gpu(*arguments: str) -> None:
    """Run `kvflash` in a process of its own, as this one has the simulator switched on."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_ENABLE_CUDASIM"}
    run = subprocess.run([sys.executable, "-m", "refimpl", *arguments], env=environment, capture_output=True, text=True)
    if "no usable GPU" in run.stderr or "needs PyTorch" in run.stderr:
        print(f"Skipped `kvflash {' '.join(arguments)}`:", run.stderr.rpartition("kvflash: ")[2].strip())
    elif run.returncode:
        raise RuntimeError(run.stderr)
    else:
        print(run.stdout)
