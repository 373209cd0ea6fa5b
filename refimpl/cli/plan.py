"""Show what a model and its pool would take, reading only config.json."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from refimpl.cli.arguments import memory_size
from refimpl.cli.engine import choose_device
from refimpl.cli.expert_placement import MixtureOnGpu
from refimpl.cli.flags import add_pool_arguments
from refimpl.cli.memory_plan import MemoryPlan
from refimpl.errors import KVFlashError
from refimpl.layout import LayerMemory, Paged, Recurrent, Shared, Sliding
from refimpl.memory import format_bytes

MARKS = {Paged: "P", Sliding: "w", Recurrent: "d", Shared: "="}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu-memory", type=memory_size, metavar="SIZE", help="plan for a GPU of, say, 24GiB")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object, sizes in bytes")
    add_pool_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.gpu_memory is None:
        device, notes = choose_device(args.device)
        plan, place = MemoryPlan(args, device.free_memory()), f"the {device.description}"
    elif args.device == "cpu":
        raise KVFlashError("--gpu-memory plans for a GPU, so it cannot go with --device cpu")
    else:
        plan, place, notes = MemoryPlan(args, args.gpu_memory), f"a GPU of {format_bytes(args.gpu_memory)}", []

    if args.json:
        print(json.dumps(_figures(plan)))
        return
    print(f"{plan.model.name}: {plan.survey.parameters / 1e9:,.3f} billion text parameters, on {place}")
    for line in notes:
        print(f"  {line}")
    for heading, lines in {"layers": _layers(plan), **_memory(plan), "experts": _experts(plan)}.items():
        if lines:
            print(f"\n{heading:<10}" + f"\n{'':<10}".join(lines))


def _layers_of(plan: MemoryPlan, kind: type) -> list[int]:
    return [index for index, memory in enumerate(plan.model.layout) if isinstance(memory, kind)]


def _figures(plan: MemoryPlan) -> dict[str, Any]:
    figures: dict[str, Any] = {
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
        "device_bytes": plan.device_bytes,
        "gpu_bytes": plan.gpu_bytes,
        "fits": plan.fits,
        "experts": None,
    }
    if mixture := plan.mixture():
        figures["experts"] = {
            "count": mixture.experts,
            "bytes_each": mixture.expert_size,
            "fixed_bytes": mixture.fixed,
            "pool_saves_nothing": mixture.all_hot_with_full_cache,
            "with_pool": _placement(mixture, plan.settings.pool),
            "with_full_cache": _placement(mixture, None),
        }
    return figures


def _placement(mixture: MixtureOnGpu, pool: int | None) -> dict[str, Any]:
    """That one of the two placements is impossible is advice like any other, not bad input."""
    try:
        return asdict(mixture.place(pool))
    except KVFlashError as error:
        return {"error": str(error)}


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
    if plan.gpu_bytes is None:
        verdict = "the weights are widened to float32 if that takes at most half of memory, or else stay memory-mapped"
    else:
        verdict = f"{'fits' if plan.fits else 'does NOT fit'} in {format_bytes(plan.gpu_bytes)}"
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
        "host": [host],
        "device": [plan.device_sum(), verdict],
    }


def _experts(plan: MemoryPlan) -> list[str]:
    mixture = plan.mixture()
    if mixture is None:
        return ["give --gpu-memory to see how many stay on a GPU"] if plan.survey.expert_layers else []
    lines = [
        f"{mixture.experts:,} of {format_bytes(mixture.expert_size)} each, "
        f"beside {format_bytes(mixture.fixed)} of other weights, state and margins"
    ]
    arms: dict[str, int | None] = {"the whole context": None}
    if plan.settings.pool is not None and not mixture.all_hot_with_full_cache:
        arms["the pool"] = plan.settings.pool
    for label, pool in arms.items():
        placed = _placement(mixture, pool)
        outcome = placed.get("error") or (
            f"{format_bytes(placed['reserved'])} reserved, {placed['hot']:,} hot, {placed['cold']:,} cold"
        )
        lines.append(f"KV for {label}: {outcome}")
    if mixture.all_hot_with_full_cache:
        lines.append("every expert is hot even with the full cache, so a pool saves nothing for them")
    elif not plan.fits:
        lines.append("this is for an engine that runs cold experts from the host; kvflash needs them all on the GPU")
    return lines
