"""Answer one prompt."""

import argparse
import json
import time
from dataclasses import asdict

from refimpl.cli.engine import Engine, add_pool_arguments, add_sampling_arguments, sampling
from refimpl.context import Context
from refimpl.display import note, progress_bar
from refimpl.errors import KVFlashError
from refimpl.memory import format_bytes
from refimpl.text_files import checked_text, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", help="the prompt, or the question that follows the file")
    parser.add_argument("--prompt-file", metavar="FILE", help="a UTF-8 or UTF-16 text file; - is standard input")
    parser.add_argument("--raw", action="store_true", help="use no chat template, and obey special tokens as spelled")
    parser.add_argument("--json", action="store_true", help="print the answer and the figures as one JSON object")
    add_pool_arguments(parser)
    add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> None:
    text, options = _prompt(args), sampling(args)
    engine = Engine(args)
    tokenizer = engine.tokenizer
    ids = tokenizer.encode_raw(text) if args.raw else tokenizer.encode_chat([{"role": "user", "content": text}])
    context = engine.open_context(len(ids))

    started = time.perf_counter()
    with progress_bar("reading", len(ids)) as progress:
        context.feed(ids, lookahead=True, progress=progress)
    prefilled = time.perf_counter()
    pieces = []
    for piece in tokenizer.stream(token for token in context.generate(**options) if token not in engine.model.stop_ids):
        pieces.append(piece)
        if not args.json:
            print(piece, end="", flush=True)
    seconds = {"prefill_seconds": prefilled - started, "decode_seconds": time.perf_counter() - prefilled}

    if args.json:
        print(json.dumps({"text": "".join(pieces), **_figures(context, len(ids)), **seconds, "seed": options["seed"]}))
    else:
        print(flush=True)
    note(_summary(context, len(ids), **seconds) + (f"; seed {options['seed']}" if args.temperature else ""))
    if context.stop_reason == "max_ctx":
        note(f"the answer was cut off: the text reached max-ctx, {context.settings.max_ctx:,} tokens")


def _prompt(args: argparse.Namespace) -> str:
    parts = [] if args.prompt_file is None else [read_text(args.prompt_file)]
    if args.prompt:
        parts = [part.rstrip("\n") for part in parts if part.strip()] + [checked_text(args.prompt, "--prompt")]
    if not any(part.strip() for part in parts):
        raise KVFlashError("the prompt is empty; give text with --prompt or --prompt-file")
    return "\n\n".join(parts)


def _figures(context: Context, prompt_tokens: int) -> dict[str, object]:
    return {
        "tokens": context.tokens[prompt_tokens:],
        "prompt_tokens": prompt_tokens,
        "stop_reason": context.stop_reason,
        "device": context.model.device.name,
        "pool": context.settings.pool,
        "policy": context.policy_name,
        "kv": context.settings.kv,
        "resident_chunks": context.resident_chunks(),
        **asdict(context.stats),
    }


def _summary(context: Context, prompt_tokens: int, prefill_seconds: float, decode_seconds: float) -> str:
    written, stats = len(context) - prompt_tokens, context.stats
    return (
        f"read {prompt_tokens:,} tokens in {prefill_seconds:.1f} s, wrote {written:,} at "
        f"{written / decode_seconds:.1f} tokens/s; {stats.page_outs} chunks paged out and {stats.page_ins} in, "
        f"{format_bytes(stats.host_bytes)} on the host"
    )
