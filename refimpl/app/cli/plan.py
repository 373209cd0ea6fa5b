"""Show what a model and its pool would take, reading only config.json or the GGUF header."""

import argparse
import json
from typing import Any

from refimpl.app.cli.arguments import memory_size
from refimpl.app.cli.banners import APPROXIMATE
from refimpl.app.cli.flags import add_pool_arguments, engine_options
from refimpl.app.planning.memory_plan import MemoryPlan
from refimpl.app.serving.engine import choose_device
from refimpl.cache_spec import LayerMemory, Paged, Recurrent, Shared, Sliding
from refimpl.models.expert_placement import MARGIN, MixtureOnGpu
from refimpl.support.errors import KVFlashError
from refimpl.support.memory import format_bytes

MARKS = {Paged: "P", Sliding: "w", Recurrent: "d", Shared: "="}
LINKS = {"PCIe 5": 54e9, "PCIe 4": 27e9}  # bytes a second on 16 lanes: as measured on an H100, and half of that


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu-memory", type=memory_size, metavar="SIZE", help="plan for a GPU of, say, 24GiB")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object, sizes in bytes")
    parser.add_argument("--speculate", "--draft", metavar="PROPOSER", help="leave room for this proposer")
    add_pool_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options, looked_for = engine_options(args)
    if args.gpu_memory is None:
        device, notes = choose_device(args.device)
        plan, place = options.plan(device.free_memory()), f"the {device.description}"
    elif args.device == "cpu":
        raise KVFlashError("--gpu-memory plans for a GPU, so it cannot go with --device cpu")
    else:
        plan, place, notes = options.plan(args.gpu_memory), f"a GPU of {format_bytes(args.gpu_memory)}", []

    if args.json:
        print(json.dumps(_figures(plan)))
        return
    print(f"{plan.model.name}: {plan.survey.parameters / 1e9:,.3f} billion text parameters, on {place}")
    for line in notes + looked_for:
        print(f"  {line}")
    for heading, lines in {"layers": _layers(plan), **_memory(plan), "experts": _experts(plan)}.items():
        if lines:
            print(f"\n{heading:<10}" + f"\n{'':<10}".join(lines))


def _layers_of(plan: MemoryPlan, kind: type) -> list[int]:
    return [index for index, memory in enumerate(plan.model.layout) if isinstance(memory, kind)]


def _figures(plan: MemoryPlan) -> dict[str, Any]:
    return {
        "model": plan.model.name,
        "layers": len(plan.model.layout),
        **{f"{kind.__name__.lower()}_layers": _layers_of(plan, kind) for kind in MARKS},
        "parameters": plan.survey.parameters,
        "weight_bytes": plan.weight_bytes,
        "kv": plan.settings.kv,
        "bytes_per_token": plan.cost.per_token,
        "max_ctx": plan.settings.max_ctx,
        "pool": plan.settings.pool,
        "pool_arithmetic": plan.steps,
        "pool_bytes": plan.pool_bytes,
        "full_cache_bytes": plan.full_cache_bytes,
        "fixed_state_bytes": plan.state_bytes,
        "fixed_allocated_bytes": plan.cost.fixed,
        "host_bytes": plan.host_bytes,
        "policy_host_bytes": plan.policy_host_bytes(plan.settings.max_ctx),
        "work_bytes": plan.work_bytes(plan.settings.max_ctx),
        "exact": plan.settings.exact,
        "exact_buffer_bytes": plan.cost.streaming,
        "exact_bytes_per_pass": plan.streamed_bytes,
        "device_bytes": plan.device_bytes,
        "small_model_bytes": plan.small_model_bytes,
        "gpu_bytes": plan.gpu_bytes,
        "fits": plan.fits,
        "experts": _expert_figures(plan, plan.mixture) if plan.mixture else None,
    }


def _expert_figures(plan: MemoryPlan, mixture: MixtureOnGpu) -> dict[str, Any]:
    def placed(kv_bytes: int) -> dict[str, Any]:
        """That one of the two placements is impossible is advice like any other, not bad input."""
        try:
            placement = mixture.place(kv_bytes + plan.beside_kv)
        except KVFlashError as error:
            return {"error": str(error)}
        return {"reserved": kv_bytes, "budget": placement.budget, "hot": placement.hot, "cold": placement.cold}

    count, with_full_cache = sum(layer.number for layer in mixture.layers), placed(plan.full_cache_bytes)
    saves_nothing = with_full_cache.get("cold") == 0
    return {
        "count": count,
        "bytes_each": sum(plan.survey.expert_bytes()) // count,
        "fixed_bytes": mixture.core + plan.beside_kv + MARGIN,
        "pool_saves_nothing": saves_nothing,
        "with_pool": with_full_cache if saves_nothing else placed(plan.pool_bytes),
        "with_full_cache": with_full_cache,
    }


