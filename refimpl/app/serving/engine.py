"""From options to a context. Whatever can be refused is refused before any weight is loaded."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from refimpl.app.planning.memory_plan import MemoryPlan
from refimpl.app.planning.pool_size import PoolRequest
from refimpl.app.serving.rehearsal import rehearse
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.context import Context
from refimpl.decoding.speculation.proposers.dflash import CONTEXT_CAP
from refimpl.decoding.speculation.proposers.load import NAMED, load_proposer
from refimpl.device import Device, open_device
from refimpl.models.expert_profile import PROFILE, ExpertProfile
from refimpl.models.fitting import usable_memory
from refimpl.models.load import load_model, load_tokenizer, survey_model
from refimpl.models.model import Model
from refimpl.paging.settings import Settings
from refimpl.policies.compression import compress_prompt
from refimpl.prefix_cache import DEFAULT_CAP, PrefixCache
from refimpl.prompts import opening
from refimpl.support.errors import KVFlashError, user_path
from refimpl.support.memory import format_bytes
from refimpl.support.text_files import read_text

SIZES = "pool", "kv", "max_ctx", "batch", "exact"  # the settings that decide how much memory a context takes


def choose_device(name: str) -> tuple[Device, list[str]]:
    """The device, and for the banner the reason why `auto` took no GPU."""
    if name != "auto":
        return open_device(name), []
    try:
        return open_device("cuda"), []
    except KVFlashError as reason:
        return open_device("cpu"), [str(reason)]


def tokenizer_of(source: str) -> Tokenizer:
    if (tokenizer := load_tokenizer(source)) is None:
        raise KVFlashError(f"{source} has no tokenizer.json or vocabulary, so it cannot read text")
    return tokenizer


@dataclass(frozen=True)
class EngineOptions:
    """What an engine runs, and how. Each is a flag of `kvflash generate`, which explains it."""

    model: str
    device: str = "auto"
    precise: bool = False
    pool: PoolRequest = "auto"
    max_pool: int | None = None
    policy: str | None = None
    drafter: str | None = None
    exact: bool | None = None
    kv: str | None = None
    tau: int = 64
    max_ctx: int | None = None
    batch: int | None = None
    system: str | None = None
    think: bool | None = None
    pin: Sequence[tuple[int, int]] = ()
    pin_system: bool | None = None
    cache_dir: str | None = None
    cache_size: int = DEFAULT_CAP
    compress: float | None = None
    compress_from: int = 0  # tokens; a shorter prompt is left whole
    speculate: str | None = None
    tree: int | None = None
    gate: str = "auto"
    context_cap: int = CONTEXT_CAP
    draft_swa: int = 0
    gpu_memory: int | None = None
    expert_profile: str | None = None
    save_expert_profile: str | None = None

    @property
    def is_exact(self) -> bool:
        """Unless the user says, only naming a policy, a drafter or compression gives up the full cache's answer."""
        if self.exact is not None:
            return self.exact
        return self.policy in (None, "attention") and not self.drafter and self.compress is None

    @property
    def policy_name(self) -> str | None:
        """None leaves the choice to `Context`."""
        return self.policy or ("drafter" if self.drafter and self.compress is None else None)

    def plan(self, gpu_bytes: int | None, pins: Sequence[tuple[int, int]] = ()) -> MemoryPlan:
        sizes = {name: getattr(self, name) for name in (*SIZES, "max_pool")}
        sizes |= {"exact": self.is_exact, "capped": self.gpu_memory is not None}
        small = [source for source in (self.drafter, self.speculate) if source and source not in (*NAMED, "none")]
        policy = self.policy_name or ("lru" if self.is_exact else "scan")
        return MemoryPlan(self.model, gpu_bytes, policy=policy, small_models=small, pins=pins, **sizes)


