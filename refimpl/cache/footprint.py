"""What a cache costs, from its layout and settings alone."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from refimpl.cache.model_cache import paged_layers
from refimpl.cache.recent import recent_rows
from refimpl.cache.recurrent import state_size
from refimpl.cache.ring import ring_blocks, ring_format
from refimpl.cache.shares import meter_floats
from refimpl.cache_spec import LayerMemory, Recurrent, Sliding
from refimpl.paging.page_table import smallest_pool
from refimpl.paging.settings import Settings
from refimpl.paging.staging import group_chunks
from refimpl.paging.streaming import piece_chunks

WORK_RESERVE = 1 << 30  # bytes of a GPU's memory that a cache leaves for activations, CUDA graphs and cuBLAS


@dataclass(frozen=True)
class Footprint:
    """A cache's bytes, as allocated. Only `per_token` is multiplied by a length: the pool's, or the text's."""

    per_token: int  # K and V of the paged layers
    rings: int
    recurrent: int  # twice the state: a batch writes a second copy, so that it can be taken back
    scoring: int  # recent queries and the staging buffer
    spare: int  # the blocks that a wide batch needs
    streaming: int  # the double buffer of exact mode
    shares: int  # and its measurements of attention

    @property
    def fixed(self) -> int:
        return self.rings + self.recurrent + self.scoring + self.spare + self.streaming + self.shares


def footprint(layout: Sequence[LayerMemory], settings: Settings) -> Footprint:
    layers, paged = paged_layers(layout)
    heads = paged.heads
    keys_per_token = len(layers) * heads.kv_heads * settings.format.row_bytes(heads.size)
    queries = len(layers) * recent_rows(settings.recent, settings) * heads.query_heads * heads.size * 4
    chunk_keys = settings.chunk * keys_per_token
    piece = piece_chunks(len(layers), heads, settings) if settings.exact and settings.pool else 0
    return Footprint(
        per_token=2 * keys_per_token,
        rings=sum(_ring_bytes(memory, settings) for memory in layout if isinstance(memory, Sliding)),
        recurrent=sum(2 * 4 * state_size(memory) for memory in layout if isinstance(memory, Recurrent)),
        scoring=queries + 2 * group_chunks(chunk_keys, settings) * chunk_keys,
        spare=2 * settings.spare * chunk_keys,
        streaming=2 * piece * 2 * chunk_keys // len(layers),
        shares=4 * sum(meter_floats(heads, settings)) if piece else 0,
    )


def cache_bytes(layout: Sequence[LayerMemory], settings: Settings) -> int:
    cost = footprint(layout, settings)
    return settings.blocks * settings.chunk * cost.per_token + cost.fixed


def largest_pool(layouts: Sequence[Sequence[LayerMemory]], settings: Settings, room: int) -> int | None:
    """The most slots that models of these layouts can each have in `room` bytes; None if full caches fit.

    If not even the smallest pool fits, that one is returned, and allocating it will raise the error.
    """

    def too_large(pool: int | None) -> bool:
        return sum(cache_bytes(layout, replace(settings, pool=pool)) for layout in layouts) > room

    smallest = smallest_pool(settings.sinks, settings.tail) * settings.chunk
    if not too_large(None) or smallest >= settings.max_ctx:
        return None
    pools = range(smallest, settings.max_ctx, settings.chunk)
    return pools[max(bisect_left(pools, True, key=too_large) - 1, 0)]


def _ring_bytes(memory: Sliding, settings: Settings) -> int:
    rows = ring_blocks(memory.window, settings) * settings.chunk
    return 2 * rows * memory.heads.kv_heads * ring_format(settings).row_bytes(memory.heads.size)
