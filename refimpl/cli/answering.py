"""What `generate` and `chat` share in writing an answer: its settings, and where its pieces go."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from refimpl.decoding.sampling import Penalties, Sampler
from refimpl.models.model import Model
from refimpl.serving.reply import Reasoning, Reply
from refimpl.support.display import note
from refimpl.support.errors import KVFlashError
from refimpl.support.text_files import checked_text

SAMPLING_FLAGS = {"top_k": None, "top_p": 1.0, "seed": None}  # and their defaults


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Checked arguments for `Context.generate`, with the seed settled so that it can be reported."""
    sampler, _ = Sampler(args.temperature, args.top_k, args.top_p, args.seed), Penalties(args.repetition_penalty)
    if not all(checked_text(stop, "--stop") for stop in args.stop):
        raise KVFlashError("--stop needs some text")
    return {"max_tokens": args.max_tokens, "repetition_penalty": args.repetition_penalty, **vars(sampler)}


def sampling_notes(args: argparse.Namespace, model: Model) -> list[str]:
    """What the flags or the checkpoint ask for in vain."""
    notes, wishes = [], model.generation
    if args.temperature == 0:
        if idle := [name for name, default in SAMPLING_FLAGS.items() if getattr(args, name) != default]:
            notes.append(f"with no --temperature the likeliest token is taken, so {_flags(idle)} will have no effect")
        if wishes.get("do_sample"):
            asked = {"temperature": 1.0} | {n: wishes[n] for n in ("temperature", "top_k", "top_p") if wishes.get(n)}
            flags = " ".join(f"{_flags([name])} {value:g}" for name, value in asked.items())
            notes.append(f"this run is greedy, and the checkpoint asks for sampling: {flags}")
    if args.repetition_penalty == 1 != (penalty := wishes.get("repetition_penalty") or 1):
        notes.append(f"the checkpoint asks for --repetition-penalty {penalty:g}, which this run leaves out")
    return notes


def _flags(names: list[str]) -> str:
    return " and ".join(f"--{name.replace('_', '-')}" for name in names)


def print_pieces(pieces: Iterable[str]) -> None:
    """The answer goes to standard output. Reasoning goes with the notes, to standard error."""
    thinking = False
    try:
        for piece in pieces:
            if thinking != isinstance(piece, Reasoning):
                thinking = not thinking
                note("(reasoning)" if thinking else "\n(answer)")
            print(piece, end="", flush=True, file=sys.stderr if thinking else sys.stdout)
    finally:
        if thinking:
            note("")
        print(flush=True)


def note_if_cut_off(reply: Reply, max_ctx: int) -> None:
    when = "while the model was still reasoning" if reply.still_thinking else "before its end"
    if reply.ending == "max_ctx":
        note(f"the answer was cut off {when}: the text reached max-ctx, {max_ctx:,} tokens")
    elif reply.ending == "max_tokens":
        note(f"the answer was cut off {when}; raise --max-tokens" + ", or give --no-think" * reply.still_thinking)
