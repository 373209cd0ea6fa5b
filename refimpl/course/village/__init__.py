"""Three tiny trained models, in the layouts of Qwen's hybrid with experts, Gemma 4 and Laguna, and their stories."""

from pathlib import Path

from refimpl.course.village.stories import Riddle, riddle
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.support.errors import KVFlashError

__all__ = ["NAMES", "Riddle", "folder_of", "load_trained", "riddle"]

NAMES = ["qwen", "gemma", "laguna"]


def folder_of(name: str) -> Path:
    if name not in NAMES:
        raise KVFlashError(f"there is no trained model {name!r}; choose from {', '.join(NAMES)}")
    return Path(__file__).parent / name


def load_trained(name: str = "qwen", device: str = "cpu") -> Model:
    return load_model(folder_of(name), device)
