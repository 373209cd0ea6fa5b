"""From a request for a pool ("auto", "full" or a number) to a number of slots."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from refimpl.cache.footprint import Footprint, largest_pool
from refimpl.cache_spec import LayerMemory
from refimpl.paging.page_table import smallest_pool
from refimpl.paging.settings import Settings
from refimpl.support.memory import format_bytes

POOL_STEP = 256
MAX_AUTO_POOL = 16_384  # under a named policy, unless the user gives another

PoolRequest = int | Literal["auto", "full"]


class PoolChoice(NamedTuple):
    slots: int | None  # None is the full cache
    steps: list[str]  # the arithmetic, and every change made to the request


def exact_auto(
    layouts: Sequence[Sequence[LayerMemory]], settings: Settings, free_bytes: int | None, reserve: int
) -> PoolChoice:
    """The full cache if it fits, or else the largest pool. `free_bytes` is a GPU's memory after the weights."""
    if free_bytes is None:
        return PoolChoice(None, ["auto: the full cache, which takes memory only as the text grows"])
    room = f"{format_bytes(free_bytes)} free after the weights, less {format_bytes(reserve)} reserved"
    if (slots := largest_pool(layouts, settings, free_bytes - reserve)) is None:
        return PoolChoice(None, [f"auto: the full cache fits in {room}"])
    slots -= slots % POOL_STEP
    return PoolChoice(slots, [f"auto: {slots:,} slots fit in {room}; only a longer text is streamed"])


def approximate_auto(
    cost: Footprint, settings: Settings, free_bytes: int | None, reserve: int, scoring: bool
) -> PoolChoice:
    """The original engine's rule, for a named policy: half of what is free, or on the CPU a share of max_ctx."""
    if free_bytes is None:
        share, why = (4, "a scoring policy") if scoring else (2, "lru")
        slots = settings.max_ctx // share
        step = f"no device memory figure, so with {why} max-ctx {settings.max_ctx:,} / {share}"
    else:
        reserve += cost.fixed
        slots = max(free_bytes - reserve, 0) // 2 // cost.per_token
        step = (
            f"({format_bytes(free_bytes)} free after the weights - {format_bytes(reserve)} reserved) / 2 "
            f"/ {cost.per_token:,} bytes per token"
        )
    return PoolChoice(slots, [f"auto: {step} = {slots:,}"])


def capped(choice: PoolChoice, settings: Settings, max_pool: int | None) -> PoolChoice:
    if max_pool is None or (settings.max_ctx if choice.slots is None else choice.slots) <= max_pool:
        return choice
    return PoolChoice(max_pool, [*choice.steps, f"capped at {max_pool:,} (--max-pool)"])


def rounded(choice: PoolChoice, settings: Settings, pinned_chunks: int = 0) -> PoolChoice:
    """Up to a multiple of POOL_STEP, and to the smallest pool that holds the pins."""
    if (slots := choice.slots) is None:
        return choice
    steps = list(choice.steps)
    least = _round_up(smallest_pool(settings.sinks, settings.tail, pinned_chunks) * settings.chunk)
    if slots < least:
        steps.append(f"{slots:,} raised to the minimum, {least:,}" + ", to hold what is pinned" * bool(pinned_chunks))
    elif slots % POOL_STEP:
        steps.append(f"{slots:,} rounded up to {_round_up(slots):,}")
    slots = max(_round_up(slots), least)
    if slots >= settings.max_ctx:
        return PoolChoice(None, [*steps, f"{slots:,} reaches max-ctx {settings.max_ctx:,}, so this is the full cache"])
    return PoolChoice(slots, steps)


def _round_up(slots: int) -> int:
    return -(-slots // POOL_STEP) * POOL_STEP
