"""The paging rules, as a judge of anyone's trace. Any free block may be used, and tied scores may fall any way.

A cause (`reselect`, `pin`, `rewind`, `restore`) is followed by the moves that it brings about. Only an eviction
comes before its cause, the `open` that it makes room for.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from refimpl.conformance.ledger import SCORED, UNSCORABLE, Ledger
from refimpl.conformance.trace_format import Header, Line, open_trace
from refimpl.paging.snapshot import FilePath

RULES = {
    "pool-size": "the pool has room for the sinks, the tail, the head, the pins and one chunk more",
    "position": "a chunk opens with its first token, and only a rewind or a restore goes back",
    "block": "a chunk takes a free block of the pool, and leaves the one that it is in",
    "cause": "a chunk moves only for an open, a reselect, a pin, a rewind or a restore",
    "protected": "the sinks, the tail, the head and pinned chunks stay resident",
    "victim": "first to leave is a NaN score, then the lowest score, then the oldest chunk without one",
    "reselect": "a reselect fills the unprotected blocks with the best scores, and its page-outs go first",
    "pin": "a pin recalls its absent chunks at once",
    "rewind": "a rewind brings back what the chunks that it closes had evicted",
    "countdown": "a reselect comes when the countdown, of at least tau generated tokens, has run out",
    "round-trip": "a complete chunk keeps its bytes",
}


class BrokenRule(AssertionError):
    """The first thing that is wrong in a trace. `rule` is a key of RULES."""

    def __init__(self, line: int, rule: str, found: str, expected: str) -> None:
        super().__init__(line, rule, found, expected)
        self.line, self.rule, self.found, self.expected = line, rule, found, expected

    def __str__(self) -> str:
        return (
            f"line {self.line} breaks the rule `{self.rule}`: {RULES[self.rule]}\n"
            f"  found:    {self.found}\n  expected: {self.expected}"
        )


class Step(NamedTuple):
    line: Line
    why: str


def check_trace(path: FilePath) -> int:
    """Return the number of events. Raises BrokenRule for a wrong trace, and KVFlashError for an unreadable one."""
    with open_trace(path) as (header, lines):
        return sum(1 for _ in Judge(header).follow(lines))


class Judge:
    _countdown: int | None  # None until the trace has given one

    def __init__(self, header: Header) -> None:
        self.header = header
        self._start_over()
        self._check_pool_size(header.line, pins=0)

    def follow(self, lines: Iterable[Line]) -> Iterator[Step]:
        """Give back each line that is right, with the reason for it. The lines must not end in mid-change."""
        self._lines, self._ahead = iter(lines), deque[Line]()
        while line := self._peek():
            yield from getattr(self, f"_on_{line['event']}")(self._take())

    # One method for each event that can begin a change.

    def _on_open(self, line: Line) -> Iterator[Step]:
        self._begin_opening(line)
        if self.ledger.is_full:
            victim = "a larger cache" if self.header.full_cache else f"a page_out of {self._victim()} first"
            raise BrokenRule(line["line"], "block", f"{_said(line)}, and the pool is full", victim)
        yield self._open(line, evicted=None)

    def _on_page_out(self, line: Line) -> Iterator[Step]:
        if self.header.full_cache or not self.ledger.is_full:
            raise BrokenRule(line["line"], "cause", _said(line), "no eviction while no chunk lacks a block")
        self._begin_opening(line)
        yield self._evict(line, f"chunk {self.ledger.chunks - 1} opens")
        yield self._open(self._expect("open", "cause", f"the open of chunk {self.ledger.chunks - 1}"), line["chunk"])

    def _on_page_in(self, line: Line) -> Iterator[Step]:
        raise BrokenRule(line["line"], "cause", _said(line), "no page_in: nothing is waiting to be recalled")

    def _on_reselect(self, line: Line) -> Iterator[Step]:
        ledger, scores = self.ledger, line["scores"]
        self._move_to(line)
        if len(scores) != ledger.chunks:
            raise BrokenRule(line["line"], "reselect", f"{len(scores)} scores", f"{ledger.chunks}, one for each chunk")
        if self._countdown and not line.get("lookahead"):
            raise BrokenRule(line["line"], "countdown", _said(line), f"{self._countdown} more generated tokens first")
        if len(ledger.block_of) == ledger.chunks:
            yield Step(line, "Every chunk is resident, so the reselect is skipped and its scores are not kept.")
            return
        ledger.rescore({chunk: score for chunk, score in enumerate(scores) if not ledger.protection(chunk)})
        self._forbid_rewinds()
        room = self.header.blocks - (ledger.chunks - len(ledger.scores))
        occasion = "A question is about to be read" if line.get("lookahead") else "A reselect is due"
        yield Step(line, f"{occasion}. Of the {len(ledger.scores)} unprotected chunks, the best {room} get a block.")
        yield from self._swap_to_the_best(room)

    def _on_pin(self, line: Line) -> Iterator[Step]:
        ledger = self.ledger
        self._move_to(line)
        chunks = range(line["start"] // self.header.chunk, ledger.chunks_in(line["stop"]))
        self._check_pool_size(line["line"], len(chunks))  # before the set is made, as a range can be vast
        if not self.header.full_cache:
            ledger.pinned.update(chunks)
            self._check_pool_size(line["line"], len(ledger.pinned))
        self._forbid_rewinds()
        yield Step(line, f"Positions {line['start']} to {line['stop'] - 1} must stay resident from now on.")
        absent = (
            set() if self.header.full_cache else {c for c in chunks if c < ledger.chunks and c not in ledger.block_of}
        )
        while absent:
            if len(ledger.block_of) + len(absent) > self.header.blocks and self._next_is("page_out"):
                yield self._evict(self._take(), "a pinned chunk must come back")
            else:
                yield self._recall(absent, "pin", "It has been pinned.")

    def _on_rewind(self, line: Line) -> Iterator[Step]:
        ledger, position = self.ledger, line["position"]
        if position < self._earliest or ledger.chunks_in(position) > ledger.chunks:
            reach = f"{self._earliest} to {ledger.chunks * self.header.chunk}"
            cure = f"a position from {reach}; going back past a reselect or a pin is a restore"
            raise BrokenRule(line["line"], "rewind", _said(line), cure)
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
        if header.full_cache and ledger.chunks > header.blocks:
            raise BrokenRule(line["line"], "pool-size", f"{ledger.chunks} chunks", f"at most {header.blocks}")
        yield Step(line, f"The pool is emptied, and the text starts again with {ledger.position} tokens.")
        for _ in range(min(ledger.chunks, header.blocks)):
            move = self._expect("page_in", "cause", "a page_in for each chunk that is resident after a restore")
            yield self._page_in(move, "It was resident in the state that is restored.")
        ends = [
            *range(min(header.sinks, ledger.chunks)),
            *range(max(ledger.chunks - 1 - header.tail, 0), ledger.chunks),
        ]
        for chunk in [*ends, *sorted(ledger.pinned)]:
            if chunk < ledger.chunks and chunk not in ledger.block_of:
                found = f"a restore without chunk {chunk}, which is {ledger.protection(chunk)}"
                raise BrokenRule(line["line"], "protected", found, f"a page_in of chunk {chunk}")

    def _on_countdown(self, line: Line) -> Iterator[Step]:
        self._move_to(line)
        if line["tokens"] < self.header.tau:
            raise BrokenRule(line["line"], "countdown", f"{line['tokens']} tokens", f"at least {self.header.tau}")
        self._countdown = line["tokens"]
        yield Step(line, "")

    def _on_generate(self, line: Line) -> Iterator[Step]:
        self._move_to(line)
        if self._countdown == 0:
            raise BrokenRule(line["line"], "countdown", "a generated token", "a reselect, or at least a new countdown")
        self._countdown = self._countdown and self._countdown - 1
        yield Step(line, "")

    def _on_text(self, line: Line) -> Iterator[Step]:
        yield Step(line, "")

    # The moves.

    def _begin_opening(self, line: Line) -> None:
        start = self.ledger.chunks * self.header.chunk
        if line["position"] != start:
            rule = "position" if line["event"] == "open" else "cause"
            raise BrokenRule(line["line"], rule, _said(line), f"chunk {self.ledger.chunks} to open at position {start}")
        self.ledger.position = start
        self.ledger.advance_head()

    def _open(self, line: Line, evicted: int | None) -> Step:
        if line["chunk"] != self.ledger.chunks - 1:
            raise BrokenRule(line["line"], "position", _said(line), f"the open of chunk {self.ledger.chunks - 1}")
        self._place(line)
        self._evicted.append(evicted)
        return Step(line, "Its first token is being written.")

    def _evict(self, line: Line, occasion: str) -> Step:
        ledger = self.ledger
        self._check_may_leave(line)
        if (rank := ledger.rank(line["chunk"])) != ledger.rank(ledger.next_to_leave()):
            found = f"a page_out of {ledger.described(line['chunk'])}"
            raise BrokenRule(line["line"], "victim", found, f"a page_out of {self._victim()}")
        self._page_out(line)
        reasons = {UNSCORABLE: "its score is NaN", SCORED: f"it has the lowest score, {rank[1]:.4g}"}
        reason = reasons.get(rank[0], "it is the oldest, and none has a score")
        return Step(line, f"No block is free when {occasion}. Of the unprotected chunks, {reason}.")

    def _swap_to_the_best(self, room: int) -> Iterator[Step]:
        ledger = self.ledger
        ranked = sorted(ledger.scores, key=ledger.rank, reverse=True)
        cutoff = ledger.rank(ranked[room - 1])
        eligible = {chunk for chunk in ranked if ledger.rank(chunk) >= cutoff}
        certain = eligible if len(eligible) == room else {chunk for chunk in eligible if ledger.rank(chunk) > cutoff}
        losers = (ledger.scores.keys() - eligible) & ledger.block_of.keys()
        owed = certain - ledger.block_of.keys()
        last = f"the last block goes to {ledger.described(ranked[room - 1])}"

        while self._next_is("page_out") and (losers or owed or not ledger.is_full or not self._next_is("open", 1)):
            if not (losers or owed) and ledger.is_full and self._ahead[0]["position"] != ledger.position:
                break  # it belongs to whatever comes next
            self._check_may_leave(line := self._take())
            if line["chunk"] in certain:
                found = f"a page_out of {ledger.described(line['chunk'])}"
                raise BrokenRule(line["line"], "reselect", found, f"it to stay: {last}")
            self._page_out(line)
            losers.discard(line["chunk"])
            yield Step(line, f"Its score, {ledger.scores[line['chunk']]:.4g}, is not among the best {room}.")
        if losers or len(ledger.block_of) + len(owed) > self.header.blocks:
            leaver = ledger.described(min(losers) if losers else ledger.next_to_leave())
            raise self._unexpected("reselect", f"a page_out of {leaver}: {last}")

        optional = eligible - certain - ledger.block_of.keys()
        while not ledger.is_full:
            free_choice = len(ledger.block_of) + len(owed) < self.header.blocks
            wanted = optional if free_choice and (self._peek() or {}).get("chunk") not in owed else owed
            line, _ = self._recall(wanted, "reselect", "")
            yield Step(line, f"Its score, {ledger.scores[line['chunk']]:.4g}, is among the best {room}.")

    def _recall(self, wanted: set[int], rule: str, why: str) -> Step:
        """The next line must bring in one of these chunks, which is then crossed off."""
        if not self._next_is("page_in") or self._ahead[0]["chunk"] not in wanted:
            chunks = ", ".join(map(self.ledger.described, sorted(wanted)[:3])) + (", ..." if len(wanted) > 3 else "")
            raise self._unexpected(rule, f"a page_in of {'one of ' if len(wanted) > 1 else ''}{chunks}")
        wanted.remove(self._ahead[0]["chunk"])
        return self._page_in(self._take(), why)

    def _page_in(self, line: Line, why: str) -> Step:
        if not 0 <= line["chunk"] < self.ledger.chunks or line["chunk"] in self.ledger.block_of:
            raise BrokenRule(line["line"], "block", _said(line), "a chunk that is on the host")
        self._place(line)
        self._check_digest(line)
        return Step(line, why)

    def _page_out(self, line: Line) -> None:
        self._check_digest(line)
        self.ledger.vacate(line["chunk"])

    def _place(self, line: Line) -> None:
        ledger, block, blocks = self.ledger, line["block"], self.header.blocks + self.header.spare
        self._check_same_position(line)
        if not 0 <= block < blocks:
            raise BrokenRule(line["line"], "block", _said(line), f"a block from 0 to {blocks - 1}")
        if block in ledger.chunk_in:
            found = f"{_said(line)}, which holds chunk {ledger.chunk_in[block]}"
            raise BrokenRule(line["line"], "block", found, "a free block")
        if ledger.is_full:
            raise BrokenRule(line["line"], "block", f"{_said(line)}, and the pool is full", "a page_out first")
        ledger.place(line["chunk"], block)

    # Checks that several events share.

    def _check_may_leave(self, line: Line) -> None:
        ledger, chunk = self.ledger, line["chunk"]
        self._check_same_position(line)
        if ledger.block_of.get(chunk) != line["block"]:
            where = f"block {ledger.block_of[chunk]}, where it is" if chunk in ledger.block_of else "a resident chunk"
            raise BrokenRule(line["line"], "block", _said(line), where)
        if protection := ledger.protection(chunk):
            raise BrokenRule(line["line"], "protected", f"{_said(line)}; it is {protection}", "an unprotected chunk")

    def _check_digest(self, line: Line) -> None:
        if "digest" in line and (line["chunk"] + 1) * self.header.chunk <= self.ledger.position:
            digest, number = self.ledger.digests.setdefault(line["chunk"], (line["digest"], line["line"]))
            if digest != line["digest"]:
                found = f"chunk {line['chunk']} with the digest {line['digest'][:80]!a}"
                raise BrokenRule(line["line"], "round-trip", found, f"{digest[:80]!a}, as on line {number}")

    def _check_same_position(self, line: Line) -> None:
        if line["position"] != self.ledger.position:
            expected = f"position {self.ledger.position}, that of the change which it is part of"
            raise BrokenRule(line["line"], "position", _said(line), expected)

    def _check_pool_size(self, number: int, pins: int) -> None:
        header = self.header
        if header.tail < 1:
            raise BrokenRule(number, "pool-size", "a tail of 0", "at least 1")
        if not header.full_cache and header.blocks < (needed := header.sinks + header.tail + 2 + pins):
            found = f"{header.blocks} blocks, with {pins} chunks pinned"
            raise BrokenRule(number, "pool-size", found, f"at least {needed} blocks, or a refusal")

    def _move_to(self, line: Line) -> None:
        """For an event between tokens."""
        ledger, size = self.ledger, self.header.chunk
        least = max(ledger.position, (ledger.chunks - 1) * size + 1)
        if line["position"] > ledger.chunks * size:
            raise BrokenRule(line["line"], "position", _said(line), f"chunk {ledger.chunks} to have been opened")
        if line["position"] < least:
            raise BrokenRule(line["line"], "position", _said(line), f"a position of at least {least}")
        ledger.position = line["position"]

    def _start_over(self) -> None:
        self.ledger = Ledger(self.header)
        self._countdown = None
        self._forbid_rewinds()

    def _forbid_rewinds(self) -> None:
        self._earliest = self.ledger.position
        self._evicted: list[int | None] = []  # by each chunk that has opened since

    def _victim(self) -> str:
        return self.ledger.described(self.ledger.next_to_leave())

    # Reading.

    def _peek(self, skip: int = 0) -> Line | None:
        while len(self._ahead) <= skip and (line := next(self._lines, None)):
            self._ahead.append(line)
        return self._ahead[skip] if skip < len(self._ahead) else None

    def _next_is(self, event: str, skip: int = 0) -> bool:
        return (line := self._peek(skip)) is not None and line["event"] == event

    def _take(self) -> Line:
        self._last = self._ahead.popleft()
        return self._last

    def _expect(self, event: str, rule: str, expected: str) -> Line:
        if not self._next_is(event):
            raise self._unexpected(rule, expected)
        return self._take()

    def _unexpected(self, rule: str, expected: str) -> BrokenRule:
        if line := self._peek():
            return BrokenRule(line["line"], rule, _said(line), expected)
        return BrokenRule(self._last["line"], rule, "nothing after this line", expected)


def _said(line: Line) -> str:
    words = line["event"] + (f" of chunk {line['chunk']}" if "chunk" in line else "")
    words += f" at position {line['position']}" if "position" in line else ""
    return words + (f", in block {line['block']}" if "block" in line else "")