class Engine:
    """A model and all that its contexts share. `notes` says what was decided on the caller's behalf."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.device, self.notes = choose_device(options.device)
        self._free = self.device.free_memory()  # before a drafter loads, as the plan counts that itself
        self._cap = None if options.gpu_memory is None else usable_memory(self.device, options.gpu_memory)
        self._profile = ExpertProfile.load(options.expert_profile) if options.expert_profile else None
        if options.save_expert_profile:
            PROFILE.check_writable(options.save_expert_profile)
            self._profile = self._profile or ExpertProfile()
        self.tokenizer = tokenizer_of(options.model)
        self.system = [{"role": "system", "content": options.system}] if options.system else []
        self.variables: dict[str, Any] = {} if options.think is None else {"enable_thinking": options.think}
        if self.variables and "enable_thinking" not in str(self.tokenizer.chat_template):
            self.notes.append("this model's chat template has no switch for reasoning, so --think has no effect")
        self.prefix_cache = PrefixCache(options.cache_dir, options.cache_size) if options.cache_dir else None
        self.pins = [*options.pin, *self.instruction_pins([(0, self.instructions)])]

    @cached_property
    def instructions(self) -> int:
        """How many of a prompt's first tokens are the options' system prompt. The template may have one of its own."""
        wanted = self.system or (self.options.pin_system and self.tokenizer.chat_template)
        return max(len(opening(self.tokenizer, self.system, **self.variables)), 1) if wanted else 0

    @property
    def keeps_instructions(self) -> bool:
        """Whether the system prompt and the tools are pinned. Exact mode reads them wherever they are."""
        return not self.options.is_exact if self.options.pin_system is None else self.options.pin_system

    def instruction_pins(self, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """For instructions at these positions. Those that lie in the sinks need no pin, unless one is asked for."""
        kept_anyway = 0 if self.options.pin_system else Settings.sinks * Settings.chunk
        return [(start, stop) for start, stop in spans if self.keeps_instructions and stop > max(start, kept_anyway)]

    @cached_property
    def _drafter(self) -> Model:
        if self._cap:
            _ = self.model  # first, as its experts are placed in what is free, less the room for this one
        return load_model(str(self.options.drafter), self.device.name, precise=self.options.precise)

    @cached_property
    def model(self) -> Model:
        model = load_model(
            self.options.model,
            self.device.name,
            precise=self.options.precise,
            gpu_memory=self._cap,
            reserve=self._plan.reserve if self._cap else 0,
            profile=self._profile,
        )
        if self._cap and (placed := model.placement) and placed.is_hot:
            cold = f"{placed.cold:,} cold, in {format_bytes(placed.cold_bytes)} of host memory"
            self.notes.append(f"in {format_bytes(self._cap)}, {placed.hot:,} experts are hot and {cold}")
        return model

    @cached_property
    def _plan(self) -> MemoryPlan:
        return self.options.plan(self._cap or self._free, self.pins)

    @contextmanager
    def saving_profile(self) -> Iterator[None]:
        """Around a command's work. However that ends, the experts' counts are saved if the options ask for it."""
        try:
            yield
        finally:
            if self._profile and self.options.save_expert_profile and "model" in vars(self):  # once it has loaded
                self._profile.save(self.options.save_expert_profile)

    @cached_property
    def _proposer(self) -> object:
        source, cap = self.options.speculate, self.options.context_cap
        if source == "none":
            return False
        return load_proposer(source, self.model, context_cap=cap, window=self.options.draft_swa) if source else None

    @cached_property
    def max_ctx(self) -> int:
        """Known before the weights are loaded."""
        return self.options.max_ctx or self._outline.max_ctx

    @cached_property
    def longest_prompt(self) -> int:
        """In tokens, before any compression. A drafter may spell the same text in fewer."""
        if self.options.compress is None:
            return self.max_ctx
        return max(self.max_ctx, 4 * survey_model(str(self.options.drafter))[0].max_ctx)

    def read_document(self, path: str) -> str:
        """A text file. One that cannot fit is refused before all of it is read or tokenised."""
        text = read_text(path, self.tokenizer.most_bytes(self.longest_prompt))
        self.tokenizer.check_length(text, self.longest_prompt)
        return text

    def compressed(self, ids: list[int], instructions: int) -> list[int]:
        """The prompt as the model is to read it. Its first tokens, the `instructions`, stay whole."""
        if not (self.options.compress and self.compresses(len(ids))):
            return ids
        return compress_prompt(ids, self._outline, self._drafter, self.options.compress, keep=instructions)

    def compresses(self, length: int) -> bool:
        return self.options.compress is not None and length >= self.options.compress_from

    def stops(self, given: Sequence[str]) -> list[str]:
        """The caller's stop strings, and the checkpoint's own."""
        return [*given, *filter(None, self.model.generation.get("stop_strings", []))]

    @cached_property
    def _outline(self) -> Model:
        model, _ = survey_model(self.options.model)
        model.tokenizer = self.tokenizer
        return model

    def open_context(
        self, prompt_length: int, watch: Callable[[Context], object] | None = None, lookahead: bool | int = True
    ) -> Context:
        """Size the pool, check that the prompt can fit, and only then load the model.

        `watch` is shown the context before anything has happened to it. `lookahead` is how the prompt will be fed.
        """
        options, plan = self.options, self._plan
        if self._cap is None:  # or the loader checks, as it places the experts
            plan.check_fit()
        plan.check_prompt(prompt_length)

        settings = {name: getattr(plan.settings, name) for name in SIZES}
        settings |= {"tau": options.tau, "gate": None if options.gate == "none" else options.gate, "tree": options.tree}
        rehearse(self.model, plan.settings, prompt_length, lookahead)
        context = Context(self.model, **settings, **self._objects())
        if watch:
            watch(context)
        for start, stop in self.pins:
            context.pin(start, stop)
        self.notes[:0] = plan.steps
        if options.speculate not in (None, "none"):
            shape = f"trees of {options.tree}" if options.tree else "chains"
            self.notes.append(f"speculating with {options.speculate}, in {shape}; gate {options.gate}")
        if options.compress is not None:
            self.notes.append("compression drops parts of a prompt for good, so answers can be wrong")
        return context

    def load_context(self, path: str) -> Context:
        """With the snapshot's own settings, and its own policy unless the options name one."""
        if not os.path.isfile(user_path(path)):
            raise KVFlashError(f"there is no snapshot {path}")
        context = Context.load(path, self.model, **self._objects())
        if self._cap:
            saved: dict[str, Any] = {name: getattr(context.settings, name) for name in SIZES}
            saved["pool"] = saved["pool"] or "full"
            if (over := replace(self.options, **saved).plan(self._cap).reserve - self._plan.reserve) > 0:
                warning = f"this snapshot's settings take {format_bytes(over)} more than --gpu-memory left for them"
                logging.getLogger("kvflash").warning(warning)
        for start, stop in self.options.pin:
            context.pin(start, stop)
        return context

    def _objects(self) -> dict[str, Any]:
        policy = self.options.policy_name
        drafter = (lambda: self._drafter) if policy == "drafter" else None  # loaded only if a reselect needs it
        return {"policy": policy, "drafter": drafter, "proposer": self._proposer}
