"""The tiny checkpoints, and the real one."""

from functools import cache
from pathlib import Path

from refimpl import load_model

FIXTURES = Path(__file__).parent / "fixtures"
FAMILIES = sorted(folder.name for folder in (FIXTURES / "models").iterdir())
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny(family):
    return str(FIXTURES / "models" / family)


@cache
def tiny_model(family, device="cpu"):
    """In float32 on both devices, so that "within rounding" means float32's rounding."""
    return load_model(tiny(family), device, widen=True)


def on_cpu(model):
    return tiny_model(Path(model.name).name)
