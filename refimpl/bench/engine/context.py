"""Time prefill and decoding, and count memory, as the context grows: pool against full cache, on random weights."""

import argparse
import json
import math
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from numpy.typing import ArrayLike

from refimpl.bench.tools import gpu
from refimpl.bench.tools.machine import processor
from refimpl.bench.tools.reports import output_folder, save
from refimpl.bench.tools.timing import random_ids, seconds
from refimpl.cache.footprint import footprint
from refimpl.checkpoints.weights import Survey
from refimpl.context import Context
from refimpl.models.load import load_model, survey_model
from refimpl.models.model import Model
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import CPU_DEFAULTS, GPU_DEFAULTS
from refimpl.paging.settings import RECENT, Settings
from refimpl.policies.policy import Evidence, Policy
from refimpl.policies.registry import make_policy
from refimpl.sequence import settings_for
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes


@dataclass
class Decoding:
    tokens_per_second: float  # rescoring and paging included
    reselects: int
    rescoring_ms: float | None  # of each
    page_ins: int


@dataclass
class Point:
    length: int  # decoding ends here
    prefill: float  # tokens per second, since the last point
    decoding: dict[str, Decoding]
    device_bytes: int  # beyond the weights
    host_bytes: int


class TakingTurns(Policy):
    """Several policies as one. Plain `feed` asks none, so they share a prefill, and then decode in turn."""

    def __init__(self, names: list[str]) -> None:
        self.policies = {name: make_policy(name) for name in names}
        self.turn = names[0]

    def scores(self, evidence: Evidence) -> ArrayLike | None:
        return self.policies[self.turn].scores(evidence)

    def interval(self, length: int) -> int:
        return self.policies[self.turn].interval(length)

    def tokens_for(self, name: str, length: int, least: int) -> int:
        """Whole intervals, and the one token before which the last reselect happens."""
        interval = max(Settings.tau, self.policies[name].interval(length))
        return math.ceil(least / interval) * interval + 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a GGUF file or a Hugging Face id; only its settings are read")
    lengths = [4096, 8192, 16384, 65536, 262144]
    add("--lengths", type=int, nargs="+", default=lengths, metavar="N", help="default: %(default)s")
    add(
        "--weights", choices=["q4_k_m"], help="llama.cpp's usual mix of quantised types (default: 16 bits, or a GGUF's)"
    )
    add("--precise", action="store_true", help="do not round prefill's activations to 16 bits")
    add("--pool", type=int, default=4096, help="slots (default: %(default)s)")
    add("--kv", choices=FORMATS, default="q8_0", help="default: %(default)s")
    add("--batch", type=int, help="chunks that prefill runs at once (default: the device's)")
    add("--policies", nargs="+", default=["lru", "qk", "scan"], metavar="NAME", help="default: lru qk scan")
    add("--new-tokens", type=int, default=128, help="the fewest that each policy decodes (default: %(default)s)")
    add("--no-full", action="store_true", help="leave out the full cache, whose prefill takes longest")
    add("--device", choices=["cpu", "cuda"], default="cuda", help="default: %(default)s")
    add("--out", metavar="FOLDER", help="for the figures as JSON, and a plot")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    lengths = sorted({whole_number("--lengths", length, least=1) for length in args.lengths})
    whole_number("--new-tokens", args.new_tokens, least=1)
    outline, survey = survey_model(args.model, args.weights or True)
    defaults = GPU_DEFAULTS if args.device == "cuda" else CPU_DEFAULTS
    batch = defaults.batch(Settings.chunk) if args.batch is None else args.batch
    settings, turns = settings_for(outline, args.pool, args.kv, lengths[-1], batch), TakingTurns(args.policies)
    for previous, length in pairwise([0, *lengths]):
        if length - previous < (needed := 2 * settings.batch_positions + _decoded_at(turns, length, args.new_tokens)):
            raise KVFlashError(f"--lengths must lie at least {needed:,} apart, for a whole batch and the decoding")
    if args.pool + settings.batch_positions + _decoded_at(turns, args.pool, 1) > outline.max_ctx:
        raise KVFlashError(
            f"the model reads {outline.max_ctx:,} tokens at most, which leaves no room to page; lower --pool"
        )
    folder = output_folder(args.out, "context")

    model = load_model(args.model, args.device, random_weights=args.weights or True, precise=args.precise)
    figures: dict[str, Any] = {
        "model": args.model,
        "device": model.device.description if args.device == "cuda" else processor(),
        "slots": args.pool,
        "kv": args.kv,
        "weights": args.weights,
        "precise": args.precise,
        "weight_bytes": survey.loaded_bytes(),
        "operations_per_token": 2 * _weights_multiplied(survey),
        "weight_bytes_per_token": survey.bytes_per_token(tied=model.embedding is model.lm_head),
        "key_bytes_per_token": footprint(model.layout, settings).per_token // 2,
    }
    if args.device == "cuda":
        rates = gpu.memory_rate, gpu.arithmetic_rate, gpu.host_copy_rate
        figures |= {rate.__name__: rate(model.device) for rate in rates}
        figures["pinning_overhead"] = gpu.pinning_overhead(model.device)
        gpu.release_cached_memory(model.device)
    _warm_up(model, args)
    grow = partial(_grow, model, survey.loaded_bytes(), args, lengths)
    figures["pool"] = grow(args.pool, turns)
    figures["full"] = [] if args.no_full else grow(None, TakingTurns(["lru"]))
    save(folder, "context", figures)
    print(json.dumps(figures) if args.json else _report(figures))


