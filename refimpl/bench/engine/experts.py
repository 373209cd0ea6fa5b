"""Time a mixture whose GPU memory is capped, on random weights: each step beside the copy of its cold experts."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, cast

import numpy as np

from refimpl.bench.tools import gpu
from refimpl.bench.tools.rigged_routing import RiggedRouting
from refimpl.bench.tools.timing import random_ids, seconds
from refimpl.context import Context
from refimpl.device import open_device
from refimpl.models.expert_placement import ExpertLayer, MixtureOnGpu, Placement
from refimpl.models.load import load_model, survey_model
from refimpl.ops.formats.kv import FORMATS
from refimpl.paging.settings import Settings
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes

GIB = 1 << 30
WARM_UP = 3  # steps, in which the kernels are compiled and the graph is recorded


@dataclass
class Run:
    cap: int  # bytes
    pool: int | None
    skew: float
    hot_share: float  # of the experts
    cold_bytes_per_step: float
    step_ms: float
    prefill: float  # tokens per second
    device_bytes: int  # the driver's highest count, loading included


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a GGUF file or a Hugging Face id; only its settings are read")
    add("--weights", choices=["q4_k_m"], help="llama.cpp's usual mix of types (default: 16 bits, or a GGUF's)")
    add("--precise", action="store_true", help="do not round prefill's activations to 16 bits")
    add("--caps", type=float, nargs="+", default=[16.0, 12.0, 8.0], metavar="GIB", help="default: 16 12 8")
    skew_help = "the expert of rank r is chosen in proportion to r to the minus this; 0 is uniform (default: 0 1)"
    add("--skews", type=float, nargs="+", default=[0.0, 1.0], metavar="S", help=skew_help)
    add("--pool", type=int, default=4096, help="slots (default: %(default)s)")
    add("--kv", choices=FORMATS, default="q8_0", help="default: %(default)s")
    add("--max-ctx", type=int, help="that the full cache reserves, under the first cap (default: the model's limit)")
    add("--new-tokens", type=int, default=128, help="steps that are timed (default: %(default)s)")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    whole_number("--new-tokens", args.new_tokens, least=1)
    if not all(0 < cap < math.inf for cap in args.caps) or not all(0 <= skew <= 8 for skew in args.skews):
        raise KVFlashError("--caps must be sizes in GiB, and --skews from 0 to 8")
    survey, caps = survey_model(args.model, args.weights or True)[1], [int(cap * GIB) for cap in args.caps]
    if not survey.expert_layers:
        raise KVFlashError(f"{args.model} has no experts; `kvflash bench context` times such a model")
    pool = whole_number("--pool", args.pool, least=1)
    capped = [(cap, _plan(args, cap, pool)) for cap in caps] + [(caps[0], _plan(args, caps[0], "full"))]
    for cap, plan in capped:  # so that one that is too small is refused now
        MixtureOnGpu.of(survey, cap).place(plan.reserve)
    settings = capped[0][1].settings
    if (longest := sum(_prompts(args, settings)) + WARM_UP + args.new_tokens) > settings.max_ctx:
        raise KVFlashError(f"a run takes {longest:,} tokens; raise --max-ctx, or lower --pool or --new-tokens")

    device = open_device("cuda")
    everything = device.free_memory() or 0
    mixture, uncapped = MixtureOnGpu.of(survey, everything), _plan(args, everything, pool)
    if mixture.place(uncapped.reserve).cold:
        raise KVFlashError(f"the {device.description} cannot hold all the experts, so there is no step to compare with")
    figures: dict[str, Any] = {"device": device.description, "host_copy_rate": gpu.host_copy_rate(device), "runs": []}
    figures["precise"] = args.precise
    for skew in args.skews:
        for cap, plan in [(everything, uncapped), *capped]:
            note(f"skew {skew:g}, {format_bytes(cap)}, {'the pool' if plan.settings.pool else 'the full cache'}")
            gpu.release_cached_memory(device)
            figures["runs"].append(asdict(_measure(args, mixture.layers, cap, plan, skew)))
    print(json.dumps(figures) if args.json else _report(figures, args))


def _plan(args: argparse.Namespace, cap: int, pool: int | str) -> Any:
    """The command passes its `planner`, a `MemoryPlan`, which lies above this package."""
    return args.planner(args.model, cap, pool=pool, policy="lru", kv=args.kv, max_ctx=args.max_ctx, capped=True)


def _prompts(args: argparse.Namespace, settings: Settings) -> tuple[int, int]:
    """The tokens that warm prefill up, and those that are timed: whole batches, enough to fill the pool."""
    return settings.batch_positions, math.ceil(args.pool / settings.batch_positions) * settings.batch_positions


def _measure(args: argparse.Namespace, layers: Sequence[ExpertLayer], cap: int, plan: Any, skew: float) -> Run:
    """Load as `kvflash generate --gpu-memory` would, read a text, and decode."""
    settings, routing = plan.settings, RiggedRouting(layers, skew, plan.settings.batch_positions)
    placing: dict[str, Any] = {"gpu_memory": cap, "reserve": plan.reserve, "profile": routing}
    model = load_model(args.model, "cuda", random_weights=args.weights or True, precise=args.precise, **placing)
    context = Context(model, settings.pool, "lru", settings.kv, max_ctx=settings.max_ctx, batch=settings.batch)
    routing.choose(routing.draw(settings.batch_positions))
    warm_up, ids = (random_ids(context, length) for length in _prompts(args, settings))
    context.feed(warm_up + ids)  # a batch that evicts has kernels of its own to compile
    context.reset()
    context.feed(warm_up)
    prefill = len(ids) / seconds(context, lambda: context.feed(ids))

    steps, answer = routing.draw(WARM_UP + args.new_tokens), context.generate(WARM_UP + args.new_tokens, stop=[])

    def decode(tokens: range) -> None:
        for token in tokens:
            routing.choose(steps[:, token : token + 1])
            next(answer)

    decode(range(WARM_UP))
    step_ms = 1000 * seconds(context, lambda: decode(range(WARM_UP, steps.shape[1]))) / args.new_tokens
    placed = cast(Placement, model.placement)
    cold = _cold_bytes(placed, layers, steps[:, WARM_UP:]) / args.new_tokens
    peak = max(routing.peak_while_loading, gpu.used_memory())
    return Run(cap, settings.pool, skew, placed.hot / (placed.hot + placed.cold), cold, step_ms, prefill, peak)


def _cold_bytes(placed: Placement, layers: Sequence[ExpertLayer], chosen: np.ndarray) -> int:
    """That these steps fetch from the host. chosen [layers, steps, K]."""
    each = zip(placed.is_hot, layers, chosen, strict=True)
    return sum(int((~is_hot[picks]).sum()) * layer.size for is_hot, layer, picks in each)


def _report(figures: dict[str, Any], args: argparse.Namespace) -> str:
    rows, all_hot = [], dict[float, Run]()
    for run in (Run(**each) for each in figures["runs"]):
        baseline = all_hot.setdefault(run.skew, run)  # comes first
        copy_ms = 1000 * run.cold_bytes_per_step / figures["host_copy_rate"]
        ratio = f"{(run.step_ms - baseline.step_ms) / copy_ms:.2f}" if copy_ms else ""
        arm = ["pool" if run.pool else "full", f"{run.skew:g}", "none" if run is baseline else format_bytes(run.cap)]
        speeds = [f"{1000 / run.step_ms:.1f}", f"{run.step_ms:.2f}", f"{copy_ms:.2f}", ratio, f"{run.prefill:,.0f}"]
        rows.append([*arm, format_bytes(run.device_bytes), f"{run.hot_share:.0%}", *speeds])
    header = ["cache", "skew", "cap", "used", "hot", "decoded/s", "step, ms", "copy, ms", "ratio", "prefill/s"]
    return (
        f"{args.model}, random {args.weights or 'weights'}, pool {args.pool:,}, {args.kv}, on {figures['device']}\n"
        f"{table(header, rows)}\n"
        f"The copy is of a step's cold experts, at {figures['host_copy_rate'] / 1e9:.0f} GB/s. "
        "The ratio is what a step takes beyond the uncapped one, over that copy."
    )
