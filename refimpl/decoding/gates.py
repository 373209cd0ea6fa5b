"""Gates decide when speculating is not worth it. They change the speed, never the tokens."""

import time
from collections.abc import Callable

import numpy as np

from refimpl.ops.types import Array
from refimpl.support.errors import KVFlashError


class Gate:
    """A gate that is always open. It is asked before each pass of the target, and told how long that took."""

    name: str | None = None

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock

    def begin(self, max_tokens: int) -> None:
        """A request starts."""

    def is_open(self, logits: Array) -> bool:
        """`logits` [V], on the device, are those that chose the token which is about to be run."""
        return True

    def after_plain_step(self, seconds: float, guessing_seconds: float) -> None:
        """A token was run alone, in `seconds`. The proposer may have spent `guessing_seconds` and offered nothing."""

    def after_round(self, tokens: int, seconds: float) -> None:
        """A round of guessing and verifying committed this many tokens."""


class EntropyGate(Gate):
    """A gate that closes for the rest of the request once the target is unsure, and so hard to guess."""

    name = "entropy"
    NEAR_TIE, CONFIDENT, SUSTAIN = 0.45, 0.90, 2

    def begin(self, max_tokens: int) -> None:
        self._confidence, self._streak, self._has_run, self._tripped = 1.0, 0, False, False

    def is_open(self, logits: Array) -> bool:
        if not self._tripped:
            top = 1 / float(np.exp(logits - logits.max()).sum())
            self._confidence = (self._confidence + top) / 2
            self._streak = self._streak + 1 if self._confidence < self.CONFIDENT else 0
            self._tripped = self._has_run and (top < self.NEAR_TIE or self._streak >= self.SUSTAIN)
        return not self._tripped

    def after_round(self, tokens: int, seconds: float) -> None:
        self._has_run = True


class EmaGate(Gate):
    """A gate that closes while rounds are slower than plain steps would be, and tries again at growing intervals."""

    name = "ema"
    START, MARGIN, SUSTAIN, WARMUP = 2.0, 1.0, 3, 2
    TIMED_STEPS = 3  # the first is cold, and does not count
    SHORTEST = 0.0005  # seconds; a shorter time is mostly noise
    FIRST_PAUSE, LONGEST_PAUSE = 32, 1024  # tokens

    step_seconds: float | None = None  # of a plain step: timed at first, and again during pauses

    def begin(self, max_tokens: int) -> None:
        self._speedup, self._streak, self._rounds = self.START, 0, 0
        self._pause = max_tokens if max_tokens <= self.TIMED_STEPS else 0
        self._next_pause = self.FIRST_PAUSE
        self._timings: list[float] = []

    def is_open(self, logits: Array) -> bool:
        return self.step_seconds is not None and self._pause == 0

    def after_plain_step(self, seconds: float, guessing_seconds: float) -> None:
        if self._pause and self.step_seconds and seconds >= self.SHORTEST:  # an exact step slows as the text grows
            self.step_seconds = (self.step_seconds + seconds) / 2
        self._pause = max(self._pause - 1, 0)
        if self.step_seconds is None:
            self._timings.append(seconds)
            if len(self._timings) == self.TIMED_STEPS:
                mean = float(np.mean(self._timings[1:]))
                self.step_seconds = mean if mean >= self.SHORTEST else 0.005
        elif guessing_seconds > self.step_seconds / 10:  # offering nothing is harmless only if it is quick
            self.after_round(1, seconds + guessing_seconds)

    def after_round(self, tokens: int, seconds: float) -> None:
        speedup = tokens * self.step_seconds / seconds if self.step_seconds and seconds > 0 else self.START
        self._speedup = (self._speedup + speedup) / 2
        self._rounds += 1
        if self._speedup >= self.MARGIN:
            self._streak, self._next_pause = 0, self.FIRST_PAUSE
            return
        self._streak += 1
        if self._rounds >= self.WARMUP and self._streak >= self.SUSTAIN:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, self.LONGEST_PAUSE)
            # The next try starts from break-even and gets two rounds, as a proposer may spend one on catching up.
            self._speedup, self._streak = self.MARGIN, self.SUSTAIN - 2


GATES = {gate.name: gate for gate in (EmaGate, EntropyGate, Gate)}


def make_gate(gate: object, proposer: object = None) -> Gate:
    """The gate "auto" is "ema", unless the proposer limits itself: with no clock, runs repeat bit for bit."""
    if gate == "auto":
        gate = None if getattr(proposer, "self_limiting", False) else "ema"
    if isinstance(gate, Gate):
        return gate
    if not isinstance(gate, str | None) or gate not in GATES:
        raise KVFlashError(f'unknown gate {gate!r}; choose "auto", "ema", "entropy" or None')
    return GATES[gate]()
