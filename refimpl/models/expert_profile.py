"""How often each expert has been chosen, so that the busiest can be kept on the GPU."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refimpl.checkpoints.weights import ExpertShape
from refimpl.device import Device
from refimpl.ops.experts import ExpertStore, Stacks
from refimpl.ops.types import Array
from refimpl.support.errors import FilePath, KVFlashError, user_path
from refimpl.support.output_files import Kind

FORMAT, VERSION = "kvflash-expert-profile", 1
PROFILE = Kind("an expert profile", rb".{0,200}" + FORMAT.encode())
MOST_USES = 2**62  # leaves int64 room to go on counting


class Counting(NamedTuple):
    """Wraps a layer's `ExpertStore`, and counts how often each expert is chosen. The counts stay on the device."""

    store: ExpertStore
    device: Device
    uses: Array  # int64 [X]

    def fetch(self, chosen: Array) -> Stacks:
        self.device.ops.count_uses(chosen, self.uses)
        return self.store.fetch(chosen)


class ExpertProfile:
    """Use counts for every expert. `load_model` keeps the busiest on the GPU, and the model then adds to the counts."""

    def __init__(self) -> None:
        self._earlier = np.zeros((0, 0), np.int64)
        self._counters: list[tuple[int, Device, Array]] = []  # each with its layer

    @property
    def uses(self) -> np.ndarray:
        """int64 [layers with experts, X]."""
        uses = self._earlier.copy()
        for layer, device, counts in self._counters:
            uses[layer] += device.download(counts)
        return uses

    def save(self, path: FilePath) -> None:
        if not self._earlier.size:
            raise KVFlashError("this profile is empty; give it to load_model first")
        PROFILE.write(path, json.dumps({"format": FORMAT, "version": VERSION, "uses": self.uses.tolist()}).encode())

    @classmethod
    def load(cls, path: FilePath) -> "ExpertProfile":
        try:
            saved = json.loads(user_path(path).read_bytes())
        except OSError as error:
            raise KVFlashError(f"cannot read the expert profile {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise KVFlashError(f"{path} is not an expert profile, or is damaged: {error}") from error
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise KVFlashError(f"{path} is not an expert profile; write one with --save-expert-profile")
        if saved.get("version") != VERSION:
            raise KVFlashError(f"{path} has format version {saved.get('version')}, and this kvflash reads {VERSION}")
        uses = np.array(saved.get("uses"), object)
        if uses.ndim != 2 or not uses.size or not all(type(n) is int and 0 <= n < MOST_USES for n in uses.flat):
            raise KVFlashError(f'{path} is damaged: "uses" must be equally long lists of counts, one for each layer')
        profile = cls()
        profile._earlier = uses.astype(np.int64)
        return profile

    def uses_in(self, layers: Sequence[ExpertShape]) -> np.ndarray:
        """`uses`, after checking that its shape matches these layers. An empty profile takes their shape."""
        if not layers:
            raise KVFlashError("this model has no experts, so it has no use for an expert profile")
        shape = len(layers), layers[0].number
        if not self._earlier.size:
            self._earlier = np.zeros(shape, np.int64)
        if self._earlier.shape != shape:
            message = "the expert profile is of {} layers of {} experts, and this model has {} of {}"
            raise KVFlashError(message.format(*self._earlier.shape, *shape))
        return self.uses

    def counting(self, layer: int, store: ExpertStore, device: Device) -> ExpertStore:
        counts = device.zeros(self._earlier.shape[1:], np.int64)
        self._counters.append((layer, device, counts))
        return Counting(store, device, counts)