def _describe(memory: LayerMemory) -> str:
    if isinstance(memory, Shared):
        return f"reading layer {memory.source}'s K and V"
    if isinstance(memory, Recurrent):
        return f"DeltaNet, {memory.value_heads} states of {memory.key_size} x {memory.value_size}"
    heads = f"{memory.heads.query_heads}/{memory.heads.kv_heads} query/KV heads of {memory.heads.size}"
    return f"paged, {heads}" if isinstance(memory, Paged) else f"in a window of {memory.window:,}, {heads}"


def _layers(plan: MemoryPlan) -> list[str]:
    layout, paged = plan.model.layout, _layers_of(plan, Paged)
    which = "" if len(paged) == len(layout) else f": {', '.join(map(str, paged))}"
    return [
        "".join(MARKS[type(memory)] for memory in layout),
        *(f"{MARKS[type(memory)]}  {layout.count(memory)} {_describe(memory)}" for memory in dict.fromkeys(layout)),
        f"{len(paged)} of {len(layout)} are paged{which}",
    ]


def _memory(plan: MemoryPlan) -> dict[str, list[str]]:
    settings, pool_size = plan.settings, format_bytes(plan.pool_bytes)
    if settings.pool is None:
        pool, host = f"none: the full cache, {pool_size}", "nothing is paged out"
    else:
        pool = f"{settings.pool:,} slots, {pool_size}: {plan.pool_bytes / plan.full_cache_bytes:.1%} of the full cache"
        host = f"up to {format_bytes(plan.host_bytes)} of paged-out chunks, taken as the text grows"
    rows = plan.policy_host_bytes(settings.max_ctx)
    small = [f"and up to {format_bytes(plan.small_model_bytes)} for small models"] if plan.small_model_bytes else []
    return {
        "KV": [
            f"{plan.cost.per_token:,} bytes per token in {settings.kv}",
            f"the full cache of {settings.max_ctx:,} tokens is {format_bytes(plan.full_cache_bytes)}",
        ],
        "pool": [pool, *plan.steps],
        "fixed": [
            f"{format_bytes(plan.state_bytes)} of windows and recurrent state",
            f"{format_bytes(plan.cost.fixed)} as allocated, with room to rewind, spare blocks and the policy's buffers",
        ],
        "host": [host, *([f"up to {format_bytes(rows)} for the policy and any small model"] if rows else [])],
        "exact": _exact(plan),
        "device": [plan.device_sum(), *small, _verdict(plan)],
    }


def _verdict(plan: MemoryPlan) -> str:
    if plan.gpu_bytes is None:
        return "16-bit weights are widened to float32 if that takes at most half of memory; the rest stay mapped"
    size, left = format_bytes(plan.gpu_bytes), plan.gpu_bytes - plan.device_bytes
    if not plan.fits:
        return f"does NOT fit in {size}"
    if left < plan.small_model_bytes:
        return f"fits in {size} alone, but the small models may NOT fit in the {format_bytes(left)} that is left"
    if left < plan.small_model_bytes + MARGIN:
        return f"fits in {size}, but without the {format_bytes(MARGIN)} of margins that a run with --gpu-memory keeps"
    return f"fits in {size}"


def _exact(plan: MemoryPlan) -> list[str]:
    if plan.settings.pool and not plan.settings.exact:
        return [f"no; {APPROXIMATE}"]
    if not plan.streamed_bytes:
        return []
    lines = [
        f"{format_bytes(plan.cost.streaming)} of the fixed memory is its double buffer",
        f"each pass copies the absent chunks: {format_bytes(plan.streamed_bytes)} at {plan.settings.max_ctx:,} tokens",
    ]
    times = ", or ".join(f"{1e3 * plan.streamed_bytes / rate:,.0f} ms over {link}" for link, rate in LINKS.items())
    if plan.gpu_bytes is None:
        return lines
    drafted = f"the pool's drafts make decoding {plan.draft_speed_up:.1f} times as fast as that, if 90% are right"
    return [*lines, f"that takes about {times}", *[drafted] * (plan.draft_speed_up > 1)]


def _experts(plan: MemoryPlan) -> list[str]:
    if plan.mixture is None:
        return ["give --gpu-memory to see how many stay on a GPU"] if plan.survey.expert_layers else []
    figures = _expert_figures(plan, plan.mixture)
    lines = [
        f"{figures['count']:,} of {format_bytes(figures['bytes_each'])} each, "
        f"beside {format_bytes(figures['fixed_bytes'])} of other weights, state, work and margins"
    ]
    arms = {"the whole context": figures["with_full_cache"]}
    if plan.settings.pool is not None and not figures["pool_saves_nothing"]:
        arms["the pool"] = figures["with_pool"]
    for label, placed in arms.items():
        outcome = placed.get("error") or (
            f"{format_bytes(placed['reserved'])} reserved, {placed['hot']:,} hot, {placed['cold']:,} cold"
        )
        lines.append(f"KV for {label}: {outcome}")
    if figures["pool_saves_nothing"]:
        lines.append("every expert is hot even with the full cache, so a pool saves nothing for them")
    elif figures["with_pool"].get("cold"):
        lines.append("to run it so, with the cold ones in host memory, give --gpu-memory to generate, chat or serve")
    return lines
