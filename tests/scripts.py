"""Hypothesis strategies for settings and for things to do to a context, and the ways to compare two runs."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

from refimpl import KVFlashError, Policy
from refimpl.paging.listener import Listener

VOCAB = 272
MAX_CTX = 2048
FORMATS = ["f32", "f16", "q8_0", "q4_0"]  # those that the tiny checkpoints' heads allow
EVERY_FORMAT = [*FORMATS, pytest.param("tq3_0", marks=pytest.mark.slow)]  # for `suited_to`
# The bound on the median relative error of the logits, beside an oracle that rounds its rows in the same way.
NARROW_FORMATS = [("f16", 0.002), ("q8_0", 0.01), ("q4_0", 0.05), ("tq3_0", 0.05)]


class Feed(NamedTuple):
    count: int
    seed: int
    lookahead: bool | int = False

    @property
    def ids(self):
        return random_ids(self.count, self.seed)


class Generate(NamedTuple):
    count: int
    temperature: float = 0.0
    seed: int = 0
    options: tuple = ()  # more arguments of `generate`, as pairs


class Pin(NamedTuple):
    start: int
    stop: int


class Unpin(NamedTuple):
    start: int
    stop: int


class Detour(NamedTuple):
    """Steps that are taken back by a rewind."""

    steps: tuple


class Witness(Listener):
    """Notes what contexts really did: `moves` of the latest one, and how often each deed was `seen` in any."""

    def __init__(self):
        self.seen = Counter()

    def watching(self, context):
        self.moves = []
        context.listen(self)
        return context

    @contextmanager
    def change(self, cause, events, **details):
        self.moves += events
        self.seen["rewind"] += cause == "rewind" and bool(events)  # one that moved no chunk tests little
        self.seen["eviction"] += sum(event.kind == "page_out" for event in events)
        self.seen["recall"] += sum(event.kind == "page_in" for event in events) * (cause == "reselect")
        yield


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


class Arbitrary(Policy):
    """Scores that depend on the length alone, so that no rounding can sway them: often tied, some not finite."""

    def scores(self, evidence):
        return self.at(len(evidence.tokens), evidence.chunks)

    @staticmethod
    def at(length, chunks):
        return np.random.default_rng(length).choice([-3.0, -2.0, -1.5, -1.0, -0.5, np.nan, np.inf, -np.inf], chunks)


# As (chunk, sinks, tail). A tail above 32 tokens gives a long lookahead: several phrases, read a chunk at a time.
small_shapes = st.tuples(st.sampled_from([4, 3, 8, 1]), st.integers(0, 2), st.integers(1, 2))
shapes = st.sampled_from([None] * 13 + [(8, 1, 6), (16, 0, 5), (64, 1, 4)]).flatmap(
    lambda shape: st.just(shape) if shape else small_shapes
)


@st.composite
def pools(draw, kv=FORMATS):
    """Arguments for `Context`. Most pools are so small that a few dozen tokens overflow them."""
    chunk, sinks, tail = draw(shapes)
    blocks = sinks + tail + 2 + draw(st.integers(0, 4))
    tau = draw(st.sampled_from([64, 7]) if chunk == 64 else st.integers(1, 9))
    return {
        "pool": blocks * chunk, "chunk": chunk, "sinks": sinks, "tail": tail, "tau": tau,
        "kv": draw(st.sampled_from(kv)), "max_ctx": MAX_CTX, "placement_seed": draw(st.none() | st.integers(0, 99)),
        "batch": draw(st.sampled_from([1, 2, 7])),  # 7 evicts chunks that the same batch wrote
    }  # fmt: skip


seeds = st.integers(0, 999)
lookaheads = st.booleans() | st.integers(1, 300)
feeds = st.builds(Feed, st.integers(1, 30), seeds, lookaheads)
SAMPLING = {
    "top_k": st.integers(1, 40),
    "top_p": st.sampled_from([0.3, 0.9]),
    "repetition_penalty": st.sampled_from([0.7, 1.5]),
    "presence_penalty": st.sampled_from([-1.0, 2.0]),
    "frequency_penalty": st.just(0.5),
    "stop": st.integers(0, 4).map(lambda first: range(first, VOCAB, 5)),
}
sampling = st.fixed_dictionaries({}, optional=SAMPLING).map(lambda options: tuple(options.items()))
generations = st.builds(Generate, st.integers(0, 12), st.sampled_from([0.0, 0.9]), seeds, sampling)
pins = st.builds(lambda start, size: Pin(start, start + size), st.integers(0, 90), st.integers(1, 5))
unpins = st.builds(lambda start, size: Unpin(start, start + size), st.integers(0, 60), st.integers(1, 60))
detours = st.lists(feeds | generations, min_size=1, max_size=2).map(tuple).map(Detour)
steps = st.lists(feeds | generations | pins | unpins | detours, max_size=6)
policies = st.sampled_from(["scan", "qk", "lru", Arbitrary()])
every_policy = st.sampled_from(["scan", "qk", Arbitrary()] * 2 + ["drafter", "lru"])


def under(policy, model):
    """Arguments for `Context` and `Context.load`. The model is its own drafter."""
    return {"policy": policy, "drafter": model if policy == "drafter" else None}


@st.composite
def scripts(draw, pool):
    """A prompt that overflows the pool, even before its question; anything at all; and generation past a reselect."""
    beyond = draw(st.integers(1, (pool["tail"] + 3) * pool["chunk"] + 8))
    prompt = Feed(pool["pool"] + beyond, draw(seeds), draw(lookaheads))
    return [prompt, *draw(steps), Generate(pool["tau"] + draw(st.integers(1, 3)))]


# For tests by example: it evicts, recalls and rewinds.
EVENTFUL = (
    {"pool": 28, "chunk": 4, "sinks": 1, "tail": 2, "tau": 3, "kv": "f32", "max_ctx": MAX_CTX, "batch": 2},
    [Feed(70, 0, lookahead=True), Pin(9, 10), Generate(4, 0.9), Unpin(0, 20), Feed(9, 1, lookahead=True), Generate(5)],
)


def pools_and_scripts(kv=FORMATS):
    return pools(kv).flatmap(lambda pool: st.tuples(st.just(pool), scripts(pool)))


def play(context, script, played=None):
    """Run the steps, and return the logits after every token that they add: [tokens, V].

    `played` is given the steps as they went, in which a stop token may have cut a generation short.
    """
    rows = []
    for step in script:
        before = len(rows)
        match step:
            case Feed():
                rows += list(context.feed(step.ids, step.lookahead, all_logits=True))
            case Generate():
                rows += [context.logits for _ in context.generate(*step[:3], **{"stop": []} | dict(step.options))]
                step = step._replace(count=len(rows) - before)
            case Detour():
                mark = context.mark()
                play(context, step.steps)
                context.rewind(mark)
            case Pin():
                try:
                    context.pin(*step)
                except KVFlashError as refusal:
                    assert "too small" in str(refusal)
            case Unpin():
                context.unpin(*step)
        if played is not None:
            played.append(step)
    return np.array(rows, np.float32).reshape(-1, context.model.vocab_size)


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), np.asarray(expected).view(np.uint32))


def assert_close(actual, expected, tolerance=2e-4):
    """The default is float32's rounding, on logits of about 1 to 5. NaN never passes."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def ledger(context):
    """What paging has decided, in a form in which NaN equals NaN."""
    scores = {chunk: repr(score) for chunk, score in context.scores.items()}
    return {"tokens": context.tokens, "resident": context.resident_chunks(), "scores": scores}
