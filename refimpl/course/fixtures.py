"""The tests' tiny checkpoints, each with the outputs that Hugging Face transformers computed from it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from refimpl.course.plain_cache import PlainCache
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.support.errors import KVFlashError

CLONE = Path(__file__).parents[2]  # or, in an installed package, the folder that holds it
_INSTALLED = Path(__file__).with_name("checkpoints")  # setup.py puts the tests' folder here
CHECKPOINTS = _INSTALLED if _INSTALLED.is_dir() else CLONE / "tests" / "fixtures" / "models"
TOLERANCE = 1e-3  # on logits of about 1, as in the tests. Rounding stays well below it, and a mistake far above


class Fixture(NamedTuple):
    """A model with a real family's architecture and random weights, a text, and the right answers for that text."""

    model: Model
    ids: list[int]  # [T]
    logits: np.ndarray  # [T, V]
    layers: np.ndarray  # the residual stream after each layer: [layers, T, E]

    def weights(self, under: str = "") -> dict[str, np.ndarray]:
        """The checkpoint's tensors in float32, by what follows `under` in their names, such as "layers.0."."""
        found = {}
        for file in Path(self.model.name).glob("*.safetensors"):
            for name, tensor in load_file(file).items():
                name = name.removeprefix("model.").removeprefix("language_model.")
                if name.startswith(under):
                    found[name.removeprefix(under)] = tensor.astype(np.float32)
        return dict(sorted(found.items()))

    def errors(self) -> np.ndarray:
        """Run the text -> each position's largest error, after each layer and then in the logits: [layers + 1, T]."""
        cache = PlainCache(self.model)
        logits = np.array([cache.run(token) for token in self.ids])
        outputs = np.array([cache.outputs[layer] for layer in range(len(self.layers))])
        return np.vstack([np.abs(outputs - self.layers).max(axis=2), np.abs(logits - self.logits).max(axis=1)])


def load_fixture(name: str) -> Fixture:
    folder = CHECKPOINTS / name
    if not folder.is_dir():
        names = ", ".join(sorted(each.name for each in CHECKPOINTS.glob("*")))
        raise KVFlashError(f"there is no fixture {name!r} in {CHECKPOINTS}, which has: {names}")
    with np.load(folder / "expected.npz") as expected:
        return Fixture(load_model(folder), expected["ids"].tolist(), expected["logits"], expected["layers"])
