"""From a request for a pool ("auto", "full" or a number) to a number of slots."""

from dataclasses import dataclass
from typing import Literal

from refimpl.cache.footprint import Footprint
from refimpl.paging.page_table import smallest_pool
from refimpl.paging.settings import Settings
from refimpl.support.memory import format_bytes

POOL_STEP = 256
MAX_AUTO_POOL = 16_384
WORK_RESERVE = 1 << 30  # bytes of device memory left for activations, CUDA graphs and cuBLAS

PoolRequest = int | Literal["auto", "full"]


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
