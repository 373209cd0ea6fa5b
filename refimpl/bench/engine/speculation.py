"""Time speculative decoding beside plain decoding, or with --verify, one verifying pass beside one plain step."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from refimpl.bench.facts import story
from refimpl.bench.tools.machine import processor
from refimpl.context import Context
from refimpl.decoding.speculation.proposers.load import load_proposer
from refimpl.decoding.speculation.speculator import MOST_NODES
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.decoding.speculation.verifier import Verifier
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.prefix_cache import PrefixCache
from refimpl.prompts import opening, user_turn
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PARAGRAPHS = 7  # of the story: enough to overflow the default pool
VERIFIED = 16
TURN = 32  # tokens that an arm decodes before the next has its turn


@dataclass
class Arm:
    task: str
    name: str
    tokens_per_second: float
    rounds: int
    tokens_per_round: float | None
    acceptance: float | None
    same_text: bool  # as plain decoding with the pool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, metavar="MODEL", help="default: %(default)s")
    add("--speculate", default="ngram", metavar="PROPOSER", help="default: %(default)s")
    add("--tree", type=int, metavar="BUDGET", help="verify trees, not chains")
    add("--pool", type=int, default=512, help="slots (default: %(default)s)")
    add("--new-tokens", type=int, default=128, help="how many each arm decodes (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    add("--kv", help="the KV format (default: the device's)")
    add("--verify", action="store_true", help=f"time a pass over {VERIFIED} tokens, and any --tree, on random weights")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    whole_number("--new-tokens", args.new_tokens, least=1)
    tree = _binary_tree(args.tree) if args.verify and args.tree is not None else None
    model = load_model(args.model, args.device, random_weights=args.verify)
    place = processor() if args.device == "cpu" else model.device.description
    if args.verify:
        figures = _time_one_pass(Context(model, args.pool, "lru", args.kv), TokenTree.chain([3] * VERIFIED))
        if tree:
            of_tree = _time_one_pass(Context(model, args.pool, "lru", args.kv), tree)
            figures |= {f"tree: {name}": value for name, value in of_tree.items()}
        lines = [f"{name}: {value:.3f}" for name, value in figures.items()]
        heading = f"{args.model}, random weights, pool {args.pool}, on {place}"
        print(json.dumps({"device": place, **figures}) if args.json else "\n".join([heading, *lines]))
        return

    with tempfile.TemporaryDirectory() as folder:
        arms = [arm for task in ("editing", "novel") for arm in _race(model, args, task, PrefixCache(Path(folder)))]
    if args.json:
        print(json.dumps({"device": place, "arms": [asdict(arm) for arm in arms]}))
        return
    plain = {arm.task: arm.tokens_per_second for arm in arms if arm.name == "plain"}
    rows = [
        [f"{arm.task}: {arm.name}", f"{arm.tokens_per_second:.2f}", f"{arm.tokens_per_second / plain[arm.task]:.2f}",
         str(arm.rounds), *([f"{arm.tokens_per_round:.2f}", f"{arm.acceptance:.0%}"] if arm.rounds else ["", ""]),
         "yes" if arm.same_text else "no"]
        for arm in arms
    ]  # fmt: skip
    print(f"{args.model} with {args.speculate}, pool {args.pool}, {args.new_tokens} tokens an arm, on {place}")
    print(table(["", "tokens/s", "ratio", "rounds", "tokens a round", "accepted", "plain's text"], rows))


def _race(model: Model, args: argparse.Namespace, task: str, cache: PrefixCache) -> Iterator[Arm]:
    """The arms take turns, so that a change in the machine's load falls on all of them alike."""
    if model.tokenizer is None:
        raise KVFlashError(f"{args.model} has no tokenizer.json, and this benchmark reads text")
    paragraphs = story()[: PARAGRAPHS + 2]
    document, passage = "\n\n".join(paragraphs[:PARAGRAPHS]), " ".join(paragraphs[PARAGRAPHS:])
    question = {
        "editing": f"Copy out this next passage exactly, but change the name Tilda to Maren.\n\n{passage}",
        "novel": "Now write a long poem of your own about a volcano. Use nothing from the story.",
    }[task]
    ids = model.tokenizer.encode_chat([user_turn(document, question)])
    speculating = {"proposer": load_proposer(args.speculate, model), "tree": args.tree}
    max_ctx = min(model.max_ctx, 2 * (len(model.tokenizer.encode(document)) + 512))
    settings = {"policy": "scan", "kv": args.kv, "max_ctx": max_ctx}
    contexts = {
        "plain": Context(model, args.pool, **settings),
        "gate on": Context(model, args.pool, **settings, **speculating),
        "gate off": Context(model, args.pool, **settings, **speculating, gate=None),
        "gate off, full cache": Context(model, None, **settings, **speculating, gate=None),
    }
    for name, context in contexts.items():
        note(f"{task}: reading the prompt for {name}")
        cache.prefill(context, ids, document_end=len(opening(model.tokenizer, [], document)))
        context.feed(ids[len(context) :], lookahead=True)
    if not contexts["plain"].stats.host_bytes:
        raise KVFlashError(f"the prompt of {len(ids):,} tokens fits a pool of {args.pool}; lower --pool so it evicts")

    seconds = dict.fromkeys(contexts, 0.0)
    runs = {name: context.generate(args.new_tokens, stop=[]) for name, context in contexts.items()}
    for done in range(0, args.new_tokens, TURN):
        note(f"{task}: {done} of {args.new_tokens} tokens")
        for name, tokens in runs.items():
            started = time.perf_counter()
            list(itertools.islice(tokens, TURN))
            seconds[name] += time.perf_counter() - started
    for name, context in contexts.items():
        stats, speed = context.stats, (len(context) - len(ids)) / seconds[name]
        same = context.tokens == contexts["plain"].tokens
        yield Arm(task, name, speed, stats.rounds, stats.tokens_per_round, stats.acceptance, same)


def _binary_tree(guesses: int) -> TokenTree:
    """A first child is the token 3, like every guess of the chain."""
    if not 1 <= guesses <= MOST_NODES:
        raise KVFlashError(f"--tree must be from 1 to {MOST_NODES}, not {guesses}")
    nodes = range(1 + guesses)
    return TokenTree([4 - node % 2 for node in nodes], [(node - 1) // 2 for node in nodes])


def _time_one_pass(context: Context, tree: TokenTree) -> dict[str, float]:
    """Medians, in milliseconds, with a full pool. A round here accepts only some guesses, so it has to roll back."""
    sequence, device, chunk = context.sequence, context.model.device, context.settings.chunk
    context.feed([1] * ((context.settings.pool or 0) + chunk))
    nodes = len(tree.tokens)
    verifier = Verifier(sequence, tree_nodes=1 if tree.is_chain else nodes)
    rounds: list[tuple[float, float, float]] = []

    def clock() -> float:
        device.synchronize()
        return 1000 * time.perf_counter()

    for _ in range(15):
        if chunk - len(context) % chunk <= VERIFIED:
            context.feed([1] * (chunk - len(context) % chunk))
        started = clock()
        sequence.run([2])
        stepped = clock()
        verifier.verify(tree)
        verified = clock()
        for token in [3] * (VERIFIED // 2):
            verifier.accept(token)
        verifier.drop_guesses()
        rounds.append((stepped - started, verified - stepped, clock() - stepped))
    step, verifying, whole = map(statistics.median, zip(*rounds, strict=True))
    times = {"plain step ms": step, f"verifying {nodes} ms": verifying, "whole round ms": whole}
    return times | {"verifying / step": verifying / step, "round / step": whole / step}
