"""Hide a fact in a story, and ask for it with the full cache, and from a small pool with and without a policy."""

import argparse
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from refimpl.app.cli.arguments import natural
from refimpl.app.cli.flags import add_device_argument, add_precise_argument
from refimpl.app.serving.engine import choose_device, tokenizer_of
from refimpl.app.serving.rehearsal import rehearse
from refimpl.bench.facts import Fact, draw_facts, story
from refimpl.checkpoints.hub import SMOLLM
from refimpl.checkpoints.tokenizer import Tokenizer, shared_length
from refimpl.context import Context
from refimpl.course import village
from refimpl.models.load import load_model
from refimpl.sequence import settings_for
from refimpl.support.display import note, progress_bar, residency_map
from refimpl.support.memory import format_bytes

ANSWER_TOKENS = 16


class Puzzle(NamedTuple):
    """A prompt with one fact hidden in it, and a pool that is too small for that prompt."""

    ids: list[int]
    answer_at: int
    sentence: str
    question: str
    opening: str  # of the reply, if the prompt ends with it
    is_answered_by: Callable[[str], bool]
    pool: int
    chunk: int
    lookahead: bool | int = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=natural, default=0, help="chooses the fact and its place (default: 0)")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", default=SMOLLM, help="a folder or a Hugging Face id (default: %(default)s)")
    models.add_argument(
        "--tiny", nargs="?", const="qwen", choices=village.NAMES, help="use a tiny trained model, with no download"
    )
    add_device_argument(parser)
    add_precise_argument(parser)


def run(args: argparse.Namespace) -> None:
    device, notes = choose_device(args.device)
    source = village.folder_of(args.tiny) if args.tiny else args.model
    tokenizer, model = tokenizer_of(str(source)), load_model(source, device.name, precise=args.precise)
    note(f"{model.name} on {device.description}", *(f"  {line}" for line in notes))

    puzzle = (_in_the_village if args.tiny else _in_prose)(tokenizer, args.seed)
    pool, chunk, length = puzzle.pool, puzzle.chunk, len(puzzle.ids)
    print(f"Hidden at token {puzzle.answer_at:,} of a {length:,}-token story:  {puzzle.sentence}")
    print(f"Asked at the end:  {puzzle.question}")
    print(
        f"Each mark is a {chunk}-token chunk:  # resident  . on the host  F the fact, resident  f the fact, on the host"
    )
    rehearse(model, settings_for(model, pool, None, None, chunk=chunk), length)
    for label, size, policy in [
        ("full cache", None, None),
        (f"pool {pool}, exact (the default)", pool, None),
        (f"pool {pool}, policy lru", pool, "lru"),
        (f"pool {pool}, policy scan", pool, "scan"),
    ]:
        if policy == "lru":
            print("\nA policy reads the pool alone. That is quicker, and what it leaves on the host is out of sight.")
        _ask(Context(model, size, policy, max_ctx=length + ANSWER_TOKENS, chunk=chunk), tokenizer, label, puzzle)


def _in_prose(tokenizer: Tokenizer, seed: int) -> Puzzle:
    rng, paragraphs = random.Random(seed), story()
    (fact,) = draw_facts(rng)
    place = rng.randrange(2, len(paragraphs) // 3)

    def prompt_with(planted: Fact) -> list[int]:
        return fact.prompt(tokenizer, "\n\n".join([*paragraphs[:place], planted.sentence, *paragraphs[place:]]))

    ids = prompt_with(fact)
    answer_at = shared_length(ids, prompt_with(fact._replace(answer="?")))
    return Puzzle(ids, answer_at, fact.sentence, fact.question, fact.opening, fact.found_in, pool=768, chunk=64)


def _in_the_village(tokenizer: Tokenizer, seed: int) -> Puzzle:
    riddle = village.riddle(seed)
    ids, told = tokenizer.encode(riddle.prompt), (riddle.position, riddle.answer, riddle.question, riddle.opening)
    return Puzzle(ids, *told, riddle.is_answered_by, pool=160, chunk=16, lookahead=riddle.question_length)


def _ask(context: Context, tokenizer: Tokenizer, label: str, puzzle: Puzzle) -> None:
    ids, marked = puzzle.ids, [puzzle.answer_at // puzzle.chunk]
    started = time.perf_counter()
    with progress_bar(label, len(ids)) as progress:
        context.feed(ids, lookahead=puzzle.lookahead, progress=progress)
    prefilled = time.perf_counter()
    chunks = residency_map(context.settings.chunks_in(len(ids)), context.resident_chunks(), marked)
    tokens = list(context.generate(ANSWER_TOKENS))
    decoding = time.perf_counter() - prefilled

    reply = tokenizer.decode(tokens)
    print(f"\n{label}: {'FOUND' if puzzle.is_answered_by(reply) else 'MISSED'}")
    print(f"  {puzzle.opening} {' '.join(reply.split())}")
    print(f"  {chunks}")
    print(
        f"  {format_bytes(context.stats.resident_bytes)} of KV resident; read at "
        f"{len(ids) / (prefilled - started):,.0f} tokens/s, wrote at {len(tokens) / decoding:,.1f} tokens/s",
        flush=True,
    )
