"""The numbers that shape a cache, checked once."""

from dataclasses import dataclass

import numpy as np

from refimpl.ops.formats.kv import KVFormat, kv_format
from refimpl.paging.page_table import smallest_pool
from refimpl.support.errors import KVFlashError, whole_number

LOOKAHEAD = 256  # tokens: enough for a question, instructions after it, and the chat template
RECENT = 32  # tokens, whose queries a policy is shown at a reselect in mid-answer
WIDEST_BATCH = 32_768  # positions; a GPU's grid has room for no more, and nothing is gained long before that


@dataclass(frozen=True)
class Settings:
    """The sizes and formats of one context's cache. `Context` says what each one means."""

    pool: int | None
    kv: str
    max_ctx: int
    chunk: int = 64  # the chunk size, in positions
    sinks: int = 1
    tail: int = 4
    tau: int = 64
    placement_seed: int | None = None
    batch: int = 1  # the batch size, in chunks
    exact: bool = False

    def __post_init__(self) -> None:
        kv_format(self.kv)
        if not isinstance(self.exact, bool):
            raise KVFlashError(f"exact must be True or False, not {self.exact!r}")
        least = {"max_ctx": 1, "chunk": 1, "sinks": 0, "tail": 1, "tau": 1, "batch": 1}
        least |= {name: 0 for name in ("pool", "placement_seed") if getattr(self, name) is not None}
        for name, bound in least.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), bound))
        if self.batch > 1 and self.batch_positions > WIDEST_BATCH:
            raise KVFlashError(f"batch must be at most {WIDEST_BATCH:,} positions, and {self.batch:,} chunks are more")
        if self.pool is None:
            return
        smallest = smallest_pool(self.sinks, self.tail) * self.chunk
        if self.pool < smallest:
            raise KVFlashError(
                f"a pool of {self.pool} slots is too small: the sinks, the tail, the newest chunk and one to evict "
                f"need at least {smallest}"
            )
        if self.pool % self.chunk:
            raise KVFlashError(f"the pool must be a multiple of the chunk size, {self.chunk}, and {self.pool} is not")

    @property
    def format(self) -> KVFormat:
        return kv_format(self.kv)

    @property
    def blocks(self) -> int:
        """How many blocks the pool has. The full cache is simply a pool with a block for every possible chunk."""
        return self.chunks_in(self.max_ctx if self.pool is None else self.pool)

    @property
    def batch_positions(self) -> int:
        """Prefill is cut at multiples of this many positions."""
        return self.batch * self.chunk

    @property
    def spare(self) -> int:
        """How many extra blocks a wide batch needs, so that the chunks which it evicts stay readable until it ends."""
        return 0 if self.batch == 1 or self.pool is None else self.batch

    @property
    def max_lookahead(self) -> int:
        """The most tokens that a lookahead probes. With more, it could evict the chunk that it starts in."""
        return min(LOOKAHEAD, self.tail * self.chunk)

    @property
    def recent(self) -> int:
        """How many recent tokens keep their queries for the policy. Rewinding this far needs no copy of the rings."""
        return min(RECENT, self.max_lookahead)

    def probed(self, lookahead: object) -> int:
        """How many tokens `feed` reads twice, at most, for this value of its argument `lookahead`."""
        if isinstance(lookahead, bool | np.bool_ | None):
            return self.max_lookahead if lookahead else 0
        return min(whole_number("lookahead, if not True or False,", lookahead, least=0), self.max_lookahead)

    def chunks_in(self, length: int) -> int:
        return -(-length // self.chunk)
