"""Time prefill and decoding on the CPU, beside transformers in float32."""

import argparse
import importlib.util
import json
import time
import warnings
from dataclasses import asdict, dataclass

import numpy as np

from refimpl.bench.engine.parity import as_transformers_takes_it, load_in_float32
from refimpl.bench.tools.machine import in_new_process, peak_memory, processor
from refimpl.checkpoints.gguf.files import is_gguf
from refimpl.checkpoints.hub import SMOLLM
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.support.display import note, table
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes


@dataclass
class Timing:
    prefill: float  # tokens per second
    decode: float
    peak_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=SMOLLM, metavar="MODEL", help="default: %(default)s")
    add_run_arguments(parser)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=7680, help="the prompt's length (default: %(default)s)")
    parser.add_argument("--new-tokens", type=int, default=256, help="how many to decode (default: %(default)s)")
    parser.add_argument("--pool", type=int, default=768, help="slots (default: %(default)s)")
    parser.add_argument("--policy", default="scan", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    whole_number("--tokens", args.tokens, least=1)
    whole_number("--new-tokens", args.new_tokens, least=1)
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise KVFlashError("this benchmark times transformers too; install the `peers` extra")
    as_transformers_takes_it(args.model)  # it may refuse
    note("timing kvflash")
    ours, ids, figures = in_new_process(time_kvflash, args, True if is_gguf(args.model) else None)
    note("timing transformers")
    theirs, weight_bytes = in_new_process(_time_transformers, args, ids)
    figures["weight_bytes"] = weight_bytes
    if args.json:
        print(json.dumps({"cpu": processor(), "kvflash": asdict(ours) | figures, "transformers": asdict(theirs)}))
        return

    print(f"{args.model}, {args.tokens:,} random tokens then {args.new_tokens} decoded, float32, on {processor()}")
    arms = {f"kvflash, pool {args.pool}, {args.policy}": ours, "transformers, full cache": theirs}
    rows = [[name, f"{t.prefill:.1f}", f"{t.decode:.2f}", format_bytes(t.peak_bytes)] for name, t in arms.items()]
    ratios = ["ratio", f"{ours.prefill / theirs.prefill:.2f}", f"{ours.decode / theirs.decode:.2f}", ""]
    print(table(["", "prefill tokens/s", "decode tokens/s", "peak memory"], [*rows, ratios]))
    print(
        f"kvflash spent {figures['rescoring_share']:.1%} of its decoding time on rescoring. Its peak is the weights "
        f"({format_bytes(weight_bytes)}), the host store ({format_bytes(figures['host_bytes'])}) and "
        f"{format_bytes(ours.peak_bytes - weight_bytes - figures['host_bytes'])} more."
    )


def time_kvflash(args: argparse.Namespace, widen: bool | None) -> tuple[Timing, list[int], dict[str, float]]:
    model = load_model(args.model, widen=widen)
    ids = np.random.default_rng(0).integers(model.vocab_size, size=args.tokens).tolist()
    context = Context(model, args.pool, args.policy, max_ctx=args.tokens + args.new_tokens)
    context.feed(ids[:8])  # so that no kernel is compiled, and no file read, on the clock
    context.reset()
    context.feed(ids[:1])
    context.reset()
    started = time.perf_counter()
    context.feed(ids, lookahead=True)
    prefilled, lookahead_seconds = time.perf_counter(), context.stats.rescoring_seconds
    written = sum(1 for _ in context.generate(args.new_tokens, stop=[]))
    decoding, stats = time.perf_counter() - prefilled, context.stats
    timing = Timing(len(ids) / (prefilled - started), written / decoding, peak_memory())
    share = (stats.rescoring_seconds - lookahead_seconds) / decoding
    return timing, ids, {"host_bytes": stats.host_bytes, "rescoring_share": share}


def _time_transformers(args: argparse.Namespace, ids: list[int]) -> tuple[Timing, int]:
    import torch
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    model = load_in_float32(args.model)
    with torch.inference_mode():
        started = time.perf_counter()
        step = model(torch.tensor([ids]), logits_to_keep=1)
        prefilled = time.perf_counter()
        for _ in range(args.new_tokens):
            step = model(step.logits.argmax(-1), past_key_values=step.past_key_values)
        decoding = time.perf_counter() - prefilled
    timing = Timing(len(ids) / (prefilled - started), args.new_tokens / decoding, peak_memory())
    return timing, 4 * model.num_parameters()