def _weights_multiplied(survey: Survey) -> int:
    """By each token of a prompt. Only its last token meets the head."""
    layers = [request for name, request in survey.requests.items() if request.is_matrix and ".layers." in name]
    idle = sum((layer.number - layer.top_k) * 3 * layer.width * layer.inner for layer in survey.expert_layers)
    return sum(math.prod(request.shape) for request in layers) - idle


def _decoded_at(turns: TakingTurns, length: int, least: int) -> int:
    return sum(RECENT + turns.tokens_for(name, length, least) for name in turns.policies)


def _warm_up(model: Model, args: argparse.Namespace) -> None:
    """Kernels are compiled and loaded at their first use."""
    note("warming up")
    turns = TakingTurns(args.policies)
    context = Context(model, args.pool, turns, args.kv, batch=args.batch)
    context.feed(random_ids(context, args.pool + context.settings.batch_positions + context.settings.chunk))
    for name in turns.policies:
        turns.turn = name
        context.feed(random_ids(context, RECENT), lookahead=True)
        list(context.generate(2, stop=[]))


def _grow(
    model: Model, weight_bytes: int, args: argparse.Namespace, lengths: list[int], pool: int | None, turns: TakingTurns
) -> list[Any]:
    """One text, really read from its start, with a pause for decoding at each length."""
    on_gpu, points = args.device == "cuda", []
    gpu.release_cached_memory(model.device)
    context = Context(model, pool, turns, args.kv, max_ctx=lengths[-1], batch=args.batch)
    for length in lengths:
        note(f"{'the full cache' if pool is None else 'the pool'}: {length:,} tokens")
        prefill, decoding = _prefill(context, length - _decoded_at(turns, length, args.new_tokens)), {}
        for name in turns.policies:
            turns.turn = name
            decoding[name] = _decode(context, turns.tokens_for(name, length, args.new_tokens))
        allocated = context.stats.pool_bytes + footprint(model.layout, context.settings).fixed
        held = gpu.used_memory() - weight_bytes if on_gpu else allocated
        if pool is None:  # it is made for the longest text, and a shorter one would not need all that
            held -= context.stats.pool_bytes - context.stats.resident_bytes
        points.append(asdict(Point(length, prefill, decoding, held, context.stats.host_bytes)))
    return points


def _prefill(context: Context, length: int) -> float:
    """Read up to `length`. The whole batches are timed, and not the odd ends, for which a kernel may be compiled."""
    batch = context.settings.batch_positions
    if lead_in := -len(context) % batch:
        context.feed(random_ids(context, lead_in))
    ids = random_ids(context, length - length % batch - len(context))
    taken = seconds(context, lambda: context.feed(ids))
    if length > len(context):
        context.feed(random_ids(context, length - len(context)))
    return len(ids) / taken


def _decode(context: Context, tokens: int) -> Decoding:
    """First comes a question, at whose lookahead a policy catches up with the text, and a token that is not timed."""
    context.feed(random_ids(context, RECENT), lookahead=True)
    answer = context.generate(tokens, stop=[])
    next(answer)
    before = context.stats
    taken, after = seconds(context, lambda: list(answer)), context.stats
    reselects, rescoring = after.reselects - before.reselects, after.rescoring_seconds - before.rescoring_seconds
    each = 1000 * rescoring / reselects if reselects else None
    return Decoding((tokens - 1) / taken, reselects, each, after.page_ins - before.page_ins)


def _report(figures: dict[str, Any]) -> str:
    rows = []
    for cache in ("pool", "full"):
        for point in figures[cache]:
            sizes = [format_bytes(point["device_bytes"]), format_bytes(point["host_bytes"])]
            for policy, decoding in point["decoding"].items():
                rescoring = "" if decoding["rescoring_ms"] is None else f"{decoding['rescoring_ms']:.1f}"
                speeds = [f"{point['prefill']:,.0f}", f"{decoding['tokens_per_second']:.2f}"]
                name = policy if cache == "pool" else "full cache"
                rows.append([name, f"{point['length']:,}", *speeds, rescoring, str(decoding["page_ins"]), *sizes])
    header = ["", "tokens", "prefill/s", "decoded/s", "ms a rescoring", "paged in", "device", "host store"]
    kind = f"random {figures['weights']}" if figures["weights"] else "random"
    kind += " weights, precise" if figures["precise"] else " weights"
    lines = [
        f"{figures['model']}, {kind}, pool {figures['slots']:,}, {figures['kv']}, on {figures['device']}",
        table(header, rows),
        "Decoding includes rescoring and paging. Device memory leaves out the weights.",
    ]
    if "memory_rate" in figures:
        weights, rate, length = figures["weight_bytes_per_token"], figures["memory_rate"], figures["pool"][-1]["length"]
        copy = 1000 * length * figures["key_bytes_per_token"] / figures["host_copy_rate"]
        pinning = format_bytes(figures["pinning_overhead"] * 2**30)
        operations, arithmetic = figures["operations_per_token"], figures["arithmetic_rate"]
        peak = figures["weight_bytes"] + max(point["device_bytes"] for point in figures["pool"])
        lines += [
            f"With the {format_bytes(figures['weight_bytes'])} of weights, the pool's run took {format_bytes(peak)}.",
            f"Prefill's products take {operations / 1e9:.1f} GFLOP a token; "
            f"{arithmetic / 1e12:.0f} TFLOP/s allows {arithmetic / operations:,.0f}/s.",
            f"A token reads {weights / 1e9:.2f} GB of weights; {rate / 1e12:.2f} TB/s allows {rate / weights:.1f}/s.",
            f"Copying the keys of {length:,} tokens from the host would take {copy:.1f} ms.",
            f"The driver takes {pinning} of device memory for each GiB that is pinned on the host.",
        ]
    return "\n".join(lines)
