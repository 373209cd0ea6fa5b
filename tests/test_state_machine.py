"""Everything at once, in any order, with failures thrown in.

The model is `Rules` for what is resident and dense float64 attention for the logits. The trace is judged as well.
"""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from oracles import Rules, dense_logits
from scripts import (
    MAX_CTX,
    NARROW_FORMATS,
    Arbitrary,
    Feed,
    Generate,
    Pin,
    Unpin,
    assert_close,
    feeds,
    generations,
    pins,
    play,
    pools,
    seeds,
    unpins,
)
from searching import check_tally, own_draws
from stand_ins import stand_in
from tiny_checkpoints import QUICK, on_cpu
from unreliable import Unreliable

from refimpl import Context, KVFlashError, Policy, load_proposer
from refimpl.conformance import check_trace, tracing
from refimpl.paging import host_store
from refimpl.policies.lru import Lru
from refimpl.policies.qk import QK
from refimpl.policies.scan import Scan

faults = st.sampled_from([None, None, "host", "policy"])


class Spy(Policy):
    """A policy that fails on request, notes its scores, and must agree with a new one that has no memories."""

    def __init__(self, kind):
        self.kind, self.inner, self.scoring, self.failing, self.given = kind, kind(), kind.scoring, False, []
        self.rewind = self.inner.rewind
        self.reset, self.state, self.restore = self.inner.reset, self.inner.state, self.inner.restore

    def scores(self, evidence):
        if self.failing:
            raise RuntimeError("injected")
        self.given.append((self.inner.scores(evidence), self.kind().scores(evidence)))
        return self.given[-1][0]


class Cut(Exception):
    """This is where the injected failure stopped the context."""


class Follower(Rules):
    """The rules, on the scores that the policy gave, and as far as the context got."""

    def follow(self, step, length, scores):
        self.length, self.scores_left = length, scores
        self.play([step])

    def write(self):
        if len(self.seen) == self.length:
            raise Cut
        super().write()

    def reselect(self):
        if self.scoring and self.resident != self.written() and not self.scores_left:
            raise Cut
        super().reselect()

    def scores_now(self):
        return self.scores_left.pop(0)


class Machine(RuleBasedStateMachine):
    def __init__(self, model, folder):
        super().__init__()
        self.model, self.folder, self.traced = copy.copy(model), folder, ExitStack()
        self.model.device, self.reliable, self.failures = Unreliable(model.device), model, 0
        self.deeds, self.marks = Counter(), []

    @initialize(
        pool=pools(kv=["f32", "f32", "f16"]).filter(lambda pool: pool["chunk"] < 64),
        policy=st.sampled_from([QK, Scan, Arbitrary, Lru]),
        guessing=st.sampled_from(["chains", "trees", None, "the pool"]),
        seed=seeds,
        exact=st.booleans(),
    )
    def start(self, pool, policy, guessing, seed, exact=False):
        """The model proposes for itself, so greedy guesses are mostly right and sampled ones mostly wrong."""
        self.pool, self.spy = pool | {"exact": exact}, Spy(policy)
        source = "pool" if guessing == "the pool" else self.reliable
        self.proposer = bool(guessing) and load_proposer(source, self.model)
        tree = 4 if guessing == "trees" else None
        self.adopt(Context(self.model, policy=self.spy, proposer=self.proposer, gate=None, tree=tree, **self.pool))
        self.reset(seed)

    @precondition(lambda self: len(self.context) < 400)
    @rule(step=feeds | generations, fault=faults)
    def feed_or_generate(self, step, fault):
        context, before, self.spy.given = self.context, self.context.stats.reselects, []
        start = len(context)
        with self.injecting(fault) as failures:
            play(context, [step], played := [])
            (step,) = played
        for remembered, fresh in self.spy.given:
            np.testing.assert_allclose(remembered, fresh, rtol=1e-5, atol=1e-7, err_msg="the policy's memory is wrong")
        applied = [scores for scores, _ in self.spy.given[: context.stats.reselects - before]]
        asked = isinstance(step, Feed) and step.lookahead and self.spy.scoring
        taken_back = failures and asked and context.settings.chunks_in(len(context)) > context.settings.blocks
        taken_back = taken_back and len(context) == start + step.count - min(
            step.count, context.settings.probed(step.lookahead)
        )
        if taken_back:  # a question is read whole or not at all
            applied, self.rules.countdown = [], self.rules.tau
        try:
            self.rules.follow(step, len(context), applied)
        except Cut:
            assert failures, "it stopped early, with no error"
        assert not applied, "it reselected too often"

    @rule(pin=pins, fault=faults)
    def pin(self, pin, fault):
        with self.injecting(fault) as failures:
            try:
                self.context.pin(*pin)
            except KVFlashError as refusal:
                if "too small" not in str(refusal):
                    raise
        if not failures:
            self.rules.pin(*pin)

    @rule(step=unpins)
    def unpin(self, step):
        play(self.context, [step])
        self.rules.play([step])

    @rule()
    def mark(self):
        self.marks.append((self.context.mark(), copy.deepcopy(self.rules)))

    @rule(step=feeds | generations, back=st.integers(0, 3))
    def rewind(self, step, back):
        """After one more step. Pins stay as they are now, and the countdown starts afresh."""
        self.feed_or_generate(step, fault=None)
        del self.marks[max(len(self.marks) - back, 1) :]
        (mark, earlier), pinned = self.marks[-1], self.rules.pinned
        self.deeds["rewind"] += mark.length < len(self.context)
        self.context.rewind(mark)
        self.rules = copy.deepcopy(earlier)
        self.rules.pinned, self.rules.countdown = pinned, self.rules.tau
        self.rules.pin(0, 0)

    @rule(fault=faults)
    def save_and_load(self, fault):
        self.context.save(self.folder / "snapshot")
        spy = Spy(self.spy.kind)
        with self.injecting(fault):
            self.adopt(Context.load(self.folder / "snapshot", self.model, policy=spy, proposer=self.proposer))
            self.spy, self.marks = spy, []
            self.mark()

    @rule(seed=seeds)
    def reset(self, seed):
        """The new text overflows the pool at once, as nothing of interest happens before that."""
        self.context.reset()
        self.rules, self.marks = Follower(**self.pool, scoring=self.spy.scoring), []
        self.feed_or_generate(Feed(self.pool["pool"] + 1 + seed % 20, seed, lookahead=True), fault=None)
        self.mark()

    @invariant()
    def it_agrees_with_the_model(self):
        context = self.context
        assert len(context) == len(self.rules.seen)
        assert context.resident_chunks() == sorted(self.rules.resident)
        mask = np.ones((len(context),) * 2, bool) if self.pool["exact"] else self.rules.mask()
        expected = dense_logits(on_cpu(self.model), context.tokens, mask, self.pool["kv"])[-1]
        if self.pool["kv"] == "f32":
            assert_close(context.logits, expected)
        else:
            assert np.linalg.norm(context.logits - expected) < dict(NARROW_FORMATS)["f16"] * np.linalg.norm(expected)
        self.deeds.update(recall=context.stats.page_ins, exact=self.pool["exact"], failure=self.failures)

    def teardown(self):
        self.traced.close()
        if hasattr(self, "context"):
            check_trace(self.folder / "trace")

    def adopt(self, context):
        self.teardown()
        self.context = context
        self.traced.enter_context(tracing(context, self.folder / "trace", digests=True, text=False))

    @contextmanager
    def injecting(self, fault):
        failures = []
        self.model.device.refusing, self.spy.failing = fault == "host", fault == "policy"
        try:
            yield failures
        except KVFlashError as error:
            assert fault and ("injected" in str(error) or "memory" in str(error))
            failures.append(error)
            self.failures += 1
        finally:
            self.model.device.refusing = self.spy.failing = False


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(host_store, "SLAB_CHUNKS", 2)  # so that there are allocations to refuse


