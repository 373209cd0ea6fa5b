"""Where a model's weights are to be kept, and whether they fit there. The loader asks before it reads any."""

from itertools import count

import numpy as np

from refimpl.checkpoints.weights import Holding, Survey
from refimpl.device import Device
from refimpl.models.expert_placement import MixtureOnGpu, Placement
from refimpl.models.expert_profile import ExpertProfile
from refimpl.models.host_experts import HostExperts
from refimpl.ops.experts import ExpertStore, Stacks
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import available_host_memory, format_bytes


def check_fit(survey: Survey, device: Device, holding: Holding) -> None:
    """Refuse weights that are all to be on the device, if they do not fit there."""
    needed, free = survey.loaded_bytes(holding), device.free_memory()
    cure = "see `kvflash plan`, or run it on the CPU, where weights can stay memory-mapped"
    if free is None:
        free, cure = available_host_memory(), "a checkpoint loaded with widen=False stays memory-mapped instead"
    elif survey.expert_layers:
        cure = "give gpu_memory (--gpu-memory), which keeps some experts on the host"
    if needed > free:
        raise KVFlashError(
            f"the weights take {format_bytes(needed)}, and the {device.description} has {format_bytes(free)} free; "
            + cure
        )


def usable_memory(device: Device, gpu_memory: int) -> int:
    """The GPU's bytes that may be used: `gpu_memory`, or what is free if that is less."""
    if (free := device.free_memory()) is None:
        raise KVFlashError("gpu_memory (--gpu-memory, --spark) caps a GPU's memory, and this would run on the CPU")
    return min(whole_number("gpu_memory", gpu_memory, least=1), free)


def uses_of(profile: object, survey: Survey) -> np.ndarray | None:
    if profile is not None and not isinstance(profile, ExpertProfile):
        raise KVFlashError(f"profile must be an ExpertProfile, not {profile!r}; ExpertProfile.load reads a file")
    return profile.uses_in(survey.expert_layers) if profile else None


def place(survey: Survey, holding: Holding, gpu: int, reserve: int, uses: np.ndarray | None) -> Placement:
    """Offload experts until `reserve` of the `gpu` bytes is free, and check that the host can hold them."""
    placement = MixtureOnGpu.of(survey, gpu, holding).place(whole_number("reserve", reserve, least=0), uses)
    if placement.cold_bytes > (free := available_host_memory()):
        raise KVFlashError(
            f"the cold experts take {format_bytes(placement.cold_bytes)}, and {format_bytes(free)} of host memory is "
            "free; raise gpu_memory (--gpu-memory), or use smaller weights"
        )
    return placement


class ExpertKeeper:
    """Offloads each layer's cold experts as soon as it is loaded, so the device holds at most one layer's of them."""

    def __init__(self, device: Device, placement: Placement | None, profile: ExpertProfile | None) -> None:
        self._device, self._placement, self._profile = device, placement, profile
        self._layers, self._split = count(), list[HostExperts]()

    def __call__(self, stacks: Stacks) -> ExpertStore:
        layer = next(self._layers)
        store: ExpertStore = stacks
        if self._placement and not self._placement.is_hot[layer].all():
            self._split.append(store := HostExperts(self._device, stacks, self._placement.is_hot[layer]))
        return self._profile.counting(layer, store, self._device) if self._profile else store

    def finish(self) -> None:
        """Allocate the shared workspace. If a decoding step did that, each CUDA graph would keep one of its own."""
        if self._split:
            self._device.release_idle_memory()
            workspace = self._device.zeros((max(layer.workspace_bytes for layer in self._split),), np.uint8)
            for layer in self._split:
                layer.work_in(workspace)
