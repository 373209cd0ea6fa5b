"""Answer six tasks on a long text in exact mode: tokens a pass, speed, and agreement with the full cache."""

import argparse
import json
import random
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from refimpl.bench.tools.timing import seconds
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.context import Context
from refimpl.decoding.sampling import Sampler
from refimpl.decoding.speculation.proposers.load import load_proposer
from refimpl.models.load import load_model
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.text_files import read_text

GATES = ["north", "south", "east", "west", "river", "garden", "tower", "harbour"]
GREEDY: dict[str, Any] = {"temperature": 0.0}
SAMPLED: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "seed": 0}


class Task(NamedTuple):
    document: str  # "prose", with a code for each gate hidden in it, or "source"
    question: str
    first: bool = False  # the question comes before the document
    thinking: bool = False
    sampling: dict[str, Any] = GREEDY


TASKS = {
    "summary": Task("prose", "Summarise each story in this text, in order, with the names of its people."),
    "sampled summary": Task("prose", "Retell the first story in detail, for a child.", sampling=SAMPLED),
    "scattered list": Task("prose", "List every gate in the text with its code, and say what happens around each."),
    "question first": Task("prose", "Read this text. Then give the code of each gate, and describe the plot.", True),
    "code": Task("source", "Write a Python example that uses the class Context above, and explain each call."),
    "thinking": Task("prose", "Which person in this text is the cleverest, and why?", thinking=True, sampling=SAMPLED),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="with a chat template, and trained for this length")
    add("--filler", required=True, metavar="FILE", help="a long text in prose")
    add("--length", type=int, default=60_000, help="of each document, in tokens (default: %(default)s)")
    add("--pool", type=int, default=4096, help="slots (default: %(default)s)")
    add("--new-tokens", type=int, default=256, help="the longest answer (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cuda", help="default: %(default)s")
    add("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    length, count = whole_number("--length", args.length, 1), whole_number("--new-tokens", args.new_tokens, 1)
    filler, model = read_text(args.filler), load_model(args.model, args.device, precise=False)
    if (tokenizer := model.tokenizer) is None:
        raise KVFlashError(f"{model.name} has no tokenizer")
    documents, max_ctx = _documents(tokenizer, filler, length), min(length + count + 1024, model.max_ctx)
    full = Context(model, None, max_ctx=max_ctx)
    exact = Context(model, args.pool, max_ctx=max_ctx, proposer=load_proposer("pool", model))
    note("compiling the kernels")
    _answer(full, exact, tokenizer.encode(documents["prose"])[: 4 * args.pool], count // 4 + 1, SAMPLED)
    results = {}
    for name, task in TASKS.items():
        note(name)
        parts = [task.question, documents[task.document]][:: 1 if task.first else -1]
        ids = tokenizer.encode_chat([{"role": "user", "content": "\n\n".join(parts)}], enable_thinking=task.thinking)
        results[name] = _answer(full, exact, ids, count, task.sampling)
    figures = {"device": model.device.description, "tasks": results}
    print(json.dumps(figures) if args.json else _report(results, f"{model.name} on {model.device.description}"))


def _documents(tokenizer: Tokenizer, filler: str, length: int) -> dict[str, str]:
    package = resources.files("refimpl")
    files = [package / "context.py", package / "sequence.py"]
    for folder in ("paging", "cache", "policies", "ops", "models", "checkpoints"):
        files += sorted((each for each in (package / folder).iterdir() if each.name.endswith(".py")), key=str)
    texts = {"prose": filler, "source": "\n\n".join(file.read_text("utf-8") for file in files)}
    ids = {name: tokenizer.encode(text)[:length] for name, text in texts.items()}
    if (shortest := min(map(len, ids.values()))) < length:
        raise KVFlashError(f"there is text for a --length of only {shortest:,} tokens")
    lines, rng = tokenizer.decode(ids["prose"]).split("\n"), random.Random(0)
    for place, gate in enumerate(GATES, start=1):
        lines.insert(place * len(lines) // (len(GATES) + 1), f"The code of the {gate} gate is {rng.randrange(10**6)}.")
    return {"prose": "\n".join(lines), "source": tokenizer.decode(ids["source"])}


def _answer(full: Context, exact: Context, ids: list[int], count: int, sampling: dict[str, Any]) -> dict[str, Any]:
    """The full cache then reads the exact answer. Where it would have written another token, the gap is noted."""
    for context in (full, exact):
        context.reset()
        context.feed(ids, lookahead=32)
    tokens: list[int] = []
    exact_seconds = seconds(exact, lambda: tokens.extend(exact.generate(count, **sampling)))

    mark, logits, sampler = full.mark(), full.logits, Sampler(**sampling)
    rows = [logits, *full.feed(tokens, all_logits=True)[:-1]]
    gaps = [_gap(sampler, row, len(ids) + at, token) for at, (row, token) in enumerate(zip(rows, tokens, strict=True))]
    full.rewind(mark)
    full_seconds = seconds(full, lambda: list(full.generate(len(tokens), stop=[], **sampling)))
    counts = {"tokens": len(tokens), "passes": len(tokens) - exact.stats.accepted}
    agreement = {"other_tokens": sum(gap > 0 for gap in gaps), "largest_gap": max(gaps)}
    return counts | agreement | {"seconds": exact_seconds, "full_seconds": full_seconds}


def _gap(sampler: Sampler, logits: Any, position: int, token: int) -> float:
    """By how much the sampler's score for this token falls short of the best. Top-p is left out of the scores."""
    if sampler.choose(logits, position) == token:
        return 0.0
    scores = Sampler(sampler.temperature, seed=sampler.seed).scores(logits, position)
    return max(abs(float(scores[sampler.choose(logits, position)] - scores[token])), float(np.finfo(np.float32).tiny))


def _report(results: dict[str, dict[str, Any]], heading: str) -> str:
    total = {
        key: (max if key == "largest_gap" else sum)(each[key] for each in results.values()) for key in results["code"]
    }
    rows = [
        [
            name,
            f"{each['tokens']:,}",
            *(f"{each['tokens'] / each[key]:.1f}" for key in ("passes", "seconds", "full_seconds")),
            str(each["other_tokens"]),
            f"{each['largest_gap']:.3f}",
        ]
        for name, each in (results | {"all": total}).items()
    ]
    header = ["task", "tokens", "a pass", "a second", "full cache, a second", "other tokens", "largest gap"]
    return f"{heading}\n{table(header, rows)}"
