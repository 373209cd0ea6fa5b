"""What must hold for a single line, whatever caused it: blocks, positions, protection and digests."""

from refimpl.conformance.pagers.ledger import Ledger
from refimpl.conformance.pagers.rules import BrokenRule, said
from refimpl.conformance.pagers.trace_format import Line


class CheckedLedger(Ledger):
    def page_in(self, line: Line) -> None:
        if not 0 <= line["chunk"] < self.chunks or line["chunk"] in self.block_of:
            raise BrokenRule(line["line"], "block", said(line), "a chunk that is on the host")
        self.take_block(line)
        self._check_digest(line)

    def page_out(self, line: Line) -> None:
        self._check_digest(line)
        self.vacate(line["chunk"])

    def take_block(self, line: Line) -> None:
        block, blocks = line["block"], self.header.blocks + self.header.spare
        self._check_same_position(line)
        if not 0 <= block < blocks:
            raise BrokenRule(line["line"], "block", said(line), f"a block from 0 to {blocks - 1}")
        if block in self.chunk_in:
            found = f"{said(line)}, which holds chunk {self.chunk_in[block]}"
            raise BrokenRule(line["line"], "block", found, "a free block")
        if self.is_full:
            raise BrokenRule(line["line"], "block", f"{said(line)}, and the pool is full", "a page_out first")
        self.place(line["chunk"], block)

    def check_may_leave(self, line: Line) -> None:
        chunk = line["chunk"]
        self._check_same_position(line)
        if self.block_of.get(chunk) != line["block"]:
            where = f"block {self.block_of[chunk]}, where it is" if chunk in self.block_of else "a resident chunk"
            raise BrokenRule(line["line"], "block", said(line), where)
        if protection := self.protection(chunk):
            raise BrokenRule(line["line"], "protected", f"{said(line)}; it is {protection}", "an unprotected chunk")

    def _check_digest(self, line: Line) -> None:
        if "digest" in line and (line["chunk"] + 1) * self.header.chunk <= self.position:
            digest, number = self.digests.setdefault(line["chunk"], (line["digest"], line["line"]))
            if digest != line["digest"]:
                found = f"chunk {line['chunk']} with the digest {line['digest'][:80]!a}"
                raise BrokenRule(line["line"], "round-trip", found, f"{digest[:80]!a}, as on line {number}")

    def _check_same_position(self, line: Line) -> None:
        if line["position"] != self.position:
            expected = f"position {self.position}, that of the change which it is part of"
            raise BrokenRule(line["line"], "position", said(line), expected)

    def move_to(self, line: Line) -> None:
        """For an event between tokens."""
        size = self.header.chunk
        least = max(self.position, (self.chunks - 1) * size + 1)
        if line["position"] > self.chunks * size:
            raise BrokenRule(line["line"], "position", said(line), f"chunk {self.chunks} to have been opened")
        if line["position"] < least:
            raise BrokenRule(line["line"], "position", said(line), f"a position of at least {least}")
        self.position = line["position"]
