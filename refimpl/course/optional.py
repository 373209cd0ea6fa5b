"""For the cells that need the real SmolLM2 or a GPU. Each runs if it can, and otherwise says why not."""

import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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


def call_on_a_gpu(function: Callable[..., Any], *arguments: Any) -> Any:
    """What a lesson's function returns in a process with the real `cuda`, or None if there is no GPU."""
    if shutil.which("nvidia-smi") and find_spec("numba_cuda"):
        from cuda_kernels import OLDEST_CARD
        from refimpl.course.grading.kernel_hardware import Job, on_hardware  # it imports Numba, which is slow

        report = on_hardware(Job([], [(function, arguments)], OLDEST_CARD))
        if report.failure:
            raise RuntimeError(report.failure)
        if report.card:
            print(f"On the {report.card}:")
            return report.results[0]
    print("Skipped: this cell needs an NVIDIA GPU, and the extra `cu13` or `cu12`.")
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
