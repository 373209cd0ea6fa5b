"""A stateful test of anyone's pager. It writes the pager's answers down as a trace, and has that judged."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from refimpl.conformance import strategies
from refimpl.conformance.pagers.judge import Judge
from refimpl.conformance.pagers.rules import BrokenRule
from refimpl.conformance.pagers.trace_format import Header, read_event
from refimpl.conformance.search import seeded

Moves = Iterable[tuple[str, int, int]]  # "open", "page_out" or "page_in"; the chunk; the block

# Runs that chance seldom finds, on 6 blocks of 4 with a tail of 2.
NAN, INF = math.nan, math.inf
HARD_RUNS: list[list[tuple[Any, ...]]] = [
    [("append", 24), ("reselect", [0, 9, 1, 0, 0, 0]), ("append", 8)],  # a skipped reselect's scores do not count
    [("append", 32), ("reselect", [0, 5, NAN, -INF, NAN, 0, 0, 0]), ("append", 8)],  # NaN is below minus infinity
    [("append", 32), ("reselect", [0, -3, -2, NAN, -9, 0, 0, 0]), ("append", 16)],  # and no score is above any
    [("append", 32), ("reselect", [0, 1, 2, 9, 8, 0, 0, 0]), ("pin", 4, 8), ("pin", 8, 9), ("append", 16)],
    [("pin", 8, 12), ("append", 40)],
]


def check_pager(make_pager: Callable[..., Any], *, examples: int = 100) -> None:
    """Raise BrokenRule, with the calls that led to it, unless the pager follows the rules."""
    for calls in HARD_RUNS:
        run = _Run(make_pager, {"blocks": 6, "chunk": 4, "sinks": 1, "tail": 2})
        for name, *arguments in calls:
            getattr(run, name)(*arguments)
    run_state_machine_as_test(pager_machine(make_pager), settings=seeded(examples))


def pager_machine(make_pager: Callable[..., Any]) -> type[RuleBasedStateMachine]:
    """`make_pager(blocks=, chunk=, sinks=, tail=)` gives an object like `PageTable`.

    Its `append(count)`, `reselect(scores)` and `pin(start, stop)` return their moves, in order. A pin that would
    leave nothing to evict must raise, and change nothing.
    """

    class PagerMachine(RuleBasedStateMachine):
        @initialize(pool=strategies.pools(), chunks=st.integers(0, 12))
        def start(self, pool: dict[str, int], chunks: int) -> None:
            self.run, self.size = _Run(make_pager, pool), pool["chunk"]
            self.append(chunks, tokens=1)

        @rule(chunks=st.integers(0, 3), tokens=st.integers(1, 4))
        def append(self, chunks: int, tokens: int) -> None:
            self.run.append(chunks * self.size + tokens)

        @rule(data=st.data())
        def reselect(self, data: st.DataObject) -> None:
            self.run.reselect(data.draw(strategies.scores(self.run.judge.ledger.chunks), label="scores"))

        @rule(chunk=st.integers(0, 16), row=st.integers(0, 3), count=st.integers(1, 5))
        def pin(self, chunk: int, row: int, count: int) -> None:
            self.run.pin(chunk * self.size + row, chunk * self.size + row + count)

    return PagerMachine


class _Run:
    """One run of a pager under the judge. Each call is a line of a failure's story, and a broken rule names it."""

    def __init__(self, make_pager: Callable[..., Any], pool: dict[str, Any]) -> None:
        self.pager, self.header, self.length = make_pager(**pool), Header(**pool), 0
        self.judge = Judge(self.header)
        self.story = [f"a pager with {', '.join(f'{name}={value}' for name, value in pool.items())}"]

    def append(self, count: int) -> None:
        position, lines = self.judge.ledger.chunks * self.header.chunk, []
        for move in self._call("append", count):
            lines += _lines([move], position)
            position += self.header.chunk if move[0] == "open" else 0
        self.length += count
        self._judge([*lines, {"event": "generate", "position": self.length}])

    def reselect(self, scores: list[float]) -> None:
        moves = _lines(self._call("reselect", [float(score) for score in scores]), self.length)
        self._judge([{"event": "reselect", "position": self.length, "scores": scores}, *moves])

    def pin(self, start: int, stop: int) -> None:
        header = self.header
        pinned = self.judge.ledger.pinned | {position // header.chunk for position in range(start, stop)}
        try:
            moves = _lines(self._call("pin", start, stop), self.length)
        except Exception as error:
            self.story[-1] += f" raised {error!r}"
            if header.sinks + header.tail + 2 + len(pinned) <= header.blocks:
                broken = BrokenRule(len(self.story), "pin", "a refusal", f"room for {len(pinned)} pinned chunks")
                raise self._told(broken) from error
        else:
            self._judge([{"event": "pin", "position": self.length, "start": start, "stop": stop}, *moves])

    def _call(self, name: str, *arguments: object) -> list[tuple[str, int, int]]:
        self.story.append(f"{name}({', '.join(map(repr, arguments))})")
        try:
            answer = getattr(self.pager, name)(*arguments)
            if answer is None:
                raise TypeError(f"{name} must return a list of moves, and returned None")
            moves = [(kind, int(chunk), int(block)) for kind, chunk, block in answer]
        except Exception as error:
            self._told(error)
            raise
        self.story[-1] += f" -> {moves}"
        return moves

    def _judge(self, lines: list[dict[str, Any]]) -> None:
        try:
            list(self.judge.follow(read_event(len(self.story), line) for line in lines))
        except BrokenRule as broken:
            self._told(broken)
            raise

    def _told(self, error: Exception) -> Exception:
        error.add_note("\n".join(f"line {number}: {line}" for number, line in enumerate(self.story, 1)))
        return error


def _lines(moves: Moves, position: int) -> list[dict[str, Any]]:
    return [{"event": kind, "position": position, "chunk": chunk, "block": block} for kind, chunk, block in moves]
