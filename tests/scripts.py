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
MAX_CTX = 512
FORMATS = ["f32", "f16", "q8_0", "q4_0"]  # those that the tiny checkpoints' heads allow
EVERY_FORMAT = [*FORMATS, pytest.param("tq3_0", marks=pytest.mark.slow)]  # for `suited_to`
# The bound on the median relative error of the logits, beside an oracle that rounds its rows in the same way.
NARROW_FORMATS = [("f16", 0.002), ("q8_0", 0.01), ("q4_0", 0.05), ("tq3_0", 0.05)]


class Feed(NamedTuple):
    count: int
    seed: int
    lookahead: bool = False

    @property
    def ids(self):
        return random_ids(self.count, self.seed)


class Generate(NamedTuple):
    count: int
    temperature: float = 0.0
    seed: int = 0


class Pin(NamedTuple):
    start: int
    stop: int


class Unpin(NamedTuple):
    start: int
    stop: int


class Witness(Listener):
    """Notes what contexts really did: `moves` of the latest one, and `seen` over all of them."""

    def __init__(self):
        self.seen = Counter()

    def watching(self, context):
        self.moves = []
        context.listen(self)
        return context

    @contextmanager
    def change(self, cause, events, **details):
        self.moves += events
        self.seen[cause] += 1
        self.seen["eviction"] += sum(event.kind == "page_out" for event in events)
        self.seen["recall"] += sum(event.kind == "page_in" for event in events) * (cause == "reselect")
        yield


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


class Arbitrary(Policy):
    """Scores that depend on the length alone, so that no rounding can sway them: negative, often tied, some NaN."""

    def scores(self, evidence):
        return self.at(len(evidence.tokens), evidence.chunks)

    @staticmethod
    def at(length, chunks):
        return np.random.default_rng(length).choice([-3.0, -2.0, -1.5, -1.0, -0.5, np.nan], chunks)


@st.composite
def pools(draw, kv=FORMATS):
    """Arguments for `Context`: a pool so small that a few dozen tokens overflow it."""
    chunk, sinks, tail = draw(st.sampled_from([4, 3, 8])), draw(st.integers(0, 2)), draw(st.integers(1, 2))
    blocks = sinks + tail + 2 + draw(st.integers(0, 3))
    return {
        "pool": blocks * chunk, "chunk": chunk, "sinks": sinks, "tail": tail, "tau": draw(st.integers(1, 9)),
        "kv": draw(st.sampled_from(kv)), "max_ctx": MAX_CTX, "placement_seed": draw(st.none() | st.integers(0, 99)),
        "batch": draw(st.sampled_from([1, 2, 7])),  # 7 evicts chunks that the same batch wrote
    }  # fmt: skip


seeds = st.integers(0, 999)
feeds = st.builds(Feed, st.integers(1, 30), seeds, st.booleans())
generations = st.builds(Generate, st.integers(0, 12), st.sampled_from([0.0, 0.9]), seeds)
pins = st.builds(lambda start, size: Pin(start, start + size), st.integers(0, 90), st.integers(1, 5))
unpins = st.builds(lambda start, size: Unpin(start, start + size), st.integers(0, 60), st.integers(1, 60))
steps = st.lists(feeds | generations | pins | unpins, max_size=4)
policies = st.sampled_from(["scan", "qk", "lru", Arbitrary()])


@st.composite
def scripts(draw, pool):
    """A prompt that overflows the pool, anything at all, and then enough generation for a reselect."""
    prompt = Feed(pool["pool"] + draw(st.integers(1, 20)), draw(seeds), draw(st.booleans()))
    return [prompt, *draw(steps), Generate(pool["tau"] + draw(st.integers(1, 5)))]


# Every property runs this one too, so that none depends on its draws to evict, recall and rewind.
EVENTFUL = (
    {"pool": 28, "chunk": 4, "sinks": 1, "tail": 2, "tau": 3, "kv": "f32", "max_ctx": MAX_CTX, "batch": 2},
    [Feed(70, 0, lookahead=True), Pin(9, 10), Generate(4, 0.9), Unpin(0, 20), Feed(9, 1, lookahead=True), Generate(5)],
)


def pools_and_scripts(kv=FORMATS):
    return pools(kv).flatmap(lambda pool: st.tuples(st.just(pool), scripts(pool)))


def play(context, script):
    """Run the steps, and return the logits after every token that they add: [tokens, V]."""
    rows = []
    for step in script:
        match step:
            case Feed():
                rows += list(context.feed(step.ids, step.lookahead, all_logits=True))
            case Generate():
                rows += [context.logits for _ in context.generate(*step, stop=[])]
            case Pin():
                try:
                    context.pin(*step)
                except KVFlashError as refusal:
                    assert "too small" in str(refusal)
            case Unpin():
                context.unpin(*step)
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
