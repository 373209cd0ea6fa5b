"""The simulator's warps, and the watcher above them. Each test's kernels run in the process that has it on."""

import contextlib
import io
import re
import sys
from unittest.mock import patch

import numpy as np
import pytest
from kernel_inputs import attention

pytestmark = pytest.mark.slow

LANES = np.arange(32)


def in_simulator(source, **names):
    """Run a script as a lesson would, and return its `result`."""
    prelude = "import numpy as np\nfrom numba import cuda, float32\nfrom refimpl.course.kernel_watcher import *\n"
    exec(prelude + source, names)
    return names["result"]


@pytest.mark.parametrize(
    "launching",
    ["kernel[2, 32](out)", "launch(kernel, (2,), 32, out)", "with watching(): launch(kernel, (2,), 32, out)"],
)
def test_the_standard_import_works_with_either_launch(simulate, launching):
    source = f"""
from cuda_kernels.runtime import launch
@cuda.jit(device=True)
def own():
    return cuda.grid(1)
@cuda.jit
def kernel(out):
    out[cuda.blockIdx.x, cuda.threadIdx.x] = cuda.shfl_xor_sync(0xFFFFFFFF, own(), 1)
result = out = np.zeros((2, 32))
{launching}
"""
    assert np.array_equal(simulate(in_simulator, source).ravel(), np.arange(64) ^ 1)


SHUFFLES = """
@cuda.jit
def kernel(out):
    own = cuda.threadIdx.y * 8 + cuda.threadIdx.x
    out[0, own] = cuda.shfl_sync(0xFFFFFFFF, own, 35)
    out[1, own] = cuda.shfl_up_sync(0xFFFFFFFF, own, 3)
    out[2, own] = cuda.shfl_down_sync(0xFFFFFFFF, own, 3)
    out[3, own] = cuda.shfl_xor_sync(0xFFFFFFFF, own, 3)
result = np.zeros((4, 64), np.int64)
kernel[1, (8, 8)](result)
"""


@pytest.mark.filterwarnings("ignore")  # Numba's advice on a small grid
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_shuffles_in_a_thread_block_with_two_axes(simulate, real):
    got = in_simulator(SHUFFLES) if real else simulate(in_simulator, SHUFFLES)
    one_warp = [0 * LANES + 3, np.where(LANES < 3, LANES, LANES - 3), np.where(LANES > 28, LANES, LANES + 3), LANES ^ 3]
    assert np.array_equal(got, np.hstack([one_warp, np.add(one_warp, 32)]))


def test_a_failed_launch_leaves_no_thread_waiting(simulate):
    source = """
import threading
@cuda.jit
def kernel():
    if cuda.threadIdx.x == 40:
        raise KeyError
    cuda.syncthreads()
before = set(threading.enumerate())
try:
    kernel[1, 64]()
except KeyError as error:
    result = error.__notes__
for thread in set(threading.enumerate()) - before:
    thread.join(5)
    assert not thread.is_alive()
"""
    assert simulate(in_simulator, source) == ["in thread 40 of thread block 0"]


@pytest.mark.parametrize(
    ("blocks", "threads", "body", "race"),
    [
        (1, 4, "out[0] += 1", "both update out[0]"),
        (1, 4, "out[0] = i", "both update out[0]"),
        (1, 4, "out[0] = 7", None),
        (2, 4, "cuda.atomic.add(out, 0, 1)", None),
        (1, 4, "cuda.atomic.add(out, 0, 1); out[i + 1] = out[0]", "reads it"),
        (1, 4, "out[i] = 1; cuda.syncthreads(); out[i + 4] = out[3 - i]", None),
        (2, 2, "out[i] = 1; cuda.syncthreads(); out[i + 4] = out[3 - i]", "Thread blocks cannot wait"),
        (1, 64, "tile[i] = 1; cuda.syncwarp(); out[i] = tile[i ^ 1]", None),
        (1, 64, "tile[i] = 1; cuda.syncwarp(); out[i] = tile[i ^ 32]", "no barrier between them"),
    ],
)
def test_what_is_a_race(simulate, blocks, threads, body, race):
    source = f"""
@cuda.jit
def kernel(out):
    i, tile = cuda.grid(1), cuda.shared.array(64, float32)
    {body}
try:
    with watching():
        result = kernel[{blocks}, {threads}](np.zeros(64))
except Race as race:
    result = str(race)
"""
    said = simulate(in_simulator, source)
    assert said is None if race is None else race in said


@pytest.mark.parametrize(("step", "requests", "turns"), [(0, 1, 1), (1, 1, 1), (2, 2, 2), (3, 3, 1), (32, 32, 32)])
def test_requests_and_bank_conflicts_of_a_strided_access(simulate, step, requests, turns):
    source = f"""
@cuda.jit
def kernel(x):
    at = {step} * cuda.threadIdx.x
    cuda.shared.array(1024, float32)[at] = x[at]
with watching() as traffic:
    kernel[1, 32](np.zeros(1024, np.float32))
result = traffic.requests("x"), traffic.bank_conflicts()
"""
    assert simulate(in_simulator, source) == (requests, turns)


def debugging():
    from numba import cuda

    from refimpl.course.kernel_debugger import typing_at_the_prompt

    @cuda.jit
    def kernel(out):
        out[0] += 1
        if out[0] == 3:
            breakpoint()

    with contextlib.redirect_stdout(io.StringIO()) as printed, typing_at_the_prompt("p int(out[0])", "continue"):
        kernel[1, 8](np.zeros(1))
    return printed.getvalue()


def test_the_other_threads_wait_while_one_is_in_the_debugger(simulate):
    assert re.search(r"\(Pdb\) p int\(out\[0\]\)\n3\n\(Pdb\) continue", simulate(debugging))


def race_in_rung(op, rung, without):
    """With the barrier that is reached first left out, or the second, or none."""
    from cuda_kernels.ops import LADDERS
    from refimpl.course import kernel_watcher as watcher

    lines, barrier = [], watcher._Recorder.barrier

    def unless_left_out(recorder):
        if (line := sys._getframe(1).f_lineno) not in lines:
            lines.append(line)
        if lines.index(line) != without:
            barrier(recorder)

    summaries = np.ones((5, 1, 1, 8), np.float32)
    arguments = (
        attention(np.random.default_rng(0), "f32", (2, 1, 8), 4, 11)
        if op == "attend"
        else (summaries[0].repeat(2, 1), summaries)
    )
    try:
        with patch.object(watcher._Recorder, "barrier", unless_left_out), watcher.watching():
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
