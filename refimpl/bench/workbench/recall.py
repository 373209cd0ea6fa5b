"""Plant facts in prose, and measure how well each policy recalls them, beside the full cache, lru and random."""

import argparse
import importlib.util
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import xxhash

from refimpl.bench.tools.machine import processor
from refimpl.bench.workbench import hard_tasks, ruler
from refimpl.bench.workbench.arms import FULL, Contender, add_policy_arguments, chosen_policies, load_drafter
from refimpl.bench.workbench.questions import read_questions, text_of
from refimpl.bench.workbench.report import report
from refimpl.bench.workbench.results import Arm, Results
from refimpl.bench.workbench.texts import Planter, Text, add_text_arguments, fitting, longest, recipe_from
from refimpl.bench.workbench.trials import Outcome, ask_all, prefilled, read_passages, shared_prefill
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.ops.formats.kv import FORMATS
from refimpl.paging.settings import LOOKAHEAD, Settings
from refimpl.support.display import note
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.text_files import read_text

TASKS = {
    "instructed": hard_tasks.instructed,
    "question-first": hard_tasks.question_first,
    "list-all": hard_tasks.list_all,
    "numbered": hard_tasks.numbered,
    "recite": hard_tasks.recite,
    "multi-key": ruler.multi_key,
    "multi-value": ruler.multi_value,
    "variables": ruler.variables,
}
AXES = {"lengths": 1, "pools": 1, "seeds": 0, "tau": 1, "chunk": 1, "tail": 1}  # and the least value of each
MACHINES_APART = " and on "  # a run that is resumed elsewhere names every machine, as its times are then mixed

Texts = dict[tuple[int, int, str], list[Text]]  # by length, seed and task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_arguments(parser, required=False)
    add_policy_arguments(parser)
    add = parser.add_argument
    choices = ["planted", *TASKS, "all"]
    add("--tasks", nargs="+", choices=choices, metavar="TASK", help=f"{', '.join(choices)} (default: the first two)")
    add("--questions", metavar="FILE", help="your own, as JSON Lines with context, input and answers")
    add("--max-tokens", type=int, default=32, help="of an answer to one of those (default: %(default)s)")
    add("--lengths", type=int, nargs="+", default=[7680], metavar="N", help="of the texts, in tokens (default: 7680)")
    add("--pools", type=int, nargs="+", default=[768], metavar="N", help="slots (default: 768)")
    add("--kv", nargs="+", choices=FORMATS, help="KV formats (default: the device's)")
    for name in ("tau", "chunk", "tail"):
        default = [getattr(Settings, name)]
        add(f"--{name}", type=int, nargs="+", default=default, metavar="N", help="default: %(default)s")
    add("--exact", action="store_true", help="run the last of --policies, or scan, in exact mode too")
    add("--seeds", type=int, nargs="+", default=[0], metavar="N", help="one text for each (default: 0)")
    add("--out", default="recall", metavar="FOLDER", help="for the JSON and plots; a rerun resumes (default: recall)")


