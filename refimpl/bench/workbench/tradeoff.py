"""Set every way of reading a long text side by side, running free: the facts that each finds, and its speed."""

import argparse
import json
import random
from collections import defaultdict
from functools import partial
from typing import Any

from refimpl.bench.tools.timing import seconds
from refimpl.bench.workbench import ruler
from refimpl.bench.workbench.intervals import wilson
from refimpl.bench.workbench.texts import Planter, Recipe, Text, add_source_arguments
from refimpl.bench.workbench.trials import ask_all
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.policies.compression import compress_with, reader_for
from refimpl.support.display import note, table
from refimpl.support.errors import whole_number
from refimpl.support.text_files import read_text

TASKS = {"multi-key": ruler.multi_key, "multi-value": ruler.multi_value, "variables": ruler.variables}
ARMS = ["full cache", "exact", "scan", "qk", "lru", "drafter", "compression"]
ROOM = 512  # tokens, for a question and its answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument
    add("--lengths", type=int, nargs="+", default=[32_000, 60_000], metavar="N", help="default: %(default)s")
    add("--pool", type=int, default=4096, help="slots, and the tokens that compression keeps (default: %(default)s)")
    add("--drafter", metavar="MODEL", help="for that policy and for compression (default: MODEL itself)")
    add("--facts", type=int, default=8, help="planted in each text (default: %(default)s)")
    add("--seeds", type=int, nargs="*", default=[0, 1], metavar="N", help="each gives a text for each task")
    add("--new-tokens", type=int, default=128, help="that each arm is timed over; 0 is none (default: %(default)s)")
    add("--arms", nargs="+", choices=ARMS, default=ARMS, metavar="ARM", help=f"of {', '.join(ARMS)} (default: all)")
    add("--json", action="store_true", help="print every score and speed as one JSON object")


def run(args: argparse.Namespace) -> None:
    lengths = [whole_number("--lengths", length, least=args.pool + 1) for length in args.lengths]
    filler, model = read_text(args.filler), load_model(args.model, args.device, precise=False)
    drafter = load_model(args.drafter, args.device, precise=False) if args.drafter else model
    planter = Planter(model, filler, Recipe(whole_number("--facts", args.facts, 1), 0, 0, 0, None, args.pool))
    rows: dict[str, dict[str, Any]] = {}
    for length in lengths:
        texts = {(seed, "planted"): planter.text(length, seed) for seed in args.seeds}
        texts |= {(s, task): TASKS[task](planter, length, random.Random(s))[0] for s in args.seeds for task in TASKS}
        for name in args.arms:
            note(f"{length:,} tokens, {name}")
            arm, scores = (
                Arm(name, model, drafter, args.pool, length + ROOM + args.new_tokens),
                defaultdict[str, list[float]](list),
            )
            for (_, task), text in texts.items():
                scores[task] += arm.scores(text)
            speeds = arm.speeds(planter, length, args.new_tokens) if args.new_tokens else {}
            rows[f"{length:,}: {name}"] = {"scores": scores, "speeds": speeds}
    heading = f"{model.name}, pool {args.pool:,}, on {model.device.description}"
    print(json.dumps({"about": heading, "rows": rows}) if args.json else f"{heading}\n{report(rows)}")


class Arm:
    """One way of reading: a context, and for compression what shortens its prompts."""

    def __init__(self, name: str, model: Model, drafter: Model, pool: int, max_ctx: int) -> None:
        self._reader, self._pool = reader_for(drafter) if name == "compression" else None, pool
        policy = None if name in ("full cache", "exact", "compression") else name
        slots = None if name in ("full cache", "compression") else pool
        self._context = Context(model, slots, policy, max_ctx=max_ctx, drafter=drafter if name == "drafter" else None)

    def scores(self, text: Text) -> list[float]:
        """Compression must see the question first, so it reads the text again for each."""
        scores = []
        for trials in [[trial] for trial in text.trials] if self._reader else [text.trials]:
            self._read(text.ids, trials[0].prompt)
            scores += [outcome.score for outcome in ask_all(self._context, text._replace(trials=trials))]
        return scores

    def speeds(self, planter: Planter, length: int, count: int) -> dict[str, float]:
        """Of a summary. A shorter text is read first, so that the kernels are compiled."""
        text, question = planter.text(length, seed=99).ids, planter.closing("Summarise the text above.")
        for ids in (text[: 4 * self._pool], text):
            if self._reader:
                self._reader.reset()
            reading = seconds(self._context, partial(self._read, ids, question))
            reading += seconds(self._context, partial(self._context.feed, question, lookahead=True))
            writing = seconds(self._context, lambda: list(self._context.generate(count, stop=[])))
        return {"seconds to the first token": reading, "tokens a second": count / writing}

    def _read(self, ids: list[int], question: list[int]) -> None:
        if self._reader:
            kept = compress_with(self._reader, ids + question, self._context.model, self._pool / len(ids))
            ids = kept[: -len(question)]  # the end is always kept
        self._context.reset()
        self._context.feed(ids)


def report(rows: dict[str, dict[str, Any]]) -> str:
    """Shares of facts found, with 95% intervals. A reply that must list several counts by the share that it has."""

    def cells(row: dict[str, Any]) -> dict[str, str]:
        found = {task: wilson(scores).show(".0%") for task, scores in row["scores"].items()}
        return found | {name: f"{value:.1f}" for name, value in row["speeds"].items()}

    shown = {name: cells(row) for name, row in rows.items()}
    return table(["", *next(iter(shown.values()))], [[name, *each.values()] for name, each in shown.items()])
