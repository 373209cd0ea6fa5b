"""The check of the learner's own engine: the two halves of `kvflash check`, on pools of several sizes."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from refimpl.conformance import BrokenRule, WrongOutput, check_attention, check_trace
from refimpl.course.grading.verdicts import exercise, require


@exercise
def check_my_engine(make_engine: Callable[..., Any]) -> None:
    for blocks, chunk, sinks, tail in [(6, 4, 1, 2), (7, 3, 2, 1), (8, 2, 0, 3)]:
        engine = make_engine(blocks=blocks, chunk=chunk, sinks=sinks, tail=tail)
        _drive(engine, chunk)
        _judge(engine.trace, f"with {blocks=}, {chunk=}, {sinks=} and {tail=}")
    try:
        with np.errstate(all="ignore"):
            check_attention(engine.attend, examples=0)
    except WrongOutput as wrong:
        raise AssertionError(f"the trace is right, but `attend` fails on {wrong}") from None


def _drive(engine: Any, chunk: int) -> None:
    """The first reselect comes while every chunk is resident, and the others after evictions."""
    rng, length = np.random.default_rng(chunk), 0
    for count in (2 * chunk, 10 * chunk + 1, 0, 2 * chunk - 1, chunk):
        for key, value in rng.standard_normal((count, 2, 8)):
            engine.write(key, value)
        length, start = length + count, len(engine.trace)
        scores = rng.standard_normal(-(-length // chunk)).tolist()
        engine.reselect(list(scores))
        logged = [line.get("scores") for line in engine.trace[start : start + 1]]
        require(logged == [scores], 'a reselect must begin with `self.log("reselect", scores=scores)`.')


def _judge(trace: list[dict[str, Any]], case: str) -> None:
    with TemporaryDirectory() as folder:
        path = Path(folder, "trace.jsonl")
        path.write_text("".join(json.dumps(line, default=int) + "\n" for line in trace))  # NumPy's integers too
        try:
            check_trace(path)
        except BrokenRule as broken:
            raise AssertionError(f"{case}, the trace's {broken}") from None
