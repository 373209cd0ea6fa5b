"""Answer one prompt."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict

from refimpl.cli.engine import Engine, note_if_cut_off, paging_summary
from refimpl.cli.flags import add_engine_arguments, sampling
from refimpl.context import Context
from refimpl.conversation import user_turn
from refimpl.display import note, progress_bar
from refimpl.errors import KVFlashError
from refimpl.models.tokenizer import shared_length
from refimpl.text_files import checked_text, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", help="the prompt, or the question that follows the file")
    add("--prompt-file", metavar="FILE", help="a UTF-8 or UTF-16 text file; - is standard input")
    add("--raw", action="store_true", help="use no chat template, and obey special tokens as spelled")
    add("--json", action="store_true", help="print the answer and the figures as one JSON object")
    add("--compress", type=float, metavar="RATIO", help="keep only this share of the prompt, as --drafter judges it")
    add_engine_arguments(parser)


def run(args: argparse.Namespace, watch: Callable[[Context], object] | None = None) -> None:
    document, question = _prompt(args)
    options, engine = sampling(args), Engine(args)
    ids = _encode(engine, document, question)
    given, document_end = len(ids), None
    if args.compress is not None:
        ids = engine.compress(ids)
    elif document and question:
        document_end = shared_length(ids, _encode(engine, document, "\N{SECTION SIGN}"))
    context = engine.open_context(len(ids), watch)

    started = time.perf_counter()
    with progress_bar("reading", len(ids)) as progress:
        cache = engine.prefix_cache
        cached = cache.prefill(context, ids, document_end, progress=progress) if cache else 0
        context.feed(ids[len(context) :], lookahead=True, progress=progress)
    prefilled = time.perf_counter()
    pieces = []
    for piece in engine.tokenizer.stream(t for t in context.generate(**options) if t not in context.model.stop_ids):
        pieces.append(piece)
        if not args.json:
            print(piece, end="", flush=True)
    reading, writing = prefilled - started, time.perf_counter() - prefilled

    seed = options["seed"] if args.temperature else None
    if args.json:
        prompt = {"prompt_tokens": len(ids), "cached_tokens": cached, "dropped_tokens": given - len(ids)}
        answer = {"text": "".join(pieces), "tokens": context.tokens[len(ids) :], "seed": seed}
        print(json.dumps(answer | prompt | _figures(context) | {"prefill_seconds": reading, "decode_seconds": writing}))
    else:
        print(flush=True)
    written = len(context) - len(ids)
    note(
        f"read {len(ids):,} tokens{f' ({cached:,} from the cache)' if cached else ''} in {reading:.1f} s, wrote "
        f"{written:,} at {written / writing:.1f} tokens/s; {paging_summary(context.stats)}"
        + ("" if seed is None else f"; seed {seed}")
    )
    note_if_cut_off(context)


def _prompt(args: argparse.Namespace) -> tuple[str, str]:
    """The document and the question. A file with no --prompt is itself the question."""
    if args.raw and (args.system or args.pin_system):
        raise KVFlashError("--raw uses no chat template, so it has no system prompt; use --pin START:STOP")
    question = checked_text(args.prompt or "", "--prompt")
    document = "" if args.prompt_file is None else read_text(args.prompt_file)
    if args.prompt_file is not None and not document.strip():
        raise KVFlashError(f"the prompt file {args.prompt_file} is empty")
    if not (document + question).strip():
        raise KVFlashError("the prompt is empty; give text with --prompt or --prompt-file")
    return (document, question) if question else ("", document)


def _encode(engine: Engine, document: str, question: str) -> list[int]:
    turn = user_turn(document, question)
    if engine.args.raw:
        return engine.tokenizer.encode_raw(turn["content"])
    return engine.tokenizer.encode_chat([*engine.system, turn])


def _figures(context: Context) -> dict[str, object]:
    stats = context.stats
    return {
        "stop_reason": context.stop_reason,
        "device": context.model.device.name,
        "pool": context.settings.pool,
        "policy": context.policy_name,
        "kv": context.settings.kv,
        "resident_chunks": context.resident_chunks(),
        **asdict(stats),
        "tokens_per_round": stats.tokens_per_round,
        "acceptance": stats.acceptance,
    }
