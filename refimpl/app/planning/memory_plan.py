"""What a model and its cache will take, worked out from config.json before anything is loaded."""

from collections.abc import Sequence
from dataclasses import replace

from refimpl.app.planning import pool_size
from refimpl.app.planning.pool_size import MAX_AUTO_POOL, PoolChoice, PoolRequest
from refimpl.app.planning.work import activation_bytes, policy_bytes, score_bytes
from refimpl.cache.footprint import WORK_RESERVE, cache_bytes, footprint
from refimpl.cache.recurrent import state_size
from refimpl.cache.ring import ring_format
from refimpl.cache_spec import Paged, Recurrent, Shared, Sliding
from refimpl.decoding.speculation.proposers import pool_draft
from refimpl.models.dflash import is_dflash
from refimpl.models.expert_placement import MARGIN, MixtureOnGpu
from refimpl.models.load import survey_model
from refimpl.ops.types import CPU_DEFAULTS, GPU_DEFAULTS
from refimpl.paging.host_store import check_host_memory
from refimpl.paging.settings import Settings
from refimpl.policies.registry import make_policy
from refimpl.sequence import check_length, settings_for
from refimpl.support.errors import KVFlashError
from refimpl.support.memory import available_host_memory, format_bytes

DFLASH_RESERVE = 4 << 30  # the largest DFlash draft model, 1.7 billion parameters, with its features


