"""Plant facts in prose, and measure how well each policy recalls them, beside the full cache, lru and random."""

import argparse
import importlib.util
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import xxhash

from refimpl.bench.machine import processor
from refimpl.bench.workbench.arms import FULL, Contender, add_policy_arguments, chosen_policies, load_drafter
from refimpl.bench.workbench.report import report
from refimpl.bench.workbench.results import Arm, Results
from refimpl.bench.workbench.texts import Planter, Text, add_text_arguments, longest, recipe_from
from refimpl.bench.workbench.trials import Outcome, ask_all, prefilled, read_passages, shared_prefill
from refimpl.context import Context
from refimpl.display import note
from refimpl.errors import KVFlashError, whole_number
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.ops.formats import FORMATS
from refimpl.text_files import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_arguments(parser)
    add_policy_arguments(parser)
    add = parser.add_argument
    add("--lengths", type=int, nargs="+", default=[7680], metavar="N", help="of the texts, in tokens (default: 7680)")
    add("--pools", type=int, nargs="+", default=[768], metavar="N", help="slots (default: 768)")
    add("--kv", nargs="+", choices=FORMATS, help="KV formats (default: the device's)")
    add("--seeds", type=int, nargs="+", default=[0], metavar="N", help="one text for each (default: 0)")
    add("--out", default="recall", metavar="FOLDER", help="for the JSON and plots; a rerun resumes (default: recall)")


def run(args: argparse.Namespace) -> None:
    lengths, pools, seeds = (
        sorted({whole_number(f"--{name}", value, least) for value in getattr(args, name)})
        for name, least in [("lengths", 1), ("pools", 1), ("seeds", 0)]
    )
    filler, recipe = read_text(args.filler), recipe_from(args, max(pools))
    model = load_model(args.model, args.device)
    formats = list(dict.fromkeys(args.kv or [model.device.defaults.kv]))
    planter = Planter(model, filler, recipe)
    texts = {(length, seed): planter.text(length, seed) for length in lengths for seed in seeds}
    for pool, kv in itertools.product(pools, formats):
        Context(model, pool, "lru", kv)  # a pool or a format that will not do is refused now, not an hour from now
    policies = chosen_policies(args, load_drafter(args, model, max(map(longest, texts.values()))))

    setup = {"model": model.fingerprint, "filler": xxhash.xxh3_64_hexdigest(filler.encode()), "device": args.device}
    machine = processor() if args.device == "cpu" else model.device.description
    about = {"model": model.name, "filler": Path(args.filler).name, "machine": machine}
    path = Path(args.out).expanduser() / "results.json"
    results = _resumed(path, Results(json.loads(json.dumps(setup | asdict(recipe))), about), policies)
    results.save(path)
    if not (can_plot := importlib.util.find_spec("matplotlib")):
        note("there will be no plots, as matplotlib is missing; install the `tutorials` extra and rerun to draw them")

    wanted = []
    for number, ((length, seed), kv) in enumerate(itertools.product(texts, formats), start=1):
        arms = [Arm(length, seed, kv, None, FULL)]
        arms += [Arm(length, seed, kv, pool, name) for pool in pools for name in policies]
        wanted += arms
        pending = [arm for arm in arms if arm not in results.outcomes]
        note(
            f"text {number} of {len(texts) * len(formats)}: {length:,} tokens, seed {seed}, {kv}; {len(pending)} to run"
        )
        for arm, outcomes in _measure(model, texts[length, seed], pending, policies):
            results.outcomes[arm], results.origins[arm] = outcomes, policies[arm.policy].origin if arm.pool else ""
            results.save(path)

    shown = Results(results.setup, about, {arm: results.outcomes[arm] for arm in wanted})
    print(report(shown))
    if can_plot:
        from refimpl.bench.workbench.plots import draw

        draw(shown, path.parent)
    note(f"saved in {path.parent}")


def _resumed(path: Path, fresh: Results, policies: dict[str, Contender]) -> Results:
    """Earlier results of the same setup, less those of a policy whose file or drafter has changed since."""
    if not path.exists():
        return fresh
    earlier = Results.load(path)
    if differing := [name for name, value in fresh.setup.items() if earlier.setup.get(name) != value]:
        raise KVFlashError(f"{path} is from a run that differs in {', '.join(differing)}; choose another --out")
    for arm, origin in earlier.origins.items():
        if arm.policy in policies and policies[arm.policy].origin != origin:
            del earlier.outcomes[arm]
    note(f"going on from {path}")
    return earlier


def _measure(
    model: Model, text: Text, arms: list[Arm], policies: dict[str, Contender]
) -> Iterator[tuple[Arm, list[Outcome]]]:
    """Arms of one text and format, in the order of their pools. Each pool reads the text once."""
    reference = None
    if arms and (arms[0].pool is None or text.passages):
        note(f"  {FULL}")
        full = prefilled(model, text.ids, None, arms[0].kv, longest(text))
        asked = ask_all(full, text) if arms[0].pool is None else None
        passages, reference = read_passages(full, text, None)
        del full
        if asked is not None:
            yield arms[0], asked + passages
    for pool, sharing in itertools.groupby(arms, key=lambda arm: arm.pool):
        if pool is None:
            continue
        with shared_prefill(model, text.ids, pool, arms[0].kv, longest(text)) as context_with:
            for arm in sharing:
                note(f"  pool {pool:,}, {arm.policy}")
                context = context_with(policies[arm.policy].make())
                yield arm, ask_all(context, text) + read_passages(context, text, reference)[0]
