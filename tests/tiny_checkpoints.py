"""The tiny checkpoints, and the real one."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from refimpl import load_model
from refimpl.models.load import survey_model

FIXTURES = Path(__file__).parent / "fixtures"
FAMILIES = sorted(folder.name for folder in (FIXTURES / "models").iterdir())
QUICK = ["llama", "qwen3_5_moe", "gemma4_shared", "laguna"]  # between them these have every kind of layer
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


WIDE = "-wide"  # after a family's name: its config with heads of 128, which tq3_0 needs


def tiny(family):
    return _write_wide(family) if family.endswith(WIDE) else str(FIXTURES / "models" / family)


@cache
def _write_wide(name):
    """The weights are random, and in a file, so that both devices have the same.

    Scores are kept small. Under sharper attention, one code that a GPU's rounding flips goes on to flip many more.
    """
    source, folder = Path(tiny(name.removesuffix(WIDE))), Path(tempfile.mkdtemp()) / name
    atexit.register(shutil.rmtree, folder.parent)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.npz"))
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text["global_head_dim" if "global_head_dim" in text else "head_dim"] = 128
    if "query_pre_attn_scalar" in text:
        text["query_pre_attn_scalar"] *= 4
    (folder / "config.json").write_text(json.dumps(config))
    rng, weights = np.random.default_rng(0), {}
    for tensor, (shape, *_) in survey_model(folder, random_weights=True)[1].requests.items():
        centred = len(shape) > 1 or tensor.endswith("bias")  # large biases would drown what attention finds
        values = rng.normal(0, shape[-1] ** -0.5, shape) if centred else rng.uniform(0.1, 0.4, shape)
        weights[tensor] = values.astype(np.float32)
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@cache
def tiny_model(family, device="cpu"):
    """In float32 on both devices, so that "within rounding" means float32's rounding."""
    return load_model(tiny(family), device, widen=True)


def suited_to(kv, model):
    """This tiny model, or its wide relative if the format needs that."""
    return tiny_model(Path(model.name).name + WIDE, model.device.name) if kv == "tq3_0" else model


def on_cpu(model):
    return model.on_cpu() if hasattr(model, "on_cpu") else tiny_model(Path(model.name).name)
