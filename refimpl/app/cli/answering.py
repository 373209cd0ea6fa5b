"""What `generate` and `chat` share in writing an answer: its settings, and where its pieces go."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from refimpl.app.serving.events import Piece, Reasoning
from refimpl.app.serving.reply import Reply
from refimpl.app.serving.sampling_defaults import advised, sampling_for
from refimpl.models.model import Model
from refimpl.support.display import note
from refimpl.support.errors import KVFlashError
from refimpl.support.text_files import checked_text

SAMPLING_FLAGS = ["max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed"]


def sampling(args: argparse.Namespace, generation: dict[str, Any]) -> dict[str, Any]:
    """Arguments for `Context.generate`: the flags, over the checkpoint's `generation` settings."""
    if not all(checked_text(stop, "--stop") for stop in args.stop):
        raise KVFlashError("--stop needs some text")
    return sampling_for({name: getattr(args, name) for name in SAMPLING_FLAGS}, generation)


def sampling_notes(args: argparse.Namespace, model: Model) -> list[str]:
    """What was taken from the checkpoint, and what the flags ask for in vain."""
    given = {name: getattr(args, name) for name in SAMPLING_FLAGS if getattr(args, name) is not None}
    notes = [] if args.temperature == 0 else advice_notes(model.generation, given)
    idle = [name for name in ("top_k", "top_p", "seed") if name in given]
    if idle and sampling_for(given, model.generation)["temperature"] == 0:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in idle)
        notes.append(f"with no --temperature the likeliest token is taken, so {flags} will have no effect")
    return notes


def advice_notes(generation: dict[str, Any], overridden: Iterable[str] = ()) -> list[str]:
    taken = [f"{name} {value:g}" for name, value in advised(generation).items() if name not in overridden]
    return [f"sampling as the checkpoint asks: {', '.join(taken)}; a temperature of 0 is greedy"] if taken else []


def print_pieces(pieces: Iterable[Piece]) -> None:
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
