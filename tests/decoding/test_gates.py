"""The gates, on a clock that the test moves."""

import numpy as np
import pytest
from scripts import VOCAB, random_ids
from tiny_checkpoints import tiny_model

from refimpl import Context
from refimpl.decoding.gates import EmaGate, EntropyGate

LOGITS = np.zeros(4)


def timed_gate(timings=(9.0, 0.1, 0.1)):
    gate = EmaGate()
    gate.begin(1000)
    for seconds in timings:
        assert not gate.is_open(LOGITS)
        gate.after_plain_step(seconds, 0.0)
    return gate


def rounds_until_closed(gate, speedup):
    for rounds in range(99):
        if not gate.is_open(LOGITS):
            return rounds
        gate.after_round(1, gate.step_seconds / speedup)


def steps_until_open(gate):
    for steps in range(9999):
        if gate.is_open(LOGITS):
            return steps
        gate.after_plain_step(gate.step_seconds, 0.0)


def test_a_cold_first_step_does_not_count_and_an_instant_one_is_not_believed():
    assert timed_gate().step_seconds == pytest.approx(0.1)
    assert timed_gate([1e-4] * 3).step_seconds == 0.005


def test_it_trips_as_designed_and_retries_at_growing_intervals():
    gate = timed_gate()
    assert rounds_until_closed(gate, 0.6) == 4
    tries = [(steps_until_open(gate), rounds_until_closed(gate, 0.6)) for _ in range(7)]
    assert tries == [(pause, 2) for pause in (32, 64, 128, 256, 512, 1024, 1024)]
    steps_until_open(gate)
    assert rounds_until_closed(gate, 3.0) is None
    assert rounds_until_closed(gate, 0.6) and steps_until_open(gate) == 32


def test_a_short_request_is_plain_and_the_next_starts_afresh():
    gate = timed_gate()
    gate.begin(3)
    assert steps_until_open(gate) == 3
    gate.begin(100)
    assert rounds_until_closed(gate, 0.6) == 4


def test_a_proposer_that_is_slow_to_offer_nothing_trips_it():
    for guessing_seconds, stays_open in [(0.001, True), (0.1, False)]:
        gate = timed_gate()
        for _ in range(9):
            gate.after_plain_step(0.1, guessing_seconds)
        assert gate.is_open(LOGITS) == stays_open


@pytest.mark.parametrize(("tops", "rounds"), [([0.99] * 6, 6), ([0.3, 0.99], 1), ([0.99, 0.4], 1), ([0.8] * 6, 2)])
def test_the_entropy_gate(tops, rounds):
    gate, run = EntropyGate(), 0
    gate.begin(100)
    for top in tops:
        if gate.is_open(np.log([top, *[(1 - top) / 9] * 9])):
            gate.after_round(1, 1.0)
            run += 1
    assert run == rounds


@pytest.mark.parametrize("tree", [None, 6])
def test_a_text_that_turns_guessable_gets_its_speed_back(monkeypatch, tree):
    """A pass takes 1 second and a proposal 1 more. Guesses are wrong up to position 60, and right after it."""
    model, now, asked = tiny_model("llama"), [0.0], []
    options = {"pool": None, "chunk": 16, "tau": 999, "max_ctx": 200}
    plain = Context(model, **options)
    plain.feed(random_ids(16))
    future = plain.tokens + list(plain.generate(150, stop=[]))
    forward = model.forward

    def slow_forward(*arguments):
        now[0] += 1
        return forward(*arguments)

    class Slow:
        def probabilities(self, context, seed, n):
            now[0] += 1
            asked.append(len(context))
            truth = np.array(future[len(context) + 1 :][:n])
            return np.eye(VOCAB)[truth] if len(context) > 60 else 1 - np.eye(VOCAB)[truth]

        def propose(self, context, seed, n):
            return self.probabilities(context, seed, n).argmax(axis=1)

    monkeypatch.setattr(model, "forward", slow_forward)
    context = Context(model, **options, proposer=Slow(), gate=EmaGate(clock=lambda: now[0]), tree=tree)
    context.feed(future[:16])
    for _ in context.generate(150, stop=[]):
        now[0] += 50  # the caller's own time must not count against speculation
    assert context.tokens == future
    assert asked[:7] == [19, 20, 21, 22, 55, 56, 121] and context.stats.accepted > 30


def test_a_pause_times_the_plain_step_again():
    """In exact mode steps slow as the text grows, and against the first timing every round would look like a loss."""
    gate = timed_gate()
    rounds_until_closed(gate, 0.3)
    while not gate.is_open(LOGITS):
        gate.after_plain_step(1.0, 0.0)
    assert gate.step_seconds == pytest.approx(1.0)
