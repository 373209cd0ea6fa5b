"""Rank policies on a recording, by the true attention that falls on the chunks they keep. No model is run."""

import argparse
import json
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refimpl.bench.workbench.arms import add_policy_arguments, chosen_policies
from refimpl.bench.workbench.intervals import bootstrap
from refimpl.bench.workbench.recording import Moment, Recording
from refimpl.cache.shares import NO_SHARES
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.device import CpuDevice
from refimpl.models.load import load_model, load_tokenizer
from refimpl.ops.types import Rows
from refimpl.paging.page_table import PageTable
from refimpl.paging.settings import Settings
from refimpl.paging.staging import GROUP_CHUNKS, Staged
from refimpl.policies.policy import Evidence, Policy
from refimpl.policies.registry import make_policy
from refimpl.support.display import progress_bar, table
from refimpl.support.errors import KVFlashError

BEST = "best possible"
GROUPS = {"questions": ("fact", "decoy"), "copy probes": ("copy",), "plain prose": ("prose",)}
LEGEND = """\
attention kept: the share of all attention, over layers, heads and the next tokens, that falls on resident chunks.
of best: on the chunks that the policy chose, against the best choice of as many; 95% bootstrap interval.
Few heads retrieve, so a policy can keep less attention than lru and yet hold the answer: read both columns.
The keys come from a full cache. Replay cannot see how eviction changes later keys, or whether an answer is right."""


class Kept(NamedTuple):
    """What one policy kept, at one moment."""

    task: str
    mass: float
    of_best: float  # counting unprotected chunks only, as every policy has the others
    recalled: bool | None  # the answer's chunks, if there is an answer
    seconds: float


class RecordedEvidence(Evidence):
    """All that a policy sees in the engine, but for `model` and the values."""

    def __init__(self, recording: Recording, moment: Moment, settings: Settings, page_table: PageTable) -> None:
        self._recording, self._length = recording, moment.length
        self.settings, self.paged, self.vocab_size = settings, recording.paged, recording.vocab_size
        self.shares = NO_SHARES  # only exact mode measures them
        self.device, self.frequencies = CpuDevice(), recording.frequencies
        self.ops = self.device.ops
        self.chunks, self.candidates = page_table.chunks, page_table.unprotected()
        self.upcoming, self.queries, self.last_scores = list(moment.upcoming), moment.queries.copy(), {}

    @property
    def tokens(self) -> list[int]:
        return self._recording.tokens[: self._length]

    @property
    def tokenizer(self) -> Tokenizer:
        return _tokenizer_of(self._recording.model)

    def plain_values(self, chunks: list[int]) -> np.ndarray:
        raise KVFlashError("a recording holds no values; measure this policy with `kvflash bench recall`")

    def stored_keys(self, chunks: list[int]) -> Iterator[Staged]:
        for first in range(0, len(chunks), GROUP_CHUNKS):
            batch = chunks[first : first + GROUP_CHUNKS]
            keys = np.concatenate([layer[batch].swapaxes(1, 2) for layer in self._recording.keys], axis=1)
            starts = np.array(batch, np.int32) * self.settings.chunk
            yield Staged(batch, starts, Rows("f32", keys, np.empty((*keys.shape[:-1], 0), np.float16)))


@cache
def _tokenizer_of(model: str) -> Tokenizer:
    if (tokenizer := load_tokenizer(model)) is None:
        raise KVFlashError(f"{model} has no tokenizer")
    return tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", metavar="FILE", help="from `kvflash bench record`")
    add_policy_arguments(parser)
    parser.add_argument("--pool", type=int, default=768, help="slots (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print every moment's figures as one JSON object")


def run(args: argparse.Namespace) -> None:
    recording = Recording.load(Path(args.recording).expanduser())
    policies = chosen_policies(args, load_model(args.drafter) if args.drafter else None)
    results = {BEST: replay(recording, None, args.pool)}
    results |= {name: replay(recording, make_policy(policy.make()), args.pool) for name, policy in policies.items()}
    if args.json:
        print(json.dumps({name: [kept._asdict() for kept in moments] for name, moments in results.items()}))
        return
    print(f"{recording.model}, {len(recording.tokens):,} tokens, pool {args.pool:,}")
    for title, tasks in GROUPS.items():
        group = {name: [kept for kept in moments if kept.task in tasks] for name, moments in results.items()}
        if group[BEST]:
            ranked = sorted(group, key=lambda name: -sum(kept.of_best for kept in group[name]))
            header = [f"{title} ({len(group[BEST])})", "attention kept", "of best", "answer resident", "rescoring"]
            print("\n" + table(header, [[name, *_cells(group[name])] for name in ranked]))
    print("\n" + LEGEND)


def replay(recording: Recording, policy: Policy | None, pool: int) -> list[Kept]:
    """At each moment that overflows the pool, one reselect from what `lru` would hold. None is the best possible."""
    longest = max(moment.length + len(moment.upcoming) for moment in recording.moments)
    settings = Settings(pool, "f32", longest, recording.chunk)
    if not (moments := [moment for moment in recording.moments if moment.length > pool]):
        raise KVFlashError(f"a pool of {pool:,} holds all of this recording, so there is nothing to choose; lower it")
    results = []
    with progress_bar("replaying", len(moments)) as progress:
        for moment in moments:
            results.append(_reselect(recording, moment, settings, policy))
            progress(len(results))
    return results


def _reselect(recording: Recording, moment: Moment, settings: Settings, policy: Policy | None) -> Kept:
    pages = PageTable(settings.blocks, settings.chunk, settings.sinks, settings.tail)
    pages.append(moment.length)
    best = pages.copy()
    best.reselect(moment.mass.tolist())

    started = time.perf_counter()
    scores = moment.mass if policy is None else policy.scores(RecordedEvidence(recording, moment, settings, pages))
    seconds = time.perf_counter() - started
    if scores is not None:
        pages.reselect(np.asarray(scores).tolist())
    if policy is not None and moment.upcoming:
        policy.rewind(moment.length)  # the next question takes this one's place

    resident, contested = set(pages.resident()), set(pages.unprotected())
    own, most = (moment.mass[sorted(contested & set(choice.resident()))].sum() for choice in (pages, best))
    lost = moment.mass[sorted(contested - resident)].sum()
    recalled = set(moment.source) <= resident if moment.source else None
    return Kept(moment.task, float(1 - lost), float(own / most), recalled, seconds)


def _cells(moments: list[Kept]) -> list[str]:
    answers = [kept.recalled for kept in moments if kept.recalled is not None]
    return [
        f"{np.mean([kept.mass for kept in moments]):.1%}",
        bootstrap([kept.of_best for kept in moments]).show(".0%"),
        f"{sum(answers)}/{len(answers)}" if answers else "-",
        f"{1000 * np.median([kept.seconds for kept in moments]):,.0f} ms",
    ]
