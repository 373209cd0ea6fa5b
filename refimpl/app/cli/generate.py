"""Answer one prompt."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from refimpl.app.cli.answering import note_if_cut_off, print_pieces, sampling, sampling_notes
from refimpl.app.cli.banners import banner, out_of_sight, paging_summary
from refimpl.app.cli.flags import add_answering_arguments, add_compression_arguments, add_engine_arguments, start_engine
from refimpl.app.serving.engine import Engine
from refimpl.app.serving.events import Reasoning, Text
from refimpl.app.serving.reply import Reply
from refimpl.context import Context
from refimpl.prompts import split_question, user_turn
from refimpl.support.display import note, progress_bar
from refimpl.support.errors import KVFlashError
from refimpl.support.text_files import checked_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", help="the prompt, or the question that follows the file")
    add("--prompt-file", metavar="FILE", help="a text file; - is standard input")
    add("--raw", action="store_true", help="use no chat template, and obey special tokens as spelled")
    add("--json", action="store_true", help="print the answer and the figures as one JSON object")
    add_engine_arguments(parser)
    add_answering_arguments(parser)
    add_compression_arguments(parser)


def run(args: argparse.Namespace, watch: Callable[[Context], object] | None = None) -> None:
    _check_flags(args)
    sampling(args, {})  # a bad flag is refused before anything loads
    engine = start_engine(args)
    with engine.saving_profile():
        _answer(args, engine, watch)


def _answer(args: argparse.Namespace, engine: Engine, watch: Callable[[Context], object] | None) -> None:
    document, question = _prompt(args, engine)
    given = _encode(engine, args.raw, document, question)
    ids, shared = engine.compressed(given, engine.instructions), []
    if dropped := len(given) - len(ids):
        engine.notes.append(
            f"compression dropped {dropped:,} of {len(given):,} tokens ({dropped / len(given):.0%}) for good"
        )
    else:  # other prompts may share the system prompt, and the document
        beginnings = [""] * bool(args.system) + [document] * bool(document)
        shared = [split_question(ids, partial(_encode, engine, args.raw, part)) for part in beginnings]
    asked: bool | int = len(ids) - shared[-1] if shared else True
    context = engine.open_context(len(ids), watch, asked)
    options = sampling(args, context.model.generation)
    note(*banner(context, *engine.notes, *sampling_notes(args, context.model)))

    with progress_bar("reading", len(ids)) as progress:
        started, cache = time.perf_counter(), engine.prefix_cache
        cached = cache.prefill(context, ids, shared, lookahead=asked, progress=progress) if cache else 0
        context.feed(ids[len(context) :], asked, progress=progress)
    prefilled, reply = time.perf_counter(), Reply(context, options, engine.stops(args.stop), raw=args.raw)
    pieces = list(reply) if args.json else []
    if not args.json:
        print_pieces(reply)
    reading, writing = prefilled - started, time.perf_counter() - prefilled

    seed = options["seed"] if options["temperature"] else None
    if args.json:
        text, reasoning = ("".join(p for p in pieces if isinstance(p, kind)) for kind in (Text, Reasoning))
        answer = {
            "text": text,
            "reasoning": reasoning,
            "tokens": reply.tokens,
            "seed": seed,
            "stop_reason": reply.ending,
        }
        prompt = {"prompt_tokens": len(ids), "cached_tokens": cached, "dropped_tokens": dropped}
        print(json.dumps(answer | prompt | _figures(context) | {"prefill_seconds": reading, "decode_seconds": writing}))
    note_if_cut_off(reply, context.settings.max_ctx)
    note(
        f"read {len(ids):,} tokens{f' ({cached:,} from the cache)' if cached else ''} in {reading:.1f} s, wrote "
        f"{len(reply.tokens):,} at {len(reply.tokens) / writing:.1f} tokens/s; {paging_summary(context.stats)}"
        + ("" if seed is None else f"; seed {seed}")
        + out_of_sight(context)
    )


def _check_flags(args: argparse.Namespace) -> None:
    if args.raw and (args.system or args.pin_system):
        raise KVFlashError("--raw uses no chat template, so it has no system prompt; use --pin START:STOP")
    if args.raw and args.think is not None:
        raise KVFlashError("--raw uses no chat template, so it cannot go with --think or --no-think")
    if args.prompt_file is None and not checked_text(args.prompt or "", "--prompt").strip():
        raise KVFlashError("the prompt is empty; give text with --prompt or --prompt-file")


def _prompt(args: argparse.Namespace, engine: Engine) -> tuple[str, str]:
    """The document and the question. A file with no --prompt is itself the question."""
    question = checked_text(args.prompt or "", "--prompt")
    document = "" if args.prompt_file is None else engine.read_document(args.prompt_file)
    if args.prompt_file is not None and not document.strip():
        raise KVFlashError(f"the prompt file {args.prompt_file} is empty")
    return (document, question) if question else ("", document)


def _encode(engine: Engine, raw: bool, document: str, question: str) -> list[int]:
    turn = user_turn(document, question)
    if raw:
        return engine.tokenizer.encode_raw(turn["content"])
    return engine.tokenizer.encode_chat([*engine.system, turn], **engine.variables)


def _figures(context: Context) -> dict[str, object]:
    stats = context.stats
    return {
        "device": context.model.device.name,
        "pool": context.settings.pool,
        "policy": context.policy_name,
        "kv": context.settings.kv,
        "exact": context.settings.exact,
        "resident_chunks": context.resident_chunks(),
        **asdict(stats),
        "tokens_per_round": stats.tokens_per_round,
        "acceptance": stats.acceptance,
    }
