"""Time the first token of a second question about a document, cold and from the prefix cache."""

import argparse
import itertools
import json
import tempfile
import time
from dataclasses import asdict, dataclass

from refimpl.bench.facts import story
from refimpl.bench.tools.machine import in_new_process, peak_memory, processor
from refimpl.checkpoints.hub import SMOLLM
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.prefix_cache import PrefixCache
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes

QUESTIONS = ["\n\nQuestion: Who brought the flour up the hill?\nAnswer:", "\n\nQuestion: What did Pim do?\nAnswer:"]


@dataclass
class FirstToken:
    seconds: float
    cached_tokens: int
    peak_bytes: int
    host_bytes: int
    logits: bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=SMOLLM, metavar="MODEL", help="default: %(default)s")
    add("--tokens", type=int, nargs="+", default=[7000], help="the document's length, or several (default: 7000)")
    add("--pool", type=int, default=768, help="slots (default: %(default)s)")
    add("--policy", default="scan", help="default: %(default)s")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    add("--max-ctx", type=int, help="default: the model's limit")
    add("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    results = []
    for length in [whole_number("--tokens", length, least=1) for length in args.tokens]:
        with tempfile.TemporaryDirectory() as folder:
            note(f"{length:,} tokens: the first question, which fills the cache")
            in_new_process(_first_token, args, length, QUESTIONS[0], folder)
            note(f"{length:,} tokens: the second question, from the cache and then cold")
            warm = in_new_process(_first_token, args, length, QUESTIONS[1], folder)
        cold = in_new_process(_first_token, args, length, QUESTIONS[1], None)
        if warm.logits != cold.logits:
            raise RuntimeError("the cached run's logits differ from the cold run's")
        results.append((length, cold, warm))

    if args.json:
        runs = [{"tokens": length, "cold": _figures(cold), "warm": _figures(warm)} for length, cold, warm in results]
        print(json.dumps({"cpu": processor(), "device": args.device, "runs": runs}))
        return
    print(f"{args.model}, pool {args.pool}, {args.policy}, {args.device} ({processor()}); model loading is not timed")
    rows = [
        [f"{length:,}", f"{cold.seconds:.2f}", f"{warm.seconds:.3f}", f"{cold.seconds / warm.seconds:.1f}",
         f"{warm.cached_tokens:,}", *map(format_bytes, (warm.host_bytes, cold.peak_bytes, warm.peak_bytes))]
        for length, cold, warm in results
    ]  # fmt: skip
    print(table(["tokens", "cold s", "cached s", "ratio", "reused", "host store", "cold peak", "cached peak"], rows))
    print("The cached and the cold runs gave the same logit bits.")


def _figures(result: FirstToken) -> dict[str, object]:
    return {name: value for name, value in asdict(result).items() if name != "logits"}


def _first_token(args: argparse.Namespace, length: int, question: str, folder: str | None) -> FirstToken:
    model = load_model(args.model, args.device)
    if model.tokenizer is None:
        raise KVFlashError(f"{args.model} has no tokenizer.json, and this benchmark reads text")
    document = list(itertools.islice(itertools.cycle(model.tokenizer.encode("\n\n".join(story()))), length))
    ids = document + model.tokenizer.encode(question)

    started = time.perf_counter()
    context = Context(model, args.pool, args.policy, max_ctx=args.max_ctx)
    cached = PrefixCache(folder).prefill(context, ids, document_end=length) if folder else 0
    logits = context.feed(ids[len(context) :], lookahead=True)
    next(context.generate(1), None)
    return FirstToken(time.perf_counter() - started, cached, peak_memory(), context.stats.host_bytes, logits.tobytes())
