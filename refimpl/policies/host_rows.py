"""Numbers that a policy keeps for each chunk. They grow with the text, so they lie on the host."""

import math
from collections.abc import Iterator

import numpy as np

from refimpl.device import Device
from refimpl.ops.types import Array
from refimpl.policies.policy import Evidence

ROWS_AT_ONCE = 256  # uploaded to the device at a time


def with_room(rows: np.ndarray, evidence: Evidence, shape: tuple[int, ...]) -> np.ndarray:
    """`rows`, or a longer copy of it, with float32 [*shape] for every chunk. New rows are 0.

    The memory is pinned, so that a GPU copies it quickly. Pinning is slow, so its size doubles each time.
    """
    if rows.shape[1:] != shape:  # there are none yet, or they were another context's
        rows = np.empty((0, *shape), np.float32)
    if len(rows) >= evidence.chunks:
        return rows
    count = min(2 * evidence.chunks, evidence.settings.chunks_in(evidence.settings.max_ctx))
    longer = evidence.device.host_memory(4 * count * math.prod(shape)).view(np.float32).reshape(count, *shape)
    longer[: len(rows)], longer[len(rows) :] = rows, 0
    return longer


def in_groups(device: Device, rows: np.ndarray) -> Iterator[Array]:
    """The rows on the device, a fixed number at a time."""
    for first in range(0, len(rows), ROWS_AT_ONCE):
        yield device.upload(rows[first : first + ROWS_AT_ONCE])
