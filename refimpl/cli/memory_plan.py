"""What a model and its cache will take, worked out from config.json before anything is loaded."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from refimpl.cli.expert_placement import MixtureOnGpu
from refimpl.cli.flags import policy_name
from refimpl.device import CPU_DEFAULTS, GPU_DEFAULTS
from refimpl.errors import KVFlashError
from refimpl.layout import Recurrent, Sliding
from refimpl.memory import format_bytes
from refimpl.models.dflash import is_dflash
from refimpl.models.load import survey_model
from refimpl.paging.host_store import check_host_memory
from refimpl.paging.recurrent import state_size
from refimpl.paging.ring import ring_format
from refimpl.paging.settings import Settings
from refimpl.paging.sizing import MAX_AUTO_POOL, WORK_RESERVE, choose_pool, footprint
from refimpl.policies.registry import make_policy
from refimpl.sequence import check_length, settings_for

DFLASH_RESERVE = 4 << 30  # the largest published drafter, 1.7 billion parameters, with its features


class MemoryPlan:
    """All sizes are in bytes. `gpu_bytes` is the GPU's free memory before loading, or None on the CPU."""

    def __init__(self, args: argparse.Namespace, gpu_bytes: int | None, pins: Sequence[tuple[int, int]] = ()) -> None:
        policy = policy_name(args)
        scoring = policy == "drafter" or make_policy(policy).scoring  # a drafter can only be made with its model
        self._max_ctx_is_a_promise = args.max_ctx is not None
        self.gpu_bytes = gpu_bytes
        self.model, self.survey = survey_model(args.model)
        self.weight_bytes = self.survey.loaded_bytes()
        defaults = CPU_DEFAULTS if gpu_bytes is None else GPU_DEFAULTS
        kv, batch = args.kv or defaults.kv, args.batch or defaults.batch(Settings.chunk)
        settings = settings_for(self.model, MAX_AUTO_POOL, kv, args.max_ctx, batch, tau=args.tau)  # any pool, for now
        self.cost = footprint(self.model.layout, settings)

        free, self.steps = None, []
        if gpu_bytes is not None:
            free = max(gpu_bytes - self.weight_bytes, 0)
            if not free and self.survey.expert_layers and args.pool == "auto":
                free = max(gpu_bytes - self.weight_bytes + self.survey.expert_bytes, 0)
                self.steps.append("the experts cannot all fit, so auto counts only the other weights")
        choice = choose_pool(
            args.pool,
            self.cost,
            settings,
            scoring=scoring,
            free_bytes=free,
            reserve=WORK_RESERVE + _small_models_bytes(args, settings),
            max_pool=args.max_pool,
            pinned_chunks=_pinned_chunks(pins, settings),
        )
        self.settings = replace(settings, pool=choice.slots)
        self.cost = footprint(self.model.layout, self.settings)  # a full cache has no spare blocks
        self.steps += choice.steps

    @property
    def pool_bytes(self) -> int:
        return self.settings.blocks * self.settings.chunk * self.cost.per_token

    @property
    def full_cache_bytes(self) -> int:
        return self.settings.chunks_in(self.settings.max_ctx) * self.settings.chunk * self.cost.per_token

    @property
    def state_bytes(self) -> int:
        """The windows and recurrent state that any engine must keep. `cost.fixed` adds our room to rewind."""
        total, window_format = 0, ring_format(self.settings)
        for memory in self.model.layout:
            if isinstance(memory, Sliding):
                total += 2 * memory.window * memory.heads.kv_heads * window_format.row_bytes(memory.heads.size)
            elif isinstance(memory, Recurrent):
                total += 4 * state_size(memory)
        return total

    @property
    def host_bytes(self) -> int:
        """At most: by `max_ctx`, any chunk may have left the pool, and its copy stays."""
        return 0 if self.settings.pool is None else self.full_cache_bytes

    @property
    def device_bytes(self) -> int:
        return self.weight_bytes + self.pool_bytes + self.cost.fixed

    @property
    def fits(self) -> bool | None:
        return None if self.gpu_bytes is None else self.device_bytes <= self.gpu_bytes

    def device_sum(self) -> str:
        return (
            f"{format_bytes(self.weight_bytes)} of weights + {format_bytes(self.pool_bytes)} of KV + "
            f"{format_bytes(self.cost.fixed)} fixed = {format_bytes(self.device_bytes)}"
        )

    def check_fit(self) -> None:
        if self.gpu_bytes is not None and not self.fits:
            hopeless = self.weight_bytes + self.cost.fixed >= self.gpu_bytes
            raise KVFlashError(
                f"{self.model.name} does not fit the GPU: {self.device_sum()}, and {format_bytes(self.gpu_bytes)} "
                f"is free; {'use --device cpu' if hopeless else 'lower --pool or --batch, or use a smaller --kv'}"
            )

    def check_prompt(self, length: int) -> None:
        """The host must hold the prompt's chunks, or, if --max-ctx was given, those of a text as long as that."""
        check_length(length, self.settings, self.model)
        longest = self.settings.max_ctx if self._max_ctx_is_a_promise else length
        if self.settings.pool is not None and longest > self.settings.pool:
            check_host_memory(longest * self.cost.per_token)

    def mixture(self) -> MixtureOnGpu | None:
        """For a model with experts, on a GPU."""
        layers = self.survey.expert_layers
        if self.gpu_bytes is None or not layers:
            return None
        experts = sum(layer.number for layer in layers)
        return MixtureOnGpu(
            gpu=self.gpu_bytes,
            core=self.weight_bytes - self.survey.expert_bytes + self.cost.fixed,
            experts=experts,
            expert_size=self.survey.expert_bytes // experts,
            least_hot=sum(layer.top_k for layer in layers),
            kv_per_token=self.cost.per_token,
            max_ctx=self.settings.max_ctx,
        )


def _small_models_bytes(args: argparse.Namespace, settings: Settings) -> int:
    """A drafter and a proposer, each with the largest pool that it could get. Surveying them also finds a typo now."""
    total = 0
    for source in (args.drafter, args.speculate):
        if source in (None, "ngram"):
            continue
        if is_dflash(source):
            total += DFLASH_RESERVE
        else:
            model, survey = survey_model(source)
            cost = footprint(model.layout, settings)
            total += survey.loaded_bytes() + cost.fixed + cost.per_token * min(args.max_pool, settings.max_ctx)
    return total


def _pinned_chunks(pins: Sequence[tuple[int, int]], settings: Settings) -> int:
    if (furthest := max((stop for _, stop in pins), default=0)) > settings.max_ctx:
        raise KVFlashError(f"cannot pin up to {furthest:,}: max-ctx is {settings.max_ctx:,}")
    return len({chunk for start, stop in pins for chunk in range(start // settings.chunk, settings.chunks_in(stop))})
