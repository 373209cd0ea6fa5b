"""Routing that follows a known distribution, as a router with random weights follows none."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refimpl.bench.tools import gpu
from refimpl.device import Device
from refimpl.models.expert_placement import ExpertLayer
from refimpl.models.expert_profile import ExpertProfile
from refimpl.ops.experts import ExpertStore, Stacks
from refimpl.ops.types import Array

PROFILED_TOKENS = 4096


class Overruling(NamedTuple):
    """A layer's store of experts that first overwrites the router's choice. The router still does its work."""

    store: ExpertStore
    script: Array  # int32 [the most tokens in a batch, K]

    def fetch(self, chosen: Array) -> Stacks:
        chosen[...] = self.script[: len(chosen)]
        return self.store.fetch(chosen)


class RiggedRouting(ExpertProfile):
    """A profile that makes itself come true. In each layer, the expert of rank r has a weight of r ** -skew.

    The experts are placed by the counts of other draws than those that are timed, as by a profile of other text.
    """

    def __init__(self, layers: Sequence[ExpertLayer], skew: float, batch_positions: int) -> None:
        super().__init__()
        self._rng, self._skew, self._batch_positions = np.random.default_rng(0), skew, batch_positions
        self._top_k, self._experts = layers[0].top_k, layers[0].number
        self._ranks = np.stack([1 + self._rng.permutation(self._experts) for _ in layers])
        if skew:
            profiled = self.draw(PROFILED_TOKENS).reshape(len(layers), -1)
            self._earlier = np.stack([np.bincount(picks, minlength=self._experts) for picks in profiled])
        else:  # counts would differ only by chance, and a user would have no use for them
            self._earlier = np.ones((len(layers), self._experts), np.int64)
        self.peak_while_loading = 0  # the driver's count of bytes

    def draw(self, tokens: int) -> np.ndarray:
        """int32 [layers, tokens, K]. The K largest of log weight + Gumbel noise are a draw without replacement."""
        merits = (self._rng.gumbel(size=(tokens, self._experts)) - self._skew * np.log(each) for each in self._ranks)
        return np.stack([np.argsort(-merit)[:, : self._top_k] for merit in merits]).astype(np.int32)

    def choose(self, chosen: np.ndarray) -> None:
        """What the next batches choose: [layers, T, K]."""
        self._device.write(self._script[: chosen.shape[1]], chosen.swapaxes(0, 1))

    def counting(self, layer: int, store: ExpertStore, device: Device) -> ExpertStore:
        """The loader calls this for each layer, while it still holds that layer whole."""
        if layer == 0:
            shape = self._batch_positions, len(self._ranks), self._top_k  # tokens first, so a step is one write
            self._device, self._script = device, device.zeros(shape, np.int32)
        self.peak_while_loading = max(self.peak_while_loading, gpu.used_memory())
        return Overruling(store, self._script[:, layer])
