"""The host's copy of every chunk that has ever left the pool, byte for byte."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from refimpl.device import Device
from refimpl.support.errors import KVFlashError
from refimpl.support.memory import available_host_memory, format_bytes

SLAB_BYTES = 64 << 20  # pinning memory is slow, so it is taken in large slabs
SLAB_CHUNKS = 256  # at most, so that a tiny model takes little


def check_host_memory(needed: int, already: int = 0) -> None:
    """Refuse a text that needs `needed` bytes on the host, if the part not `already` allocated is not free."""
    if needed > already and needed - already > (available := available_host_memory()):
        raise _no_room(needed, f"only {format_bytes(available)} of memory is free")


def _no_room(needed: int, reason: str) -> KVFlashError:
    return KVFlashError(
        f"this text's keys and values need {format_bytes(needed)} on the host and {reason}; "
        "use a shorter text, a lower max_ctx (--max-ctx) or a smaller KV format"
    )


class HostStore:
    def __init__(self, device: Device, block_bytes: int) -> None:
        self._device, self._block_bytes = device, block_bytes
        self._per_slab = max(1, min(SLAB_CHUNKS, SLAB_BYTES // block_bytes))
        self._slabs: list[np.ndarray] = []
        self.held: set[int] = set()

    @property
    def nbytes(self) -> int:
        return len(self.held) * self._block_bytes

    @property
    def reserved_bytes(self) -> int:
        return len(self._slabs) * self._per_slab * self._block_bytes

    def __getitem__(self, chunk: int) -> np.ndarray:
        """The memory reserved for a chunk: uint8 [block bytes]."""
        slab, index = divmod(chunk, self._per_slab)
        return self._slabs[slab][index]

    def runs(self, chunks: list[int]) -> Iterator[np.ndarray]:
        """These chunks' memory, in contiguous runs that can each be copied at once: each uint8 [N, block bytes]."""
        numbers = np.array(chunks, int)
        starts = np.flatnonzero((np.diff(numbers, prepend=-2) != 1) | (numbers % self._per_slab == 0)).tolist()
        for start, stop in pairwise([*starts, len(chunks)]):
            slab, index = divmod(chunks[start], self._per_slab)
            yield self._slabs[slab][index : index + stop - start]

    def copy(self, chunks: int) -> "HostStore":
        """A new store with the first `chunks` of this one's."""
        twin = HostStore(self._device, self._block_bytes)
        twin.reserve(chunks)
        for chunk in range(chunks):
            twin[chunk][:] = self[chunk]
        twin.held = set(range(chunks))
        return twin

    def reserve(self, chunks: int) -> None:
        """Make sure that the first `chunks` chunks have a place."""
        check_host_memory(chunks * self._block_bytes, already=self.reserved_bytes)
        while len(self._slabs) * self._per_slab < chunks:
            try:
                slab = self._device.host_memory(self._per_slab * self._block_bytes)
            except MemoryError as error:
                raise _no_room(chunks * self._block_bytes, "the system refused that memory") from error
            self._slabs.append(slab.reshape(self._per_slab, self._block_bytes))
