"""What a cache costs, and how the command line turns `--pool` into a number of slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from refimpl.layout import LayerMemory, Recurrent, Sliding
from refimpl.memory import format_bytes
from refimpl.paging.cache import paged_layers
from refimpl.paging.page_table import smallest_pool
from refimpl.paging.recent import recent_rows
from refimpl.paging.recurrent import state_size
from refimpl.paging.ring import ring_blocks, ring_format
from refimpl.paging.settings import Settings
from refimpl.paging.staging import batch_chunks

POOL_STEP = 256
MAX_AUTO_POOL = 16_384
WORK_RESERVE = 1 << 30  # bytes of device memory left for activations, CUDA graphs and cuBLAS

PoolRequest = int | Literal["auto", "full"]


@dataclass(frozen=True)
class Footprint:
    """In bytes, as allocated. Only `per_token` is multiplied by a length: the pool's, or on the host the text's."""

    per_token: int  # K and V of the paged layers
    rings: int
    recurrent: int  # twice the state: a batch writes a second copy, so that it can be taken back
    scoring: int  # recent queries and the staging buffer
    spare: int  # the blocks that a wide batch needs

    @property
    def fixed(self) -> int:
        return self.rings + self.recurrent + self.scoring + self.spare


def footprint(layout: Sequence[LayerMemory], settings: Settings) -> Footprint:
    layers, paged = paged_layers(layout)
    heads = paged.heads
    keys_per_token = len(layers) * heads.kv_heads * settings.format.row_bytes(heads.size)
    queries = len(layers) * recent_rows(settings.lookahead, settings) * heads.query_heads * heads.size * 4
    chunk_keys = settings.chunk * keys_per_token
    return Footprint(
        per_token=2 * keys_per_token,
        rings=sum(_ring_bytes(memory, settings) for memory in layout if isinstance(memory, Sliding)),
        recurrent=sum(2 * 4 * state_size(memory) for memory in layout if isinstance(memory, Recurrent)),
        scoring=queries + 2 * batch_chunks(chunk_keys, settings) * chunk_keys,
        spare=2 * settings.spare * chunk_keys,
    )


def _ring_bytes(memory: Sliding, settings: Settings) -> int:
    rows = ring_blocks(memory.window, settings) * settings.chunk
    return 2 * rows * memory.heads.kv_heads * ring_format(settings).row_bytes(memory.heads.size)


@dataclass(frozen=True)
class PoolChoice:
    slots: int | None  # None is the full cache
    steps: list[str]  # the arithmetic, and every change made to the request


def choose_pool(
    request: PoolRequest,
    cost: Footprint,
    settings: Settings,
    *,
    scoring: bool,
    free_bytes: int | None,
    reserve: int = WORK_RESERVE,
    max_pool: int = MAX_AUTO_POOL,
    pinned_chunks: int = 0,
) -> PoolChoice:
    """`free_bytes` is the device's memory after the weights, if it has its own. `settings.pool` is not read."""
    if request == "full":
        return PoolChoice(None, [])
    steps = []
    if request != "auto":
        slots = request
    elif free_bytes is None:
        share, why = (4, "a scoring policy") if scoring else (2, "lru")
        slots = settings.max_ctx // share
        steps.append(f"auto: no device memory figure, so with {why} max-ctx {settings.max_ctx:,} / {share} = {slots:,}")
    else:
        reserve += cost.fixed
        slots = max(free_bytes - reserve, 0) // 2 // cost.per_token
        steps.append(
            f"auto: ({format_bytes(free_bytes)} free after the weights - {format_bytes(reserve)} reserved) / 2 "
            f"/ {cost.per_token:,} bytes per token = {slots:,}"
        )
    if request == "auto" and slots > max_pool:
        slots = max_pool
        steps.append(f"capped at {max_pool:,} (--max-pool)")

    least = _round_up(smallest_pool(settings.sinks, settings.tail, pinned_chunks) * settings.chunk)
    if slots < least:
        steps.append(f"{slots:,} raised to the minimum, {least:,}")
    elif slots % POOL_STEP:
        steps.append(f"{slots:,} rounded up to {_round_up(slots):,}")
    slots = max(_round_up(slots), least)
    if slots >= settings.max_ctx:
        return PoolChoice(None, [*steps, f"{slots:,} reaches max-ctx {settings.max_ctx:,}, so this is the full cache"])
    return PoolChoice(slots, steps)


def _round_up(slots: int) -> int:
    return -(-slots // POOL_STEP) * POOL_STEP
