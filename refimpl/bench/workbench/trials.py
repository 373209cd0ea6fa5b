"""Running a text's trials on a context that has read it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from refimpl.bench.tools.forcing import forced
from refimpl.bench.workbench.questions import exact_match, f1
from refimpl.bench.workbench.texts import SPARE_TOKENS, Text, Trial
from refimpl.context import Context
from refimpl.models.model import Model
from refimpl.support.display import progress_bar
from refimpl.support.errors import KVFlashError


@dataclass
class Outcome:
    """How one trial went."""

    task: str
    score: float  # 1 or 0 for a fact; the share of tokens for a copy; for prose, top-1 agreement with the full cache
    depth: float | None  # of the source, as a share of the text
    source: list[int]  # the chunks that hold the answer
    evicted: bool  # all of them, before the question
    resident: list[int]  # when the answer begins
    moved: int  # chunks paged in or out while the question was read
    rescoring_seconds: float
    divergence: float | None = None  # for prose: KL(full cache || this), in nats per token
    reply: str | None = None  # what the model wrote, or predicted where the reply was forced
    items: int = 1  # that `score` is the share of
    f1: float | None = None  # for a user's question, whose `score` is exact match

    @property
    def recalled(self) -> bool:
        return set(self.source) <= set(self.resident)


def prefilled(model: Model, ids: list[int], pool: int | None, kv: str | None, max_ctx: int, **others: Any) -> Context:
    context = Context(model, pool, "lru", kv, max_ctx=max_ctx, proposer=False, **others)
    with progress_bar("reading", len(ids)) as progress:
        context.feed(ids, progress=progress)
    return context


@contextmanager
def shared_prefill(
    model: Model, ids: list[int], pool: int, kv: str | None, max_ctx: int, **others: Any
) -> Iterator[Callable[[object], Context]]:
    """Gives a function from a policy to a context that has read the ids. A plain `feed` asks no policy."""
    with TemporaryDirectory() as folder:
        snapshot = Path(folder) / "prefill.safetensors"
        prefilled(model, ids, pool, kv, max_ctx, **others).save(snapshot)
        yield lambda policy: Context.load(snapshot, model, policy)


def ask_all(context: Context, text: Text) -> list[Outcome]:
    """Each trial starts from the same state, and the context is left in it."""
    mark, outcomes = context.mark(), []
    with progress_bar("asking", len(text.trials)) as progress:
        for trial in text.trials:
            outcome = _read_prompt(context, trial)
            if trial.spans or trial.free:
                _decode(context, trial, outcome)
            elif trial.fact is None:
                outcome.score = float(np.mean(_teacher_forced(context, trial).argmax(axis=-1) == trial.expected))
            else:
                outcome.reply = _reply(context, trial)
                outcome.score = float(trial.fact.found_in(outcome.reply))
            outcomes.append(outcome)
            context.rewind(mark)
            progress(len(outcomes))
    return outcomes


def read_passages(
    context: Context, text: Text, reference: list[np.ndarray] | None
) -> tuple[list[Outcome], list[np.ndarray]]:
    """Go on through the prose, with each passage's logits [T, V]. The full cache has no `reference`: it is one."""
    outcomes, logits = [], []
    for index, trial in enumerate(text.passages):
        outcome, own = _read_prompt(context, trial), _teacher_forced(context, trial)
        full = own if reference is None else reference[index]
        outcome.score = float(np.mean(own.argmax(axis=-1) == full.argmax(axis=-1)))
        outcome.divergence = divergence(full, own)
        outcomes.append(outcome)
        logits.append(own)
    return outcomes, logits


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """The mean over positions of KL(reference || other), from logits [T, V]."""
    log_p, log_q = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in np.array([reference, other], float))
    return float((np.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean())


def _read_prompt(context: Context, trial: Trial) -> Outcome:
    source = sorted({position // context.settings.chunk for position in trial.source})
    depth = trial.source[0] / len(context) if source else None
    evicted = bool(source) and not set(source) & set(context.resident_chunks())
    before = context.stats
    context.feed(trial.prompt, trial.lookahead)
    after = context.stats
    moved = after.page_ins + after.page_outs - before.page_ins - before.page_outs
    seconds = after.rescoring_seconds - before.rescoring_seconds
    return Outcome(trial.task, 0.0, depth, source, evicted, context.resident_chunks(), moved, seconds)


def _decode(context: Context, trial: Trial, outcome: Outcome) -> None:
    """Force the expected tokens through the decoding loop, go on freely, and fill in the outcome."""
    tokenizer = context.model.tokenizer
    assert tokenizer
    predicted = list(forced(context, trial.expected))
    outcome.reply = reply = tokenizer.decode(list(context.generate(trial.free)) if trial.free else predicted)
    if trial.task == "questions":
        outcome.score, outcome.f1 = float(exact_match(reply, trial.answers)), f1(reply, trial.answers)
        return
    right = [all(predicted[at] == trial.expected[at] for at in span) for span in trial.spans]
    right += [answer.lower() in reply.lower() for answer in trial.answers]
    outcome.score, outcome.items = float(np.mean(right)), len(right)


def _teacher_forced(context: Context, trial: Trial) -> np.ndarray:
    """The logits that predict each expected token, given the true ones before it: [T, V]."""
    logits = np.vstack([np.asarray(context.logits), context.feed(trial.expected, all_logits=True)[:-1]])
    if not np.isfinite(logits).all():
        raise KVFlashError(f"the logits of {context.model.name} are not finite, so nothing can be measured")
    return logits


def _reply(context: Context, trial: Trial) -> str:
    """Greedy, and no longer than it takes to tell."""
    assert trial.fact and context.model.tokenizer
    ids, reply = [], ""
    for id_ in context.generate(len(trial.expected) + SPARE_TOKENS):
        ids.append(id_)
        if trial.fact.found_in(reply := context.model.tokenizer.decode(ids)):
            break
    return reply
