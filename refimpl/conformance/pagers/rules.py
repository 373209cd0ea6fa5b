"""The paging rules by name, and how a broken one is reported."""

from refimpl.conformance.pagers.trace_format import Line

RULES = {
    "pool-size": "the pool has room for the sinks, the tail, the newest chunk, the pins and one more",
    "position": "a chunk opens with its first token, and only a rewind or a restore goes back",
    "block": "a chunk takes a free block of the pool, and leaves the one that it is in",
    "cause": "a chunk moves only for an open, a reselect, a pin, a rewind or a restore",
    "protected": "the sinks, the tail, the newest chunk and pinned chunks stay resident",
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


def said(line: Line) -> str:
    """What a line says, in words."""
    words = line["event"] + (f" of chunk {line['chunk']}" if "chunk" in line else "")
    words += f" at position {line['position']}" if "position" in line else ""
    return words + (f", in block {line['block']}" if "block" in line else "")
