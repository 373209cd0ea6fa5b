"""The numbers that shape a cache, checked once."""

from dataclasses import asdict, dataclass
from typing import Any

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
    chunk: int = 64
    sinks: int = 1
    tail: int = 4
    tau: int = 64
    placement_seed: int | None = None
    batch: int = 1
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
        """The full cache is a pool with a block for every chunk there can be."""
        return self.chunks_in(self.max_ctx if self.pool is None else self.pool)

    @property
    def batch_positions(self) -> int:
        """Prefill is cut at multiples of this many positions."""
        return self.batch * self.chunk

    @property
    def spare(self) -> int:
        """Blocks beyond the pool's own, in which the chunks that a wide batch evicts last until its end."""
        return 0 if self.batch == 1 or self.pool is None else self.batch

    @property
    def lookahead(self) -> int:
        """The most tokens that a lookahead probes. With more, it could evict the chunk that it starts in."""
        return min(LOOKAHEAD, self.tail * self.chunk)

    @property
    def recent(self) -> int:
        """The latest tokens whose queries are kept. As many can be taken back without a copy of the rings."""
        return min(RECENT, self.lookahead)

    def probed(self, lookahead: object) -> int:
        """The most tokens that `feed` probes, given its `lookahead`."""
        if isinstance(lookahead, bool | np.bool_ | None):
            return self.lookahead if lookahead else 0
        count = whole_number("lookahead, if not True or False,", lookahead, least=0)
        return self.lookahead if count == 1 else min(count, self.lookahead)  # 1 is True

    def saved(self) -> dict[str, Any]:
        """As JSON. `exact` is left out unless it is on, so that files from before it keep their keys."""
        return {name: value for name, value in asdict(self).items() if name != "exact" or value}

    def chunks_in(self, length: int) -> int:
        return -(-length // self.chunk)
