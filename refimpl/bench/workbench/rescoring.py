"""Time what each policy adds to decoding, at one length."""

import argparse
import json
import time
from dataclasses import asdict, dataclass

from refimpl.bench.tools.machine import processor
from refimpl.bench.workbench.arms import add_policy_arguments, chosen_policies, load_drafter
from refimpl.bench.workbench.texts import add_source_arguments
from refimpl.bench.workbench.trials import shared_prefill
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.paging.settings import RECENT, Settings
from refimpl.policies.registry import make_policy
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.text_files import read_text


@dataclass
class Timing:
    first_seconds: float  # the lookahead's reselect, at which a policy catches up with the whole prompt
    tokens: int  # decoded after that
    decoding_seconds: float  # rescoring included
    reselects: int
    rescoring_seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_policy_arguments(parser)
    add = parser.add_argument
    add("--length", type=int, default=7680, help="of the prompt, in tokens (default: %(default)s)")
    add("--pool", type=int, default=768, help="slots (default: %(default)s)")
    add("--reselects", type=int, default=2, help="how many intervals to decode for (default: %(default)s)")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    length = whole_number("--length", args.length, least=whole_number("--pool", args.pool, 1) + RECENT + 1)
    reselects, filler = whole_number("--reselects", args.reselects, least=1), read_text(args.filler)
    model = load_model(args.model, args.device)
    if model.tokenizer is None:
        raise KVFlashError(f"{model.name} has no tokenizer.json, so it cannot read the filler")
    if len(ids := model.tokenizer.encode_raw(filler)[:length]) < length:
        raise KVFlashError(f"the filler is {len(ids):,} tokens long; give a longer file or a shorter --length")
    drafter = load_drafter(args, model, length)
    policies = {name: policy.make() for name, policy in chosen_policies(args, drafter, controls=()).items()}
    ends = {name: _length_after(reselects, policy, length) for name, policy in policies.items()}
    for name, end in ends.items():
        if end > (limit := min(model.max_ctx, drafter.max_ctx) if drafter and name == "drafter" else model.max_ctx):
            raise KVFlashError(f"{name} would decode to {end:,} tokens, beyond the limit of {limit:,}; lower --length")

    timings = {}
    with shared_prefill(model, ids[:-RECENT], args.pool, None, max(ends.values())) as context_with:
        for name, policy in policies.items():
            note(f"timing {name}")
            timings[name] = _time(context_with(policy), ids[-RECENT:], ends[name] - length)
    machine = processor() if args.device == "cpu" else model.device.description
    if args.json:
        print(json.dumps({"machine": machine, "policies": {name: asdict(t) for name, t in timings.items()}}))
        return
    print(f"{model.name}, {length:,} tokens, pool {args.pool:,}, on {machine}")
    header = ["", "first reselect", "then tokens", "tokens/s", "reselects", "rescoring", "share of decoding"]
    print(table(header, [[name, *_cells(timing)] for name, timing in timings.items()]))


def _length_after(reselects: int, policy: object, length: int) -> int:
    """Whole intervals, and the one token before which the last reselect happens."""
    checked, end, last = make_policy(policy), length, length - RECENT
    for _ in range(reselects):
        end = last = end + max(Settings.tau, checked.interval(last))
    return end + 1


def _time(context: Context, window: list[int], tokens: int) -> Timing:
    context.feed(window, lookahead=True)
    before, started = context.stats, time.perf_counter()
    written = sum(1 for _ in context.generate(tokens, stop=[]))
    seconds, after = time.perf_counter() - started, context.stats
    rescoring = after.rescoring_seconds - before.rescoring_seconds
    return Timing(before.rescoring_seconds, written, seconds, after.reselects - before.reselects, rescoring)


def _cells(t: Timing) -> list[str]:
    return [
        f"{t.first_seconds:.2f} s",
        str(t.tokens),
        f"{t.tokens / t.decoding_seconds:.2f}",
        str(t.reselects),
        f"{t.rescoring_seconds:.2f} s",
        f"{t.rescoring_seconds / t.decoding_seconds:.1%}",
    ]
