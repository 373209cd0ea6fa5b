"""A trace as one web page that steps through it. `trace_page.html` is the page; this fills in its data."""

import json
from collections import deque
from contextlib import suppress
from importlib import resources
from typing import Any

from refimpl.conformance.pagers.judge import Judge
from refimpl.conformance.pagers.rules import BrokenRule
from refimpl.conformance.pagers.trace_format import Line, open_trace, written_score
from refimpl.support.errors import FilePath, KVFlashError
from refimpl.support.output_files import Kind

MOST_STEPS, MOST_CHUNKS = 200_000, 20_000  # beyond these a browser crawls
PAGE = Kind("the page of a trace", rb'<!DOCTYPE html>.*<script id="trace" type="application/json">\{')


def write_page(trace: FilePath, page: FilePath, text: bool = True) -> BrokenRule | None:
    """The page of a wrong trace ends at the line that is wrong. That rule is returned."""
    steps: list[dict[str, Any]] = []
    texts: dict[int, str] = {}
    broken, chunks = None, 0

    def noting_text(line: Line) -> Line:
        if text and line["event"] == "text":
            texts[line["chunk"]] = line["text"]
        return line

    with open_trace(trace) as (header, lines):
        lines = map(noting_text, lines)
        try:
            judge = Judge(header)
            for line, why in judge.follow(lines):
                chunks = max(chunks, judge.ledger.chunks)
                if why:
                    steps.append(line | {"why": why, "scores": [*map(written_score, line.get("scores", []))]})
                if len(steps) > MOST_STEPS or chunks > MOST_CHUNKS:
                    break
        except BrokenRule as error:
            broken = error
            steps.append({"event": "error", "line": error.line, "why": str(error)})
            with suppress(KVFlashError):  # an engine that went wrong may have left half a line
                deque(lines, maxlen=0)  # the texts may come last
    if len(steps) > MOST_STEPS or max(chunks, header.blocks + header.spare) > MOST_CHUNKS:
        raise KVFlashError(
            f"the trace is too large to draw: a page takes {MOST_STEPS:,} moves and {MOST_CHUNKS:,} chunks"
        )

    # With no "<" in it, nothing in the data can end its element or begin another.
    data = json.dumps({"header": header._asdict(), "chunks": chunks, "steps": steps, "texts": texts})
    html = resources.files(__package__).joinpath("trace_page.html").read_text(encoding="utf-8")
    PAGE.write(page, html.replace("TRACE_AS_JSON", data.replace("<", "\\u003c")).encode(), private=True)
    return broken
