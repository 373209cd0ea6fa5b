"""Run a planted text once with the full cache, and store its keys and queries for `bench replay`."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from refimpl.bench.workbench.recording import RECORDING, Moment, Recording
from refimpl.bench.workbench.texts import Planter, Text, Trial, add_text_arguments, longest, recipe_from
from refimpl.context import Context
from refimpl.models.load import load_model
from refimpl.models.model import Model
from refimpl.paging.settings import RECENT
from refimpl.policies.drafter.attention_map import attention_map
from refimpl.policies.policy import Evidence
from refimpl.sequence import Sequence
from refimpl.support.display import note, progress_bar
from refimpl.support.errors import KVFlashError, whole_number
from refimpl.support.memory import format_bytes
from refimpl.support.text_files import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text_arguments(parser)
    add = parser.add_argument
    add("--length", type=int, default=7680, help="of the text, in tokens (default: %(default)s)")
    add("--pool", type=int, default=768, help="the largest pool that will be replayed (default: %(default)s)")
    add("--seed", type=int, default=0, help="chooses the text (default: %(default)s)")
    add("--out", required=True, metavar="FILE", help="the recording")
    parser.set_defaults(passages=8)


def run(args: argparse.Namespace) -> None:
    pool, seed = whole_number("--pool", args.pool, least=1), whole_number("--seed", args.seed, least=0)
    recipe, filler, path = recipe_from(args, pool), read_text(args.filler), Path(args.out).expanduser()
    length = whole_number("--length", args.length, least=pool + (recipe.passages + 1) * RECENT)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise KVFlashError(f"cannot write {path}; --out must name a file in a folder that exists and is writable")
    RECORDING.refuse_others(path)
    model = load_model(args.model, args.device)
    text = Planter(model, filler, replace(recipe, passages=0)).text(length, seed)  # here they lie within the text
    stops = np.linspace(pool, length - RECENT, recipe.passages + 1, dtype=int)[1:].tolist()
    recording = record(model, text, stops)
    recording.save(path)
    note(f"saved {len(recording.moments)} moments in {path} ({format_bytes(path.stat().st_size)})")


def record(model: Model, text: Text, stops: list[int]) -> Recording:
    """A moment of plain prose at each of the lengths `stops`, and one for each trial."""
    context, moments = Context(model, None, "lru", max_ctx=longest(text)), []
    with progress_bar("reading", len(text.ids)) as progress:
        for stop in stops:
            context.feed(text.ids[len(context) : stop], progress=progress)
            moments.append(_moment(context, Trial("prose", [], text.ids[stop : stop + RECENT])))
        context.feed(text.ids[len(context) :], progress=progress)
    with progress_bar("asking", len(text.trials)) as progress:
        for done, trial in enumerate(text.trials, start=1):
            moments.append(_moment(context, trial))
            progress(done)
    evidence = _evidence(context.sequence)
    keys = evidence.plain_keys(list(range(len(context) // context.settings.chunk)))
    return Recording(model.name, model.vocab_size, evidence.paged, text.ids, keys, moments, evidence.frequencies)


def _moment(context: Context, trial: Trial) -> Moment:
    """What a reselect would see now, and where the queries that produce the expected tokens then look."""
    sequence, chunk, mark = context.sequence, context.settings.chunk, context.mark()
    if trial.prompt:
        context.feed(trial.prompt)
    queries = _evidence(sequence).plain_queries()[:, -len(trial.prompt) :]  # with no prompt, all of them
    expected = trial.expected[:RECENT]
    if expected[:-1]:
        context.feed(expected[:-1])
    by_token = np.mean([layer.mean(axis=(0, 1)) for layer in attention_map(sequence, len(expected), rope=True)], axis=0)
    context.rewind(mark)

    mass = np.bincount(np.arange(mark.length) // chunk, by_token[: mark.length])
    source = sorted({position // chunk for position in trial.source})
    return Moment(trial.task, mark.length, trial.prompt, source, queries, mass)


def _evidence(sequence: Sequence) -> Evidence:
    return Evidence(sequence, sequence.latest_queries(RECENT), upcoming=[])