class MemoryPlan:
    """The bytes that a model and its cache will take, and the pool that they leave room for.

    `gpu_bytes` is the GPU's free memory before loading, or None on the CPU. `small_models` are a drafter and a
    proposer. None for `kv`, `max_ctx` or `batch` takes the device's or the model's own.
    If the memory is `capped`, experts may be cold.
    """

    def __init__(
        self,
        source: str,
        gpu_bytes: int | None,
        *,
        pool: PoolRequest = "auto",
        max_pool: int | None = None,
        policy: str = "scan",
        kv: str | None = None,
        max_ctx: int | None = None,
        batch: int | None = None,
        exact: bool = False,
        capped: bool = False,
        small_models: Sequence[str] = (),
        pins: Sequence[tuple[int, int]] = (),
    ) -> None:
        scoring = policy == "drafter" or make_policy(policy).scoring  # a drafter can only be made with its model
        self._max_ctx_is_a_promise = max_ctx is not None
        self.gpu_bytes, self.policy = gpu_bytes, policy
        self.model, self.survey = survey_model(source)
        self.weight_bytes = self.survey.loaded_bytes()
        defaults = CPU_DEFAULTS if gpu_bytes is None else GPU_DEFAULTS
        kv, batch = kv or defaults.kv, batch or defaults.batch(Settings.chunk)
        settings = settings_for(self.model, MAX_AUTO_POOL, kv, max_ctx, batch, exact=exact)  # any pool, for now
        self.cost = footprint(self.model.layout, settings)
        self._small_models = [survey_model(small) for small in small_models if not is_dflash(small)]  # finds a typo now
        self._dflash_bytes = DFLASH_RESERVE * (len(small_models) - len(self._small_models))
        self._small_per_token = sum(footprint(small.layout, settings).per_token for small, _ in self._small_models)

        if pool != "auto":
            choice = PoolChoice(None if pool == "full" else pool, [])
        elif exact:
            choice = pool_size.capped(self._exact_auto(settings, capped), settings, max_pool)
        else:
            max_pool = max_pool or MAX_AUTO_POOL
            choice = pool_size.capped(self._approximate_auto(settings, capped, scoring, max_pool), settings, max_pool)
        slots, self.steps = pool_size.rounded(choice, settings, pinned_chunks(pins, settings))
        self.settings = replace(settings, pool=slots)
        self.cost = footprint(self.model.layout, self.settings)  # a full cache has no spare blocks
        self.small_model_bytes = self._small_model_bytes(self.settings)  # an upper bound, so nothing is refused by it

    def _exact_auto(self, settings: Settings, capped: bool) -> PoolChoice:
        """Under a cap the cache comes before the experts: a cold expert costs a token far less than streaming does."""
        work = activation_bytes(self.model, self.survey, settings, settings.max_ctx)
        reserve = work + MARGIN + self._small_weight_bytes
        weights = self.mixture.least_bytes if capped and self.mixture else self.weight_bytes
        free = None if self.gpu_bytes is None else max(self.gpu_bytes - weights, 0)
        layouts = [self.model.layout, *(model.layout for model, _ in self._small_models)]
        choice = pool_size.exact_auto(layouts, settings, free, reserve)
        first = "the cache comes before the experts, so auto counts only the weights that must be on the GPU"
        return PoolChoice(choice.slots, [first] * (weights < self.weight_bytes) + choice.steps)

    def _approximate_auto(self, settings: Settings, capped: bool, scoring: bool, max_pool: int) -> PoolChoice:
        work, steps = activation_bytes(self.model, self.survey, settings, settings.max_ctx), []
        small = self._small_model_bytes(replace(settings, pool=None, max_ctx=min(max_pool, settings.max_ctx)))
        free = None if self.gpu_bytes is None else max(self.gpu_bytes - self.weight_bytes, 0)
        least = MARGIN + work + self.cost.fixed + small if capped else 0
        if self.gpu_bytes is not None and (free or 0) <= least and self.survey.expert_layers:
            free = max(self.gpu_bytes - self.weight_bytes + sum(self.survey.expert_bytes()), 0)
            steps.append("the experts cannot all fit, so auto counts only the other weights")
        choice = pool_size.approximate_auto(self.cost, settings, free, max(WORK_RESERVE, work) + small, scoring)
        return PoolChoice(choice.slots, steps + choice.steps)

    @property
    def _small_weight_bytes(self) -> int:
        return self._dflash_bytes + sum(survey.loaded_bytes() for _, survey in self._small_models)

    def _small_model_bytes(self, settings: Settings) -> int:
        """A drafter and a proposer on the device. Each has a pool of the target's size, and never streams."""
        caches = (cache_bytes(model.layout, replace(settings, exact=False)) for model, _ in self._small_models)
        return self._small_weight_bytes + sum(caches)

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

    def policy_host_bytes(self, length: int) -> int:
        """The policy's rows for a text of this length, and the paged-out chunks of a drafter and a proposer."""
        if self.settings.pool is None or length <= self.settings.pool:
            return 0
        return policy_bytes(self.policy, self.model, self.settings, length) + length * self._small_per_token

    def work_bytes(self, length: int) -> int:
        """What the widest batch of a text of this length passes through."""
        scores = score_bytes(self.model, self.settings, length) if self.gpu_bytes is None else 0
        return activation_bytes(self.model, self.survey, self.settings, length) + scores

    @property
    def streamed_bytes(self) -> int:
        """What exact mode copies to the device for each pass, at `max_ctx`. A KV-sharing layer copies again."""
        if not self.settings.exact or self.settings.pool is None:
            return 0
        layout = self.model.layout
        owners = [layout[memory.source] if isinstance(memory, Shared) else memory for memory in layout]
        readers, paged = (sum(isinstance(memory, Paged) for memory in each) for each in (owners, layout))
        return (self.full_cache_bytes - self.pool_bytes) * readers // paged

    @property
    def draft_speed_up(self) -> float:
        """What the pool's drafts gain at `max_ctx`, by the engine's own estimate, if 9 guesses in 10 are right."""
        cost = pool_draft.cost_in_passes(self.model.step_bytes + self.pool_bytes, self.streamed_bytes)
        most = pool_draft.PoolDraft.max_guesses if cost <= pool_draft.DEAREST_STEP else 0
        return pool_draft.speed_up(0.9, cost, pool_draft.best_length(0.9, cost, most))

    @property
    def device_bytes(self) -> int:
        return self.weight_bytes + self.pool_bytes + self.cost.fixed + self.work_bytes(self.settings.max_ctx)

    @property
    def fits(self) -> bool | None:
        return None if self.gpu_bytes is None else self.device_bytes <= self.gpu_bytes

    def device_sum(self) -> str:
        return (
            f"{format_bytes(self.weight_bytes)} of weights + {format_bytes(self.pool_bytes)} of KV + "
            f"{format_bytes(self.cost.fixed)} fixed + {format_bytes(self.work_bytes(self.settings.max_ctx))} of work "
            f"= {format_bytes(self.device_bytes)}"
        )

    def check_fit(self) -> None:
        if self.gpu_bytes is not None and not self.fits:
            hopeless = self.weight_bytes + self.cost.rings + self.cost.recurrent >= self.gpu_bytes
            cure = "use --device cpu" if hopeless else "lower --pool or --batch, or use a smaller --kv"
            raise KVFlashError(
                f"{self.model.name} does not fit the GPU: {self.device_sum()}, and {format_bytes(self.gpu_bytes)} "
                f"is free; {'give --gpu-memory to keep some experts on the host, or ' * bool(self.mixture)}{cure}"
            )

    def check_prompt(self, length: int) -> None:
        """The host must have room for the prompt, or, if --max-ctx was given, for a text as long as that."""
        check_length(length, self.settings, self.model)
        longest = self.settings.max_ctx if self._max_ctx_is_a_promise else length
        kv_on_host = self.gpu_bytes is None if self.settings.pool is None else longest > self.settings.pool
        stored = (longest * self.cost.per_token if kv_on_host else 0) + self.policy_host_bytes(longest)
        check_host_memory(stored)
        if self.gpu_bytes is None and (work := self.work_bytes(longest)) > (free := available_host_memory() - stored):
            raise KVFlashError(
                f"a batch needs {format_bytes(work)} of work buffers, and {format_bytes(free)} of memory is free; "
                "lower --batch or --pool"
            )

    @property
    def mixture(self) -> MixtureOnGpu | None:
        """For a model with experts, on a GPU."""
        return MixtureOnGpu.of(self.survey, self.gpu_bytes) if self.gpu_bytes and self.survey.expert_layers else None

    @property
    def reserve(self) -> int:
        """The device's bytes that the weights must leave."""
        return self.pool_bytes + self.beside_kv

    @property
    def beside_kv(self) -> int:
        """The device's bytes that are neither this model's weights nor its pool."""
        return self.cost.fixed + self.work_bytes(self.settings.max_ctx) + self.small_model_bytes


def pinned_chunks(pins: Sequence[tuple[int, int]], settings: Settings) -> int:
    if (furthest := max((stop for _, stop in pins), default=0)) > settings.max_ctx:
        raise KVFlashError(f"cannot pin up to {furthest:,}: max-ctx is {settings.max_ctx:,}")
    return len({chunk for start, stop in pins for chunk in range(start // settings.chunk, settings.chunks_in(stop))})
