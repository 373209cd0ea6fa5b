"""A stateful test of anyone's pager. It writes the pager's answers down as a trace, and has that judged."""

from collections.abc import Callable, Iterable
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from refimpl.conformance import strategies
from refimpl.conformance.search import seeded
from refimpl.conformance.trace_format import Header, read_event
from refimpl.conformance.trace_rules import Judge

Moves = Iterable[tuple[str, int, int]]  # "open", "page_out" or "page_in"; the chunk; the block


def check_pager(make_pager: Callable[..., Any], *, examples: int = 100) -> None:
    """Raise BrokenRule, with the shortest run that Hypothesis can find, unless the pager follows the rules."""
    run_state_machine_as_test(pager_machine(make_pager), settings=seeded(examples))


def pager_machine(make_pager: Callable[..., Any]) -> type[RuleBasedStateMachine]:
    """`make_pager(blocks=, chunk=, sinks=, tail=)` gives an object like `PageTable`.

    Its `append(count)`, `reselect(scores)` and `pin(start, stop)` return their moves, in order. A pin that would
    leave nothing to evict must raise, and change nothing.
    """

    class PagerMachine(RuleBasedStateMachine):
        @initialize(pool=strategies.pools(), chunks=st.integers(0, 12))
        def start(self, pool: dict[str, int], chunks: int) -> None:
            self.pager, self.header = make_pager(**pool), Header(**pool)  # type: ignore[arg-type]
            self.judge, self.lines, self.length = Judge(self.header), 1, 0
            self.append(chunks, tokens=1)

        @rule(chunks=st.integers(0, 3), tokens=st.integers(1, 4))
        def append(self, chunks: int, tokens: int) -> None:
            size = self.header.chunk
            count, position, lines = chunks * size + tokens, self.judge.ledger.chunks * size, []
            for move in self.pager.append(count):
                lines += _lines([move], position)
                position += size if move[0] == "open" else 0
            self.length += count
            self._judge([*lines, {"event": "generate", "position": self.length}])

        @rule(data=st.data())
        def reselect(self, data: st.DataObject) -> None:
            scores = data.draw(strategies.scores(self.judge.ledger.chunks), label="scores")
            moves = _lines(self.pager.reselect(list(scores)), self.length)
            self._judge([{"event": "reselect", "position": self.length, "scores": scores}, *moves])

        @rule(chunk=st.integers(0, 16), row=st.integers(0, 3), count=st.integers(1, 5))
        def pin(self, chunk: int, row: int, count: int) -> None:
            header, start = self.header, chunk * self.header.chunk + row
            pinned = self.judge.ledger.pinned | {position // header.chunk for position in range(start, start + count)}
            try:
                moves = _lines(self.pager.pin(start, start + count), self.length)
            except Exception:
                if header.sinks + header.tail + 2 + len(pinned) <= header.blocks:
                    raise
            else:
                self._judge([{"event": "pin", "position": self.length, "start": start, "stop": start + count}, *moves])

        def _judge(self, lines: list[dict[str, Any]]) -> None:
            events = [read_event(number, line) for number, line in enumerate(lines, self.lines + 1)]
            self.lines += len(events)
            list(self.judge.follow(events))

    return PagerMachine


def _lines(moves: Moves, position: int) -> list[dict[str, Any]]:
    return [
        {"event": kind, "position": position, "chunk": int(chunk), "block": int(block)} for kind, chunk, block in moves
    ]