def run_machines(name, model, folder, runs, least):
    machines = []

    def machine():
        machines.append(Machine(model, folder))
        return machines[-1]

    run_state_machine_as_test(own_draws(name)(machine), settings=settings(max_examples=runs, stateful_step_count=14))
    tally = Counter(deed for machine in machines for deed in ["draws", *+machine.deeds])
    check_tally(name, tally, runs, least)


@pytest.mark.hypothesis
@pytest.mark.parametrize("family", QUICK)
def test_any_mix_of_calls_and_failures(family, device, tmp_path):
    least = {"rewind": 0.1, "recall": 0.3, "exact": 0.15, "failure": 0.1}
    run_machines(family, stand_in(family, 32, device), tmp_path, 25, least)


@pytest.mark.slow
@pytest.mark.hypothesis
def test_any_mix_on_a_checkpoint(model, tmp_path):
    run_machines(model.name, model, tmp_path, 10, {"recall": 0.2})


@pytest.mark.parametrize(("guessing", "batch"), [("chains", 1), ("trees", 3)])
def test_a_tour_of_every_rule(hybrid, tmp_path, guessing, batch):
    """A few random runs can miss a rare order of calls, so the orders that matter most are written out."""
    machine = Machine(hybrid, tmp_path)
    pool = {"pool": 56, "chunk": 8, "sinks": 1, "tail": 1, "tau": 5, "kv": "f32", "max_ctx": MAX_CTX, "batch": batch}
    for call, *arguments in [
        (machine.start, pool, QK, guessing, 19),
        (machine.feed_or_generate, Feed(70, 1), "host"),
        (machine.feed_or_generate, Generate(13), None),
        (machine.save_and_load, "host"),
        (machine.save_and_load, None),
        (machine.feed_or_generate, Generate(12, temperature=0.9), None),
        (machine.feed_or_generate, Generate(9), "policy"),
        (machine.pin, Pin(9, 20), None),
        (machine.feed_or_generate, Feed(20, 2, lookahead=True), "policy"),
        (machine.feed_or_generate, Feed(20, 3, lookahead=True), None),
        (machine.unpin, Unpin(0, 12)),
        (machine.feed_or_generate, Generate(9), None),
        (machine.reset, 18),
        (machine.feed_or_generate, Generate(12), None),
    ]:
        call(*arguments)
        machine.it_agrees_with_the_model()
    machine.teardown()
    stats = machine.context.stats
    assert machine.failures == 4 and stats.page_ins and stats.accepted
