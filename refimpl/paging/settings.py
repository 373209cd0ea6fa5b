"""The numbers that shape a cache, checked once."""

from dataclasses import dataclass

from refimpl.errors import KVFlashError, whole_number
from refimpl.ops.formats import KVFormat, kv_format
from refimpl.paging.page_table import smallest_pool

LOOKAHEAD = 32  # tokens: enough for a short question and the chat template after it
WIDEST_BATCH = 32_768  # positions; a GPU's grid has room for no more, and nothing is gained long before that


@dataclass(frozen=True)
class Settings:
    """`Context` says what each one means."""

    pool: int | None
    kv: str
    max_ctx: int
    chunk: int = 64
    sinks: int = 1
    tail: int = 4
    tau: int = 64
    placement_seed: int | None = None
    batch: int = 1

    def __post_init__(self) -> None:
        kv_format(self.kv)
        least = {"max_ctx": 1, "chunk": 1, "sinks": 0, "tail": 1, "tau": 1, "batch": 1}
        least |= {name: 0 for name in ("pool", "placement_seed") if getattr(self, name) is not None}
        for name, bound in least.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), bound))
        if self.batch > 1 and self.width > WIDEST_BATCH:
            raise KVFlashError(f"batch must be at most {WIDEST_BATCH:,} positions, and {self.batch:,} chunks are more")
        if self.pool is None:
            return
        smallest = smallest_pool(self.sinks, self.tail) * self.chunk
        if self.pool < smallest:
            raise KVFlashError(
                f"a pool of {self.pool} slots is too small: the sinks, the tail, the head and one chunk to evict "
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
    def width(self) -> int:
        """Prefill is cut at multiples of this many positions."""
        return self.batch * self.chunk

    @property
    def spare(self) -> int:
        """Blocks beyond the pool's own, in which the chunks that a wide batch evicts last until its end."""
        return 0 if self.batch == 1 or self.pool is None else self.batch

    @property
    def lookahead(self) -> int:
        """The tokens that a lookahead probes, and so the furthest that a cache must be able to rewind."""
        return min(LOOKAHEAD, self.tail * self.chunk)

    def chunks_in(self, length: int) -> int:
        return -(-length // self.chunk)