def run(args: argparse.Namespace) -> None:
    lengths, pools, seeds, *others = (
        sorted({whole_number(f"--{name}", value, least) for value in getattr(args, name)})
        for name, least in AXES.items()
    )
    if args.filler is None and (args.tasks or args.questions is None):
        raise KVFlashError("give --filler FILE, real prose to plant the tasks in, or only --questions FILE")
    filler, recipe = "" if args.filler is None else read_text(args.filler), recipe_from(args, max(pools))
    questions = [] if args.questions is None else read_questions(args.questions)
    max_tokens = whole_number("--max-tokens", args.max_tokens, least=1)
    model = load_model(args.model, args.device)
    formats = list(dict.fromkeys(args.kv or [model.device.defaults.kv]))
    for pool, kv, tau, chunk, tail in itertools.product(pools, formats, *others):
        Context(model, pool, "lru", kv, chunk, tail=tail, tau=tau)  # refused now, not an hour from now
    texts, left_out = (
        ({}, []) if args.filler is None else _texts(Planter(model, filler, recipe), args.tasks, lengths, seeds)
    )
    texts |= {(0, n, "questions"): [text_of(each, model, max_tokens, LOOKAHEAD)] for n, each in enumerate(questions)}
    most = max(longest(text) for group in texts.values() for text in group)
    policies = chosen_policies(args, load_drafter(args, model, most))

    setup = {"model": model.fingerprint, "filler": xxhash.xxh3_64_hexdigest(filler.encode()), "device": args.device}
    asked = json.dumps([max_tokens, *(question[1:] for question in questions)])
    setup |= {"questions": xxhash.xxh3_64_hexdigest(asked.encode())} if questions else {}
    machine = processor() if args.device == "cpu" else model.device.description
    about = {"model": model.name, "filler": Path(args.filler or "").name, "machine": machine}
    path = Path(args.out).expanduser() / "results.json"
    results = _resumed(path, Results(json.loads(json.dumps(setup | asdict(recipe))), about), policies)
    results.save(path)
    for reason in left_out[:1]:
        note(f"leaving out the task `instructed`: {reason}")
    if not (can_plot := importlib.util.find_spec("matplotlib")):
        note("there will be no plots, as matplotlib is missing; install the `tutorials` extra and rerun to draw them")

    wanted = []
    rows = [(name, False) for name in policies] + [((args.policies or ["scan"])[-1], True)] * args.exact
    for number, ((length, seed, task), kv) in enumerate(itertools.product(texts, formats), start=1):
        arms = [Arm(length, seed, kv, None, FULL, task)]
        for pool, tau, chunk, tail in itertools.product(pools, *others):
            arms += [Arm(length, seed, kv, pool, name, task, tau, chunk, tail, exact) for name, exact in rows]
        wanted += arms
        pending = [arm for arm in arms if arm not in results.outcomes]
        which = f"{task}, {length:,} tokens, seed {seed}" if length else questions[seed].where
        note(f"text {number} of {len(texts) * len(formats)}: {which}, {kv}; {len(pending)} to run")
        for arm, outcomes in _measure_all(model, texts[length, seed, task], pending, policies):
            results.outcomes[arm], results.origins[arm] = outcomes, policies[arm.policy].origin if arm.pool else ""
            results.save(path)

    shown = Results(results.setup, results.about, {arm: results.outcomes[arm] for arm in wanted})
    print(report(shown))
    if can_plot:
        from refimpl.bench.workbench.plots import draw

        draw(shown, path.parent)
    note(f"saved in {path.parent}")


def _texts(planter: Planter, tasks: list[str] | None, lengths: list[int], seeds: list[int]) -> tuple[Texts, list[str]]:
    """The texts, and why a task that runs only by default cannot be made. One that was named must be."""
    has_facts = planter.recipe.facts > 0
    chosen = ["planted", *TASKS] if tasks and "all" in tasks else tasks or ["planted", *["instructed"] * has_facts]
    if not has_facts and {"instructed", "question-first"} & set(chosen):
        raise KVFlashError("the tasks instructed and question-first ask for facts; raise --facts")
    texts, left_out = {}, []
    for length, seed, task in itertools.product(lengths, seeds, chosen):
        try:
            made = (
                [planter.text(length, seed)] if task == "planted" else TASKS[task](planter, length, random.Random(seed))
            )
            texts[length, seed, task] = [fitting(text, length, planter.model) for text in made]
        except KVFlashError as error:
            if tasks or task == "planted":
                raise
            left_out.append(str(error))
    return texts, left_out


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
    machines = earlier.about["machine"].split(MACHINES_APART) if earlier.outcomes else []
    earlier.about = fresh.about | {"machine": MACHINES_APART.join(dict.fromkeys([*machines, fresh.about["machine"]]))}
    note(f"going on from {path}")
    return earlier


def _measure_all(
    model: Model, texts: list[Text], arms: list[Arm], policies: dict[str, Contender]
) -> Iterator[tuple[Arm, list[Outcome]]]:
    """An arm is done when it has met the last text."""
    so_far: dict[Arm, list[Outcome]] = {arm: [] for arm in arms}
    for text in texts:
        for arm, outcomes in _measure(model, text, arms, policies):
            so_far[arm] += outcomes
            if text is texts[-1]:
                yield arm, so_far[arm]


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
    for (pool, paging), sharing in itertools.groupby(arms, key=lambda arm: (arm.pool, arm.paging)):
        if pool is None:
            continue
        with shared_prefill(model, text.ids, pool, arms[0].kv, longest(text), **paging) as context_with:
            for arm in sharing:
                note(f"  pool {pool:,}, {arm.policy}" + ", exact" * arm.exact)
                context = context_with(policies[arm.policy].make())
                yield arm, ask_all(context, text) + read_passages(context, text, reference)[0]
