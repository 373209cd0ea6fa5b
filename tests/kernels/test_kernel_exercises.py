"""The checks of the kernel exercises: what they pass, what they fail, and the watcher beneath them."""

import contextlib
import io
import re
from pathlib import Path

import pytest

SOLUTIONS = Path(__file__).parents[2] / "tutorials" / "solutions"


def solution(lesson):
    (path,) = SOLUTIONS.glob(f"{lesson}_*.py")
    return path.read_text(encoding="utf-8")


def verdicts(source, times=1):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for _ in range(times):
            exec(source, {})
    return [line for line in printed.getvalue().splitlines() if not line.startswith("global memory")]


BARRIERS = [(lesson, n) for lesson in (12, 13, 14, 15) for n in range(solution(lesson).count("cuda.syncthreads()"))]


@pytest.mark.parametrize(("lesson", "barrier"), BARRIERS)
def test_a_kernel_without_any_one_barrier_fails_every_time(simulate, lesson, barrier):
    source = solution(lesson)
    start, stop = list(re.finditer(r"cuda\.syncthreads\(\)", source))[barrier].span()
    said = simulate(verdicts, source[:start] + "pass" + source[stop:], times=20)
    assert len(said) == 20 and len(set(said)) == 1 and "with no barrier between them" in said[0]
    assert ("overwrite" in said[0]) == (barrier == 1)


@pytest.mark.parametrize("lesson", [12, 13, 14, 15])
@pytest.mark.parametrize("value", ["0", "float('nan')", "cuda.threadIdx.x"])
def test_a_lazy_kernel_fails(simulate, lesson, value):
    source, edits = re.subn(r"((?:out|pool)\[.*\]) = .*", rf"\1 = {value}", solution(lesson))
    assert edits == 1 and "should be" in simulate(verdicts, source)[0]


@pytest.mark.parametrize(
    ("lesson", "right", "wrong", "hint"),
    [
        (12, "0 <= slot < ", "slot < ", "negative index"),
        (12, "slot // chunk, head, slot % chunk", "slot % blocks, head, slot // blocks", "Which block and row"),
        (
            13,
            "query[dim], summaries[chunk, dim]",
            "query[dim], max(summaries[chunk, dim], summaries[chunk, dim])",
            "Once",
        ),
        (13, "        cuda.syncthreads()", "        if dim < 2 * half: cuda.syncthreads()", "misses the barrier"),
        (13, "sums[0, 0] /", "sums[0].sum() /", "one number at a time"),
        (14, "= LOWEST, ZERO", "= ZERO, ZERO", "near -110"),
        (14, "min(4, position - starts[entry] + 1)", "4", "stop at the query"),
        (14, "if dim < visible", "if dim < 4", "reads of keys"),
        (15, " - top)", ")", "near -500"),
        (15, "math.exp(log_mass[head, split] - top)", "1", "its share"),
    ],
)
def test_a_mistake_gets_its_hint(simulate, lesson, right, wrong, hint):
    assert right in solution(lesson)
    (said,) = simulate(verdicts, solution(lesson).replace(right, wrong))
    assert said.startswith("Not yet") and hint in said


def race_in_rung(op, rung, without):
    """With the barrier that is reached first left out, or the second, or none."""
    import sys
    from unittest.mock import patch

    import numpy as np
    from kernel_inputs import attention

    from cuda_kernels.course import watcher
    from cuda_kernels.ops import LADDERS

    lines, barrier = [], watcher._Launch.barrier

    def unless_left_out(launch):
        if (line := sys._getframe(1).f_lineno) not in lines:
            lines.append(line)
        if lines.index(line) != without:
            barrier(launch)

    summaries = np.ones((5, 1, 1, 8), np.float32)
    arguments = (
        attention(np.random.default_rng(0), "f32", (2, 1, 8), 4, 11)
        if op == "attend"
        else (summaries[0].repeat(2, 1), summaries)
    )
    try:
        with patch.object(watcher._Launch, "barrier", unless_left_out), watcher.watching():
            LADDERS[op][rung](*arguments)
    except watcher.Race as race:
        return str(race)


@pytest.mark.parametrize(
    ("op", "rung", "barriers"),
    [
        ("attend", "rung3_shared_scores", 2),
        ("attend", "rung4_warp_reductions", 2),
        ("qk_scores", "rung3_shared_queries", 1),
    ],
)
def test_our_own_rungs_have_no_race_and_need_each_barrier(simulate, op, rung, barriers):
    assert simulate(race_in_rung, op, rung, without=None) is None
    for barrier in range(barriers):
        assert "no barrier between them" in simulate(race_in_rung, op, rung, without=barrier)
