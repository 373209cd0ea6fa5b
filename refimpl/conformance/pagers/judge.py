"""The paging rules, as a judge of anyone's trace. Any free block may be used, and tied scores may fall any way.

A cause (`reselect`, `pin`, `rewind`, `restore`) is followed by the moves that it brings about. Only an eviction
comes before its cause, the `open` that it makes room for.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from refimpl.conformance.pagers.ledger import SCORED, UNSCORABLE
from refimpl.conformance.pagers.moves import CheckedLedger
from refimpl.conformance.pagers.rules import BrokenRule, said
from refimpl.conformance.pagers.trace_format import Header, Line, open_trace
from refimpl.conformance.pagers.upcoming import Upcoming
from refimpl.support.errors import FilePath


class Step(NamedTuple):
    line: Line
    why: str


def check_trace(path: FilePath) -> int:
    """Return the number of events. Raises BrokenRule for a wrong trace, and KVFlashError for an unreadable one."""
    with open_trace(path) as (header, lines):
        return sum(1 for _ in Judge(header).follow(lines))


class Judge:
    _countdown: int | None  # None until the trace has given one
    _restart_is_due: bool

    def __init__(self, header: Header) -> None:
        self.header = header
        self._start_over()
        self._check_pool_size(header.line, pins=0)

    def follow(self, lines: Iterable[Line]) -> Iterator[Step]:
        """Give back each line that is right, with the reason for it. The lines must not end in mid-change."""
        self._upcoming = Upcoming(lines)
        while line := self._upcoming.peek():
            yield from getattr(self, f"_on_{line['event']}")(self._upcoming.take())

    # One method for each event that can begin a change.

    def _on_open(self, line: Line) -> Iterator[Step]:
        self._begin_opening(line)
        if self.ledger.is_full:
            victim = "a larger cache" if self.header.full_cache else f"a page_out of {self._victim()} first"
            raise BrokenRule(line["line"], "block", f"{said(line)}, and the pool is full", victim)
        yield self._open(line, evicted=None)

    def _on_page_out(self, line: Line) -> Iterator[Step]:
        if self.header.full_cache or not self.ledger.is_full:
            raise BrokenRule(line["line"], "cause", said(line), "no eviction while no chunk lacks a block")
        self._begin_opening(line)
        yield self._evict(line, f"chunk {self.ledger.chunks - 1} opens")
        opening = self._upcoming.expect("open", "cause", f"the open of chunk {self.ledger.chunks - 1}")
        yield self._open(opening, evicted=line["chunk"])

    def _on_page_in(self, line: Line) -> Iterator[Step]:
        raise BrokenRule(line["line"], "cause", said(line), "no page_in: nothing is waiting to be recalled")

    def _on_reselect(self, line: Line) -> Iterator[Step]:
        ledger, scores = self.ledger, line["scores"]
        ledger.move_to(line)
        if len(scores) != ledger.chunks:
            raise BrokenRule(line["line"], "reselect", f"{len(scores)} scores", f"{ledger.chunks}, one for each chunk")
        if self._restart_is_due:
            raise BrokenRule(line["line"], "countdown", said(line), "a new countdown after the last reselect")
        self._restart_is_due = self._countdown is not None
        if self._countdown and not line.get("lookahead"):
            raise BrokenRule(line["line"], "countdown", said(line), f"{self._countdown} more generated tokens first")
        if len(ledger.block_of) == ledger.chunks:
            yield Step(line, "Every chunk is resident, so the reselect is skipped and its scores are not kept.")
            return
        ledger.rescore({chunk: score for chunk, score in enumerate(scores) if not ledger.protection(chunk)})
        ledger.chunks_at_reselect = ledger.chunks
        self._forbid_rewinds()
        room = self.header.blocks - (ledger.chunks - len(ledger.scores))
        occasion = "A question is about to be read" if line.get("lookahead") else "A reselect is due"
        yield Step(line, f"{occasion}. Of the {len(ledger.scores)} unprotected chunks, the best {room} get a block.")
        yield from self._swap_to_the_best(room)

    def _on_pin(self, line: Line) -> Iterator[Step]:
        ledger = self.ledger
        ledger.move_to(line)
        chunks = range(line["start"] // self.header.chunk, ledger.chunks_in(line["stop"]))
        absent = set()
        if not self.header.full_cache:
            self._check_pool_size(line["line"], len(chunks))  # before the set is made, as a range can be vast
            ledger.pinned.update(chunks)
            self._check_pool_size(line["line"], len(ledger.pinned))
            absent = {chunk for chunk in chunks if chunk < ledger.chunks and chunk not in ledger.block_of}
        self._forbid_rewinds()
        yield Step(line, f"Positions {line['start']} to {line['stop'] - 1} must stay resident from now on.")
        while absent:
            if len(ledger.block_of) + len(absent) > self.header.blocks and self._a_page_out_follows():
                yield self._evict(self._upcoming.take(), "a pinned chunk must come back")
            else:
                yield self._recall(absent, "pin", "It has been pinned.")

    def _on_rewind(self, line: Line) -> Iterator[Step]:
        ledger, position = self.ledger, line["position"]
        if position < self._earliest or ledger.chunks_in(position) > ledger.chunks:
            reach = f"{self._earliest} to {ledger.chunks * self.header.chunk}"
            cure = f"a position from {reach}; going back past a reselect or a pin is a restore"
            raise BrokenRule(line["line"], "rewind", said(line), cure)
        absent = set()
        while ledger.chunks > ledger.chunks_in(position):
            ledger.chunks -= 1
            absent.add(self._evicted.pop())
            ledger.digests.pop(ledger.chunks, None)
            if ledger.chunks in ledger.block_of:
                ledger.vacate(ledger.chunks)
        ledger.digests.pop(position // self.header.chunk, None)  # it can be written again
        ledger.position = position
        yield Step(line, f"Everything from position {position} on is taken back, as after a lookahead's probe.")
        wanted = {chunk for chunk in absent if chunk is not None and chunk < ledger.chunks}
        while wanted:
            yield self._recall(wanted, "rewind", "The chunk that took its place has been taken back.")

    def _on_restore(self, line: Line) -> Iterator[Step]:
        self._start_over()
        ledger, header = self.ledger, self.header
        ledger.position, ledger.chunks = line["position"], ledger.chunks_in(line["position"])
        ledger.pinned = set(line.get("pinned", []))
        ledger.rescore(dict(zip(line.get("scored", []), line.get("scores", []), strict=True)))
        self._forbid_rewinds()
        self._check_pool_size(line["line"], len(ledger.pinned))
        if len(ledger.scores) != len(line.get("scored", [])) or max(ledger.scores, default=-1) >= ledger.chunks:
            raise BrokenRule(line["line"], "reselect", said(line), "one score at most for each chunk of the text")
        if header.full_cache and ledger.chunks > header.blocks:
            raise BrokenRule(line["line"], "pool-size", f"{ledger.chunks} chunks", f"at most {header.blocks}")
        yield Step(line, f"The pool is emptied, and the text starts again with {ledger.position} tokens.")
        for _ in range(min(ledger.chunks, header.blocks)):
            move = self._upcoming.expect("page_in", "cause", "a page_in for each chunk that is to be resident")
            ledger.page_in(move)
            yield Step(move, "It was resident in the state that is restored.")
        sinks, tail = range(ledger.chunks)[: header.sinks], range(ledger.chunks)[-1 - header.tail :]
        for chunk in [*sinks, *tail, *sorted(ledger.pinned)]:
            if chunk < ledger.chunks and chunk not in ledger.block_of:
                found = f"a restore without chunk {chunk}, which is {ledger.protection(chunk)}"
                raise BrokenRule(line["line"], "protected", found, f"a page_in of chunk {chunk}")

    def _on_countdown(self, line: Line) -> Iterator[Step]:
        self.ledger.move_to(line)
        if line["tokens"] < self.header.tau:
            raise BrokenRule(line["line"], "countdown", f"{line['tokens']} tokens", f"at least {self.header.tau}")
        self._countdown, self._restart_is_due = line["tokens"], False
        yield Step(line, "")

    def _on_generate(self, line: Line) -> Iterator[Step]:
        if line["position"] <= self.ledger.position:
            raise BrokenRule(line["line"], "position", said(line), f"a position of at least {self.ledger.position + 1}")
        self.ledger.move_to(line)
        if self._countdown == 0 or self._restart_is_due:
            expected = "a new countdown" if self._restart_is_due else "a reselect, or at least a new countdown"
            raise BrokenRule(line["line"], "countdown", "a generated token", expected)
        self._countdown = self._countdown and self._countdown - 1
        yield Step(line, "")

    def _on_text(self, line: Line) -> Iterator[Step]:
        yield Step(line, "")

    # The moves.

    def _begin_opening(self, line: Line) -> None:
        start = self.ledger.chunks * self.header.chunk
        if line["position"] != start:
            rule = "position" if line["event"] == "open" else "cause"
            raise BrokenRule(line["line"], rule, said(line), f"chunk {self.ledger.chunks} to open at position {start}")
        self.ledger.position = start
        self.ledger.advance_head()

    def _open(self, line: Line, evicted: int | None) -> Step:
        if line["chunk"] != self.ledger.chunks - 1:
            raise BrokenRule(line["line"], "position", said(line), f"the open of chunk {self.ledger.chunks - 1}")
        self.ledger.take_block(line)
        self._evicted.append(evicted)
        return Step(line, "Its first token is being written.")

    def _evict(self, line: Line, occasion: str) -> Step:
        ledger = self.ledger
        ledger.check_may_leave(line)
        if self.header.victim == "any":
            ledger.page_out(line)
            return Step(line, f"No block is free when {occasion}. Of the unprotected chunks, the engine chose it.")
        if (rank := ledger.rank(line["chunk"])) != ledger.rank(ledger.next_to_leave()):
            found = f"a page_out of {ledger.described(line['chunk'])}"
            cure = 'or "victim": "any" in the header, if your engine chooses by a rule of its own'
            raise BrokenRule(line["line"], "victim", found, f"a page_out of {self._victim()}; {cure}")
        ledger.page_out(line)
        reasons = {UNSCORABLE: "its score is NaN", SCORED: f"it has the lowest score, {rank[1]:.4g}"}
        reason = reasons.get(rank[0], "it is the oldest, and none has a score")
        return Step(line, f"No block is free when {occasion}. Of the unprotected chunks, {reason}.")

    def _swap_to_the_best(self, room: int) -> Iterator[Step]:
        """Chunks that tie with the last to get a block are eligible for one, and only those above it are certain."""
        ledger = self.ledger
        ranked = sorted(ledger.scores, key=ledger.rank, reverse=True)
        cutoff = ledger.rank(ranked[room - 1])
        eligible = {chunk for chunk in ranked if ledger.rank(chunk) >= cutoff}
        certain = eligible if len(eligible) == room else {chunk for chunk in eligible if ledger.rank(chunk) > cutoff}
        losers = (ledger.scores.keys() - eligible) & ledger.block_of.keys()
        owed = certain - ledger.block_of.keys()
        last = f"the last block goes to {ledger.described(ranked[room - 1])}"

        while self._a_page_out_follows():
            if ledger.is_full and not (losers or owed) and self._upcoming.is_next("open", 1):
                break  # the reselect is done, and this one makes room for a chunk
            ledger.check_may_leave(line := self._upcoming.take())
            if line["chunk"] in certain:
                found = f"a page_out of {ledger.described(line['chunk'])}, which is among the best {room}"
                expected = f"a page_out of {ledger.described(min(losers))}" if losers else "it to stay"
                raise BrokenRule(line["line"], "reselect", found, expected)
            ledger.page_out(line)
            losers.discard(line["chunk"])
            yield Step(line, f"Its score, {ledger.scores[line['chunk']]:.4g}, is not among the best {room}.")
        if losers or len(ledger.block_of) + len(owed) > self.header.blocks:
            leaver = ledger.described(min(losers) if losers else ledger.next_to_leave())
            raise self._upcoming.unexpected("reselect", f"a page_out of {leaver}: {last}")

        optional = eligible - certain - ledger.block_of.keys()
        while not ledger.is_full:
            free_choice = len(ledger.block_of) + len(owed) < self.header.blocks
            wanted = optional if free_choice and self._upcoming.peek().get("chunk") not in owed else owed
            line, _ = self._recall(wanted, "reselect", "")
            yield Step(line, f"Its score, {ledger.scores[line['chunk']]:.4g}, is among the best {room}.")

    def _recall(self, wanted: set[int], rule: str, why: str) -> Step:
        """The next line must bring in one of these chunks, which is then crossed off."""
        if not self._upcoming.is_next("page_in") or self._upcoming.peek()["chunk"] not in wanted:
            chunks = ", ".join(map(self.ledger.described, sorted(wanted)[:3])) + (", ..." if len(wanted) > 3 else "")
            raise self._upcoming.unexpected(rule, f"a page_in of {'one of ' if len(wanted) > 1 else ''}{chunks}")
        self.ledger.page_in(line := self._upcoming.take())
        wanted.remove(line["chunk"])
        return Step(line, why)

    def _check_pool_size(self, number: int, pins: int) -> None:
        header = self.header
        if header.tail < 1:
            raise BrokenRule(number, "pool-size", "a tail of 0", "at least 1")
        if not header.full_cache and header.blocks < (needed := header.sinks + header.tail + 2 + pins):
            found = f"{header.blocks} blocks, with {pins} chunks pinned"
            raise BrokenRule(number, "pool-size", found, f"at least {needed} blocks, or a refusal")

    def _a_page_out_follows(self) -> bool:
        """At another position it would belong to a later change."""
        return self._upcoming.is_next("page_out") and self._upcoming.peek()["position"] == self.ledger.position

    def _start_over(self) -> None:
        self.ledger = CheckedLedger(self.header)
        self._countdown, self._restart_is_due = None, False
        self._forbid_rewinds()

    def _forbid_rewinds(self) -> None:
        self._earliest = self.ledger.position
        self._evicted: list[int | None] = []  # by each chunk that has opened since

    def _victim(self) -> str:
        if self.header.victim == "any":
            return "an unprotected chunk"
        return self.ledger.described(self.ledger.next_to_leave())
