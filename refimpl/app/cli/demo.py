"""Hide a fact in a story, and ask for it with the full cache, and from a small pool with and without a policy."""

import argparse
import random
import time

from refimpl.app.cli.arguments import natural
from refimpl.app.cli.flags import add_device_argument, add_precise_argument
from refimpl.app.serving.engine import choose_device, tokenizer_of
from refimpl.app.serving.rehearsal import rehearse
from refimpl.bench.facts import Fact, draw_facts, story
from refimpl.checkpoints.hub import SMOLLM
from refimpl.checkpoints.tokenizer import Tokenizer, shared_length
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.sequence import settings_for
from refimpl.support.display import note, progress_bar, residency_map
from refimpl.support.memory import format_bytes

POOL = 768
ANSWER_TOKENS = 16
ARMS = {
    "full cache": (None, None),
    f"pool {POOL}, exact (the default)": (POOL, None),
    f"pool {POOL}, policy lru": (POOL, "lru"),
    f"pool {POOL}, policy scan": (POOL, "scan"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=natural, default=0, help="chooses the fact and its place (default: 0)")
    parser.add_argument("--model", default=SMOLLM, help="a folder or a Hugging Face id (default: %(default)s)")
    add_device_argument(parser)
    add_precise_argument(parser)


def run(args: argparse.Namespace) -> None:
    device, notes = choose_device(args.device)
    tokenizer, model = tokenizer_of(args.model), load_model(args.model, device.name, precise=args.precise)
    note(f"{model.name} on {device.description}", *(f"  {line}" for line in notes))

    rng, paragraphs = random.Random(args.seed), story()
    (fact,) = draw_facts(rng)
    place = rng.randrange(2, len(paragraphs) // 3)

    def prompt_with(planted: Fact) -> list[int]:
        return fact.prompt(tokenizer, "\n\n".join([*paragraphs[:place], planted.sentence, *paragraphs[place:]]))

    ids = prompt_with(fact)
    answer_at = shared_length(ids, prompt_with(fact._replace(answer="?")))
    print(f"Hidden at token {answer_at:,} of a {len(ids):,}-token story:  {fact.sentence}")
    print(f"Asked at the end:  {fact.question}")
    print("Each mark is a 64-token chunk:  # resident  . on the host  F the fact, resident  f the fact, on the host")
    rehearse(model, settings_for(model, POOL, None, None), len(ids))
    for label, (pool, policy) in ARMS.items():
        if policy == "lru":
            print("\nA policy reads the pool alone. That is quicker, and what it leaves on the host is out of sight.")
        _ask(Context(model, pool, policy, max_ctx=len(ids) + ANSWER_TOKENS), tokenizer, label, ids, fact, answer_at)


def _ask(context: Context, tokenizer: Tokenizer, label: str, ids: list[int], fact: Fact, answer_at: int) -> None:
    chunk = context.settings.chunk
    started = time.perf_counter()
    with progress_bar(label, len(ids)) as progress:
        context.feed(ids, lookahead=True, progress=progress)
    prefilled = time.perf_counter()
    chunks = residency_map(context.settings.chunks_in(len(ids)), context.resident_chunks(), [answer_at // chunk])
    tokens = list(context.generate(ANSWER_TOKENS))
    decoding = time.perf_counter() - prefilled

    reply = tokenizer.decode(tokens)
    print(f"\n{label}: {'FOUND' if fact.found_in(reply) else 'MISSED'}")
    print(f"  {fact.opening} {' '.join(reply.split())}")
    print(f"  {chunks}")
    print(
        f"  {format_bytes(context.stats.resident_bytes)} of KV resident; read at "
        f"{len(ids) / (prefilled - started):,.0f} tokens/s, wrote at {len(tokens) / decoding:,.1f} tokens/s",
        flush=True,
    )
