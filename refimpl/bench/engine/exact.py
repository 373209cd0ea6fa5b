"""Time exact mode on random weights: a step beside the copy that bounds it, drafting, prefill and device memory."""

import argparse
import json
import random
from functools import partial
from typing import Any

from refimpl.bench.tools import gpu
from refimpl.bench.tools.forcing import forced
from refimpl.bench.tools.timing import random_ids, seconds
from refimpl.context import Context
from refimpl.decoding.speculation.proposers.pool_draft import PoolDraft
from refimpl.decoding.speculation.proposers.proposer import ContextView
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.models.load import load_model, survey_model
from refimpl.ops.formats.kv import FORMATS
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes

UNDRAFTED = 24  # steps that are timed


class RiggedDraft(PoolDraft):
    """The pool's drafting at its real cost. The text is forced, so each guess is right until it is spoiled here."""

    def __init__(self, right: float) -> None:
        super().__init__()
        self.right, self.on, self.script, self._rng = right, False, dict[int, int](), random.Random(0)

    def propose_tree(self, context: ContextView, root: int, n: int) -> TokenTree:
        tree, request = super().propose_tree(context, root, n if self.on else 0), self._requests[context.sequence]
        for node in range(1, len(tree.tokens)):  # the leaves are all wrong
            right = node <= len(request.guesses) and self._rng.random() < self.right
            tree.tokens[node] = self.script[request.start + tree.parents[node]] ^ (not right)
        request.guesses = tree.tokens[1 : 1 + len(request.guesses)]
        return tree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hugging Face id; only its config.json is read")
    add("--lengths", type=int, nargs="+", default=[65536, 262144], metavar="N", help="default: %(default)s")
    add("--prefill", type=int, default=65536, help="tokens really read; later rows are copies (default: %(default)s)")
    add("--pool", type=int, default=4096, help="slots (default: %(default)s)")
    add("--kv", choices=FORMATS, default="q8_0", help="default: %(default)s")
    add("--policy", default="attention", help="default: %(default)s")
    add("--weights", choices=["q4_k_m"], help="llama.cpp's usual mix of types (default: 16 bits)")
    add("--right", type=float, default=0.9, help="the chance that a guess is right (default: %(default)s)")
    add("--new-tokens", type=int, default=192, help="that drafting is timed over (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cuda", help="default: %(default)s")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    new_tokens, pool = whole_number("--new-tokens", args.new_tokens, 1), whole_number("--pool", args.pool, 1)
    lengths = sorted({whole_number("--lengths", length, least=2 * (pool + new_tokens)) for length in args.lengths})
    if not 0 <= args.right <= 1 or not pool < args.prefill <= lengths[0]:
        raise KVFlashError("--right must be from 0 to 1, and --prefill above the pool and within the shortest length")
    weight_bytes, on_gpu = survey_model(args.model, args.weights or True)[1].loaded_bytes(), args.device == "cuda"
    model, draft = (
        load_model(args.model, args.device, random_weights=args.weights or True, precise=False),
        RiggedDraft(args.right),
    )
    figures: dict[str, Any] = {"device": model.device.description, "points": []}
    rate = figures["host_copy_rate"] = gpu.host_copy_rate(model.device) if on_gpu else None

    full = Context(model, None, "lru", args.kv, max_ctx=args.prefill)
    figures["full_prefill"] = _prefill(full, args.prefill, warm_up=pool)
    del full
    gpu.release_cached_memory(model.device)
    context = Context(model, pool, args.policy, args.kv, max_ctx=lengths[-1], proposer=draft, gate=None, exact=True)
    figures["exact_prefill"] = _prefill(context, args.prefill, warm_up=2 * pool)
    for length in lengths:
        note(f"decoding at {length:,} tokens")
        point = _decode_near(context, draft, length, new_tokens)
        point["copy_ms"] = rate and 1000 * point["absent_bytes"] / rate
        point["device_bytes"] = gpu.used_memory() - weight_bytes if on_gpu else None
        figures["points"].append(point)
    print(json.dumps(figures) if args.json else _report(figures, args))


def _prefill(context: Context, length: int, warm_up: int) -> float:
    """Tokens a second, with the kernels compiled beforehand. The context is left empty."""
    note(f"reading {length:,} tokens, with {'the full cache' if context.settings.pool is None else 'exact mode'}")
    context.feed(random_ids(context, min(warm_up, length)))
    context.reset()
    taken = seconds(context, partial(context.feed, random_ids(context, length)))
    context.reset()
    return length / taken


def _seconds_to_write(context: Context, draft: RiggedDraft, tokens: int) -> float:
    ids = random_ids(context, tokens)
    draft.script = dict(enumerate(ids, len(context)))
    return seconds(context, partial(list, forced(context, ids)))


def _decode_near(context: Context, draft: RiggedDraft, length: int, new_tokens: int) -> dict[str, Any]:
    """A pass costs the same whatever the rows hold, so most of the text is paged out without being read."""
    sequence, settings = context.sequence, context.settings
    if not len(context):  # real rows in every block
        context.feed(random_ids(context, (settings.blocks + settings.spare) * settings.chunk))
    skipped = random_ids(context, max(length - 2 * new_tokens - 3 * settings.chunk - len(context), 0))
    sequence.pager.append(len(skipped))
    sequence.tokens += skipped
    context.feed(random_ids(context, settings.chunk), lookahead=True)  # a question scatters the resident chunks

    draft.on = False
    _seconds_to_write(context, draft, 2)
    step = _seconds_to_write(context, draft, UNDRAFTED) / UNDRAFTED
    absent_bytes = (sequence.table.chunks - settings.blocks) * sequence.pager.pool.block_bytes
    draft.on = True
    for tokens in (3, 5, new_tokens):  # the shapes of a round become graphs
        _seconds_to_write(context, draft, tokens)
    before, taken = context.stats, _seconds_to_write(context, draft, new_tokens)
    point = {"length": length, "step_ms": 1000 * step, "absent_bytes": absent_bytes}
    per_round = 1 + (context.stats.accepted - before.accepted) / max(context.stats.rounds - before.rounds, 1)
    return point | {"drafted_ms": 1000 * taken / new_tokens, "tokens_per_round": per_round}


def _report(figures: dict[str, Any], args: argparse.Namespace) -> str:
    rows = []
    for point in figures["points"]:
        step, copy, drafted, memory = (point[name] for name in ("step_ms", "copy_ms", "drafted_ms", "device_bytes"))
        bound = [f"{copy:.1f}", f"{step / copy:.2f}"] if copy else ["", ""]
        drafting = [f"{drafted:.1f}", f"{drafted / copy:.2f}" if copy else "", f"{point['tokens_per_round']:.2f}"]
        rows.append([f"{point['length']:,}", f"{step:.1f}", *bound, *drafting, format_bytes(memory) if memory else ""])
    header = [
        "tokens",
        "step, ms",
        "copy, ms",
        "ratio",
        "drafted, ms",
        "copies a token",
        "tokens a round",
        "device memory",
    ]
    exact, full = figures["exact_prefill"], figures["full_prefill"]
    return (
        f"{args.model}, random weights, pool {args.pool:,}, {args.kv}, {args.policy}, on {figures['device']}\n"
        f"{table(header, rows)}\nDrafting had {args.right:.0%} of its guesses right. Memory leaves out the weights.\n"
        f"Prefill of {args.prefill:,} tokens: {exact:,.0f} a second, {exact / full:.2f} of the full cache's."
    )
