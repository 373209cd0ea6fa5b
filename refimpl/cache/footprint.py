"""What a cache costs, from its layout and settings alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from refimpl.cache.model_cache import paged_layers
from refimpl.cache.recent import recent_rows
from refimpl.cache.recurrent import state_size
from refimpl.cache.ring import ring_blocks, ring_format
from refimpl.cache_spec import LayerMemory, Recurrent, Sliding
from refimpl.paging.settings import Settings
from refimpl.paging.staging import batch_chunks
from refimpl.paging.streaming import piece_chunks


@dataclass(frozen=True)
class Footprint:
    """A cache's bytes, as allocated. Only `per_token` is multiplied by a length: the pool's, or the text's."""

    per_token: int  # K and V of the paged layers
    rings: int
    recurrent: int  # twice the state: a batch writes a second copy, so that it can be taken back
    scoring: int  # recent queries and the staging buffer
    spare: int  # the blocks that a wide batch needs
    streaming: int  # the double buffer of exact mode

    @property
    def fixed(self) -> int:
        return self.rings + self.recurrent + self.scoring + self.spare + self.streaming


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
        scoring=queries + 2 * batch_chunks(chunk_keys, settings) * chunk_keys,
        spare=2 * settings.spare * chunk_keys,
        streaming=2 * piece * 2 * chunk_keys // len(layers),
    )


def _ring_bytes(memory: Sliding, settings: Settings) -> int:
    rows = ring_blocks(memory.window, settings) * settings.chunk
    return 2 * rows * memory.heads.kv_heads * ring_format(settings).row_bytes(memory.heads.size)
