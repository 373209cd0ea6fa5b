"""From the flags to a context. Whatever can be refused is refused before any weight is loaded."""

import argparse
import os
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from refimpl.cli.flags import policy_name
from refimpl.cli.memory_plan import MemoryPlan
from refimpl.context import Context, Stats
from refimpl.conversation import opening
from refimpl.decoding.proposers.load import load_proposer
from refimpl.device import Device, open_device
from refimpl.display import note
from refimpl.errors import KVFlashError, user_path
from refimpl.memory import format_bytes
from refimpl.models.load import load_model, load_tokenizer, survey_model
from refimpl.models.model import Model
from refimpl.models.tokenizer import Tokenizer
from refimpl.paging.sizing import footprint
from refimpl.policies.compression import checked_ratio, compress_prompt
from refimpl.prefix_cache import PrefixCache
from refimpl.text_files import checked_text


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
        raise KVFlashError(f"{source} has no tokenizer.json, so it cannot read text")
    return tokenizer


class Engine:
    def __init__(self, args: argparse.Namespace) -> None:
        _check_combinations(args)
        self.args = args
        self.device, self.notes = choose_device(args.device)
        self.tokenizer = tokenizer_of(args.model)
        self.system = [{"role": "system", "content": checked_text(args.system, "--system")}] if args.system else []
        self.prefix_cache = PrefixCache(args.cache_dir, args.cache_size) if args.cache_dir else None
        self.pins: list[tuple[int, int]] = list(args.pin)
        if args.pin_system:
            self.pins.append((0, max(len(opening(self.tokenizer, self.system)), 1)))
        self._drafter = cache(lambda: load_model(args.drafter, self.device.name))

    @cached_property
    def model(self) -> Model:
        return load_model(self.args.model, self.device.name)

    @cached_property
    def _proposer(self) -> object:
        args = self.args
        return load_proposer(args.speculate, self.model, context_cap=args.context_cap) if args.speculate else None

    def compress(self, ids: list[int]) -> list[int]:
        model, _ = survey_model(self.args.model)
        model.tokenizer = self.tokenizer
        kept = compress_prompt(ids, model, self._drafter(), self.args.compress)
        dropped = len(ids) - len(kept)
        self.notes.append(f"compression dropped {dropped:,} of {len(ids):,} tokens ({dropped / len(ids):.0%}) for good")
        return kept

    def open_context(self, prompt_length: int, watch: Callable[[Context], object] | None = None) -> Context:
        """Size the pool, check that the prompt can fit, load the model, and only then print the banner.

        `watch` is shown the context before anything has happened to it.
        """
        args = self.args
        plan = MemoryPlan(args, self.device.free_memory(), self.pins)
        plan.check_fit()
        plan.check_prompt(prompt_length)

        settings = {name: getattr(plan.settings, name) for name in ("pool", "kv", "tau", "max_ctx", "batch")}
        gate = None if args.gate == "none" else args.gate
        context = Context(self.model, **settings, **self._objects(policy_name(args)), gate=gate, tree=args.tree)
        if watch:
            watch(context)
        for start, stop in self.pins:
            context.pin(start, stop)
        if args.speculate:
            shape = f"trees of {args.tree}" if args.tree else "chains"
            self.notes.append(f"speculating with {args.speculate}, in {shape}; gate {args.gate}")
        note(*banner(context), *(f"  {line}" for line in plan.steps + self.notes))
        return context

    def load_context(self, path: str) -> Context:
        """With the snapshot's own settings, and its own policy unless the flags name one."""
        if not os.path.isfile(user_path(path)):
            raise KVFlashError(f"there is no snapshot {path}")
        chosen = policy_name(self.args) if self.args.policy or self.args.drafter else None
        context = Context.load(path, self.model, **self._objects(chosen))
        for start, stop in self.args.pin:
            context.pin(start, stop)
        return context

    def _objects(self, policy: str | None) -> dict[str, Any]:
        return {"policy": policy, "drafter": self._drafter if policy == "drafter" else None, "proposer": self._proposer}


def _check_combinations(args: argparse.Namespace) -> None:
    needs_drafter = args.compress is not None or policy_name(args) == "drafter"
    if needs_drafter and not args.drafter:
        raise KVFlashError("--compress and --policy drafter need a small model to read the text; give --drafter MODEL")
    if args.drafter and not needs_drafter:
        raise KVFlashError(f"policy {args.policy} uses no drafter; leave out --drafter, or --policy")
    if args.compress is not None:
        checked_ratio(args.compress)
    if args.tree and args.speculate in (None, "ngram"):
        raise KVFlashError("--tree needs probabilities; give --speculate a smaller model or a DFlash drafter")


def banner(context: Context) -> list[str]:
    model, settings = context.model, context.settings
    per_token = footprint(model.layout, settings).per_token
    size, full = format_bytes(context.stats.pool_bytes), format_bytes(per_token * settings.max_ctx)
    if settings.pool is None:
        pool = f"pool full: {settings.max_ctx:,} slots, {size}"
    else:
        pool = f"pool {settings.pool:,} slots, {size} (a full cache of {settings.max_ctx:,} is {full})"
    return [
        f"{model.name} on {model.device.description}",
        f"  {pool}; policy {context.policy_name}; kv {settings.kv}, {per_token:,} bytes per token",
    ]


def paging_summary(stats: Stats) -> str:
    moves = f"{stats.page_outs} chunks paged out and {stats.page_ins} in, {format_bytes(stats.host_bytes)} on the host"
    if not stats.rounds:
        return moves
    guessing = f"{stats.rounds} rounds of {stats.tokens_per_round:.2f} tokens"
    return f"{moves}; {guessing}, {stats.accepted} of {stats.guesses} guesses accepted"


def note_if_cut_off(context: Context) -> None:
    if context.stop_reason == "max_ctx":
        note(f"the answer was cut off: the text reached max-ctx, {context.settings.max_ctx:,} tokens")
