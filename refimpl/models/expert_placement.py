"""Expert offloading: which of an MoE model's experts stay on the GPU ("hot"), and which on the host ("cold").

The KV cache and the experts compete for the GPU's memory. A pool takes less than a full cache, so it leaves more
experts hot. Both `kvflash plan` and the loader decide by this file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refimpl.checkpoints.weights import AS_STORED, Holding, Survey
from refimpl.support.errors import KVFlashError
from refimpl.support.memory import format_bytes

MIB = 1 << 20
MARGIN = (200 + 512) * MIB  # the CUDA runtime's own use once kernels run, plus a safety margin
RESERVE = 1024 * MIB  # for caches and work, unless the caller knows better


class ExpertLayer(NamedTuple):
    number: int
    top_k: int
    size: int  # of one expert, in bytes; layers may be quantised differently


class Placement(NamedTuple):
    is_hot: list[np.ndarray]  # bool [X] for each layer
    budget: int  # the bytes that hot experts could take
    cold_bytes: int

    @property
    def hot(self) -> int:
        return sum(int(layer.sum()) for layer in self.is_hot)

    @property
    def cold(self) -> int:
        return sum(map(len, self.is_hot)) - self.hot


@dataclass(frozen=True)
class MixtureOnGpu:
    """A model's weights on a GPU of which it may use `gpu` bytes."""

    gpu: int
    core: int  # the bytes of all weights but the experts'
    layers: Sequence[ExpertLayer]

    @classmethod
    def of(cls, survey: Survey, gpu: int, holding: Holding = AS_STORED) -> "MixtureOnGpu":
        sizes = survey.expert_bytes(holding)
        layers = [
            ExpertLayer(layer.number, layer.top_k, size // layer.number)
            for layer, size in zip(survey.expert_layers, sizes, strict=True)
        ]
        return cls(gpu, survey.loaded_bytes(holding) - sum(sizes), layers)

    @property
    def least_bytes(self) -> int:
        """The least that the weights can take on the GPU: the core, the workspace, and `top_k` hot experts a layer."""
        whole = [layer.number * layer.size for layer in self.layers]
        return self.core + min(max(whole) + sum(layer.top_k * layer.size for layer in self.layers), sum(whole))

    def place(self, reserve: int, uses: np.ndarray | None = None) -> Placement:
        """Choose the hot experts, leaving `reserve` bytes for caches and work. `uses` [layers, X] ranks them."""
        whole = [layer.number * layer.size for layer in self.layers]
        room = self.gpu - self.core - MARGIN - reserve
        if room >= sum(whole):
            return Placement([np.ones(layer.number, bool) for layer in self.layers], sum(whole), 0)

        budget = room - max(whole, default=0)  # the workspace into which the chosen experts are fetched
        least = sum(layer.top_k * layer.size for layer in self.layers)
        if budget < least:
            raise KVFlashError(self._shortage(reserve, budget, least))
        is_hot = _busiest(self.layers, budget, uses)
        cold = sum(int((~own).sum()) * layer.size for own, layer in zip(is_hot, self.layers, strict=True))
        return Placement(is_hot, budget, cold)

    def _shortage(self, reserve: int, budget: int, least: int) -> str:
        taken = f"{format_bytes(self.core)} of weights and {format_bytes(reserve + MARGIN)} of KV, work and margins"
        cure = f"lower the pool, or have {format_bytes(self.gpu - budget + least)} both allowed and free"
        if not self.layers:
            return f"{taken} do not fit in {format_bytes(self.gpu)}, and there is no expert to move; {cure}"
        return (
            f"beside {taken}, {format_bytes(self.gpu)} leaves {format_bytes(max(budget, 0))} for experts, "
            f"and those of one token take {format_bytes(least)}; {cure}"
        )


def _busiest(layers: Sequence[ExpertLayer], budget: int, uses: np.ndarray | None) -> list[np.ndarray]:
    """Which experts are hot: each layer's `top_k` busiest, and then those with the most uses per byte, while they fit.

    On a tie the earlier layer wins, so that with no profile whole layers are hot, and have nothing to fetch.
    """
    is_hot, waiting = [], []
    for index, layer in enumerate(layers):
        counts = np.ones(layer.number, np.int64) if uses is None else uses[index]
        ranked = np.argsort(-counts, kind="stable").tolist()
        is_hot.append(np.isin(np.arange(layer.number), ranked[: layer.top_k]))
        budget -= layer.top_k * layer.size
        waiting += [(-counts[each] / layer.size, -counts[each], index, each) for each in ranked[layer.top_k :]]
    for _, _, index, expert in sorted(waiting):
        if layers[index].size <= budget:
            is_hot[index][expert] = True
            budget -= layers[index].size
    return is_hot
