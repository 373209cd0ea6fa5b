"""The flags that choose a model, a device and a pool, and the context that they describe."""

import argparse
from dataclasses import replace
from typing import Any

from refimpl.cli.arguments import natural, pool_request, positive
from refimpl.cli.memory_plan import MemoryPlan
from refimpl.context import Context
from refimpl.decoding.sampling import Sampler
from refimpl.device import Device, open_device
from refimpl.display import note
from refimpl.errors import KVFlashError
from refimpl.memory import format_bytes
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.models.tokenizer import Tokenizer
from refimpl.ops.formats import FORMATS
from refimpl.paging.sizing import MAX_AUTO_POOL, choose_pool, footprint
from refimpl.policies.registry import make_policy
from refimpl.sequence import settings_for


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes a usable GPU (default: auto)"
    )


def add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or its Hugging Face id")
    add_device_argument(parser)
    add = parser.add_argument_group("the pool").add_argument
    add("--pool", "--kvflash", type=pool_request, default="auto", help="slots, auto or full (default: auto)")
    add("--max-pool", type=positive, default=MAX_AUTO_POOL, help="the most that auto takes (default: %(default)s)")
    add("--policy", "--kvflash-policy", default="scan", help="lru, qk or scan (default: scan)")
    add("--kv", choices=FORMATS, help="the KV format (default: f32 on the CPU, f16 on a GPU)")
    add("--tau", "--kvflash-tau", type=positive, default=64, help="the fewest tokens between reselects (default: 64)")
    add("--max-ctx", type=positive, help="the longest text, in tokens (default: the model's limit)")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=natural, default=256, help="the longest answer (default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="0 always takes the likeliest token (default: 0)")
    add("--top-k", type=positive, help="sample from only this many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, help="sample from the fewest tokens that hold this much probability")
    add("--seed", type=natural, help="makes sampling repeatable (default: a new one each run)")


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Checked arguments for `Context.generate`, with the seed settled so that it can be reported."""
    sampler = Sampler(args.temperature, args.top_k, args.top_p, args.seed)
    return {"max_tokens": args.max_tokens, **vars(sampler)}


def choose_device(name: str) -> tuple[Device, list[str]]:
    """The device, and for the banner the reason why `auto` took no GPU."""
    if name != "auto":
        return open_device(name), []
    try:
        return open_device("cuda"), []
    except KVFlashError as reason:
        return open_device("cpu"), [f"no GPU: {reason}"]


def tokenizer_of(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise KVFlashError(f"{model.name} has no tokenizer.json, so it cannot read text")
    return model.tokenizer


class Engine:
    """A model, loaded as the flags say."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.policy = make_policy(args.policy)
        device, self.device_notes = choose_device(args.device)
        if (free := device.free_memory()) is not None:
            MemoryPlan(args, device.default_kv, free).check_fit()
        self.model = load_model(args.model, device.name)
        self.tokenizer = tokenizer_of(self.model)

    def open_context(self, prompt_length: int) -> Context:
        """Size the pool, check that the prompt can fit, and only then print the banner."""
        args, model = self.args, self.model
        settings = settings_for(model, None, args.kv, args.max_ctx, tau=args.tau)
        cost = footprint(model.layout, settings)
        free = model.device.free_memory()
        choice = choose_pool(
            args.pool, cost, settings, scoring=self.policy.scoring, free_bytes=free, max_pool=args.max_pool
        )
        settings = replace(settings, pool=choice.slots)
        context = Context(model, choice.slots, self.policy.inner, settings.kv, tau=args.tau, max_ctx=args.max_ctx)
        context.sequence.check_room(prompt_length)
        note(*banner(context), *(f"  {line}" for line in choice.steps + self.device_notes))
        return context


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
