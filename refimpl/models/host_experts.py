"""A layer's experts, with the *hot* ones on the device and the *cold* ones in host memory.

The chosen experts, hot or cold, are copied into a workspace that all layers share, and the usual `mix_experts` runs
on that. So no expert is ever dropped, and where one is kept cannot change a bit of the result.
"""

import numpy as np

from refimpl.device import Device
from refimpl.ops.experts import Stacks
from refimpl.ops.types import Array

ALIGNMENT = 256  # bytes; each part is aligned like a fresh allocation, so the same kernels can read it


class HostExperts:
    """An offloading `ExpertStore`. An expert is one row of bytes, with its three projections. `is_hot` is bool [X]."""

    def __init__(self, device: Device, stacks: Stacks, is_hot: np.ndarray) -> None:
        apart = [device.take_apart(stack) for stack in stacks]
        rows = np.concatenate([device.download(part) for parts, _ in apart for part in parts], axis=1)
        self.hot, self.cold = device.upload(rows[is_hot]), device.mapped(rows[~is_hot])
        hot_first = np.argsort(~is_hot, kind="stable")
        self._ops, self._homes = device.ops, device.upload(np.argsort(hot_first).astype(np.int32))

        self._projections = [([part.shape for part in parts], put_together) for parts, put_together in apart]
        self.workspace_bytes = sum(_aligned(part.size) for parts, _ in apart for part in parts)

    def work_in(self, workspace: Array) -> None:
        """Make this layer's stacks as views of the shared workspace, uint8 [workspace_bytes or more]."""
        self._parts: tuple[Array, ...] = ()
        stacks = []
        for shapes, put_together in self._projections:
            for experts, size in shapes:
                self._parts += (workspace[: experts * size].reshape(experts, size),)
                workspace = workspace[_aligned(experts * size) :]
            stacks.append(put_together(self._parts[-len(shapes) :]))
        self._stacks = Stacks(*stacks)

    def fetch(self, chosen: Array) -> Stacks:
        self._ops.fetch_experts(chosen, self._homes, self.hot, self.cold, self._parts)
        return self._stacks


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
