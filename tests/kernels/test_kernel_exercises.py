"""The checks of the kernel exercises: a newcomer's usual mistakes each get their own hint, and other ways pass."""

import re
import subprocess
import sys

import pytest
from kernel_answers import SOLUTIONS, edited, printed, solution

pytestmark = pytest.mark.slow

TREE = solution("cosines_kernel").partition("k * k\n")[2].partition("    if dim == 0")[0]
SERIAL = """\
    cuda.syncthreads()
    if dim == 0:
        for other in range(1, 32):
            for which in range(3):
                sums[which, 0] += sums[which, other]
"""
A_THREAD_FOR_EACH_SUM = """\
    cuda.syncthreads()
    if dim < 3:
        for other in range(1, 32):
            sums[dim, 0] += sums[dim, other]
    cuda.syncthreads()
"""
RELAY = """\
    for turn in range(30, -1, -1):
        cuda.syncthreads()
        if dim == turn:
            for which in range(3):
                sums[which, dim] += sums[which, dim + 1]
"""
ATOMIC = """\
    cuda.syncthreads()
    if dim > 0:
        for which in range(3):
            cuda.atomic.add(sums, (which, 0), sums[which, dim])
    cuda.syncthreads()
"""
THREE_TREES = """\
    for which in range(3):
        half = 16
        while half > 0:
            cuda.syncthreads()
            if dim < half:
                sums[which, dim] += sums[which, dim + half]
            half //= 2
"""
MAP = "    i = cuda.threadIdx.x\n    out[i] = x[i] + y[i]\n"
GUARD = "    i = cuda.grid(1)\n    if i < len(x):\n        out[i] = max"
BUTTERFLY = "top = max(top, cuda.shfl_xor_sync(0xFFFFFFFF, top, offset))"
WEIGHT = "math.exp(scores[row] - new_top)"

# (the check, words of its hint, and then pairs of the right text and the wrong)
MISTAKES = [
    ("map", "does nothing", MAP, "    pass\n"),
    ("map", "needs @cuda.jit", "@cuda.jit\ndef add", "def add"),
    ("map", "returns nothing", "out[i] = x[i] + y[i]", "return x[i] + y[i]"),
    ("map", "one number at a time", "out[i] = x[i] + y[i]", "out = x + y"),
    ("map", "one number at a time", "out[i] = x[i] + y[i]", "out[i] = x"),
    ("map", "threadIdx.x", "i = cuda.threadIdx.x", "i = cuda.threadIdx"),
    ("map", "never written", "i = cuda.threadIdx.x", "i = cuda.blockIdx.x"),
    ("map", "Use no loop", MAP, "    for i in range(8):\n        out[i] = x[i] + y[i]\n"),
    ("map", "out[j] = x[i] + y[i]", "out[i] = x[i] + y[i]", "out[j] = x[i] + y[i]"),
    ("guard", "guard missing", "if i < len(x)", "if i <= len(x)"),
    ("guard", "Use cuda.grid(1)", GUARD, GUARD.replace("grid(1)", "threadIdx.x")),
    ("guard", "negative ones too", "if i < len(x)", "if i < len(x) and x[i] > 0"),
    ("guard", "Here x has 13", "if i < len(x)", "if i < 10"),
    ("two_axes", "x runs along the keys", "key, query = ", "query, key = "),
    ("two_axes", "its own included", "key <= query", "key < query"),
    ("two_axes", "guard missing", " and key < scores.shape[1]", ""),
    ("stride_loop", "must loop", "len(x), cuda.gridsize(1)", "min(len(x), cuda.grid(1) + 1)"),
    ("stride_loop", "gridsize", "cuda.gridsize(1)", "cuda.blockDim.x"),
    ("stride_loop", "cuda.grid(1)", "range(cuda.grid(1), len(x), cuda.gridsize(1))", "range(len(x))"),
    ("stride_loop", "factor=-3.0", "x[i] * factor", "x[i] * 0.5"),
    ("copies", "still on the device", ".copy_to_host()", ""),
    ("copies", "returns nothing", "return on_device", "on_device"),
    ("copies", "copies it both ways", "32](on_device)", "32](x)"),
    ("copies", "rounding up", "(len(x) + 31) // 32", "1"),
    ("copies", "rounding up", "(len(x) + 31) // 32", "len(x) // 32"),
    ("copies", "//", "(len(x) + 31) // 32", "(len(x) + 31) / 32"),
    ("copies", "[blocks, threads]", "halve[blocks, 32]", "halve"),
    ("copies", "thread blocks of 32", "[blocks, 32]", "[1, len(x)]"),
    ("copies", "3 times", "range(times)", "range(1)"),
    ("device_function", "above silu", "@cuda.jit(device=True)\n", ""),
    ("device_function", "must `return`", "return x / ", "x / "),
    ("device_function", "only `gate`", "silu(gate[i]) * up[i]", "silu(gate[i] * up[i])"),
    ("device_function", "one number at a time", "silu(gate[i])", "silu(gate)"),
    ("device_function", "calls no device function", "silu(gate[i])", "gate[i] / (1 + math.exp(-gate[i]))"),
    ("device_function", "13 elements", "if i < len(out)", "if i < 10"),
    ("shared_memory", "negative index", "max(i - 2, 0)", "i - 2"),
    ("shared_memory", "from `tile`", "total += tile[j]", "total += x[j]"),
    ("shared_memory", "no thread has written", "    tile[i] = x[i]\n", ""),
    ("shared_memory", "misses the barrier", "    cuda.syncthreads()", "    if i > 1: cuda.syncthreads()"),
    ("shuffle", "Only lane 0", "shfl_xor_sync", "shfl_down_sync"),
    ("shuffle", "16, 8, 4, 2 and 1", "(16, 8, 4, 2, 1)", "(8, 4, 2, 1)"),
    ("shuffle", "running maximum", "0xFFFFFFFF, top", "0xFFFFFFFF, own"),
    ("shuffle", "all negative", "own = top = x[row, lane]", "own = x[row, lane]; top = max(own, 0)"),
    ("shuffle", "all 32 lanes", BUTTERFLY, f"if lane < offset: {BUTTERFLY}"),
    ("shuffle", "mask", "0xFFFFFFFF, ", ""),
    ("shuffle", "by shuffles", BUTTERFLY, "top = max(x[row])"),
    ("set_rows_kernel", "negative index", "0 <= slot < ", "slot < "),
    ("set_rows_kernel", "negative index", "0 <= slot < ", "slot != -1 and slot < "),
    ("set_rows_kernel", "guard missing", "0 <= slot < blocks * chunk", "0 <= slot != blocks * chunk"),
    ("set_rows_kernel", "never written", "slot < blocks * chunk", "slot < 24"),
    ("set_rows_kernel", "guard missing", "slot < blocks", "slot <= blocks"),
    ("set_rows_kernel", "slot // chunk", "slot // chunk, head, slot % chunk", "slot % blocks, head, slot // blocks"),
    ("set_rows_kernel", "use //", "slot // chunk", "slot / chunk"),
    ("set_rows_kernel", "Chunks are of 3", "slot // chunk, head, slot % chunk", "slot // 4, head, slot % 4"),
    ("cosines_kernel", "one thread goes through", TREE, SERIAL),
    ("cosines_kernel", "one thread goes through", TREE, A_THREAD_FOR_EACH_SUM),
    ("cosines_kernel", "one after another", TREE, RELAY),
    ("cosines_kernel", "one after another", TREE, ATOMIC),
    ("cosines_kernel", "both update", "sums[which, dim] +=", "sums[which, 0] +="),
    ("cosines_kernel", "misses the barrier", "        cuda.syncthreads()", "        if dim < half: cuda.syncthreads()"),
    ("cosines_kernel", "one number at a time", "sums[0, 0] /", "sums[0].sum() /"),
    ("cosines_kernel", "square root", "math.sqrt(", "("),
    ("cosines_kernel", "all three", "range(3)", "range(1)"),
    ("cosines_kernel", "last round", "2, 1)", "2)"),
    ("cosines_kernel", "Thread blocks cannot wait", "out[chunk]", "out[0]"),
    ("attention_kernel", "not scaled", "scale * product", "product"),
    ("attention_kernel", "rather than divide", "scale * product", "product / scale"),
    ("attention_kernel", "not by `entry`", "keys[block", "keys[entry"),
    ("attention_kernel", "not by `entry`", "values[block", "values[entry"),
    ("attention_kernel", "by `kv_head`", "keys[block, kv_head", "keys[block, 0"),
    ("attention_kernel", "by `kv_head`", "values[block, kv_head", "values[block, head"),
    ("attention_kernel", "after the query's position", "if dim < visible", "if dim < 4"),
    ("attention_kernel", "never reads", "range(visible)", "range(visible - 1)"),
    ("attention_kernel", "every dimension", "range(q.shape[1])", "range(4)"),
    ("attention_kernel", "no thread stores that", "q[head, index]", "q[head, dim]"),
    ("attention_kernel", "each of them", "scores[row]", "scores[dim % visible]"),
    ("attention_kernel", "Neither does", " * shrink", ""),
    ("attention_kernel", "`total` must shrink", "total * shrink", "total"),
    ("attention_kernel", "`weighted` must shrink", "weighted * shrink", "weighted"),
    ("attention_kernel", "never changes", "top, total = new_top, ", "total = "),
    ("attention_kernel", "by its weight", "weight * values", "values"),
    ("attention_kernel", "carry on", "        if dim < visible", "        top = LOWEST\n        if dim < visible"),
    ("attention_kernel", "overflows", WEIGHT, "math.exp(scores[row] - top)"),
    ("attention_kernel", "fault is in the softmax", WEIGHT, "math.exp(new_top - scores[row])"),
    ("attention_kernel", "near 110", "math.exp(top - new_top), " + WEIGHT, "1, math.exp(scores[row])"),
    ("attention_kernel", "near -110", "= LOWEST, ZERO", "= ZERO, ZERO"),
    ("attention_kernel", "highest", "max(top, scores[row])", "scores[row]"),
    ("attention_kernel", "highest", "max(top, scores[row])", "scores[row] if top == LOWEST else top"),
    ("attention_kernel", "Use those given", "scale * product", "0.125 * product"),
    ("combine_kernel", "highest", "max(top, log_mass[head, split])", "log_mass[head, split]"),
    ("combine_kernel", "4 splits", "log_mass.shape[1]", "3"),
    ("combine_kernel", "near 500", " - top)", ")"),
    ("combine_kernel", "near -500", "= LOWEST, ZERO", "= ZERO, ZERO"),
    ("combine_kernel", "plain mean", "math.exp(log_mass[head, split] - top)", "1"),
    ("combine_kernel", "not its logarithm", "math.exp(log_mass[head, split] - top)", "log_mass[head, split]"),
    ("combine_kernel", "Divide by the sum", "weighted / total", "weighted"),
    ("scores_kernel", "second mma", "(0, 16)", "(0,)"),
    ("scores_kernel", "as C", "b1, c0, c1, c2, c3", "b1, ZERO, ZERO, ZERO, ZERO"),
    ("scores_kernel", "Move the columns on", "first + 2 * member", "2 * member"),
    ("scores_kernel", "outside its fragment", "keys[quad, m], keys[quad, m + 1]", "keys[m, quad], keys[m + 1, quad]"),
    ("scores_kernel", "their order", "mma(a0, a1, a2", "mma(a0, a2, a1"),
    ("scores_kernel", "four results", "    out[quad + 8, key], out[quad + 8, key + 1] = c2, c3\n", ""),
]
# The simulator runs these and gets the right answer.
BEYOND_THE_COMPILER = [
    ("cosines_kernel", "cannot build a list", "(16, 8, 4, 2, 1)", "[16 >> turn for turn in range(5)]"),
    ("cosines_kernel", "must be a constant", "array((3, 32)", "array((3, len(query))"),
    ("cosines_kernel", "root(", "math.sqrt", "root", "import math", "def root(x): return x ** 0.5"),
    ("cosines_kernel", "sum(each", "math.sqrt(sums[1, 0]", "math.sqrt(sum(each for each in (sums[1, 0],))"),
    ("cosines_kernel", "no zeros(", "import math", "import math, numpy as np", "q * k,", "q * k + np.zeros(1)[0],"),
    ("device_function", "no np.exp", "import math", "import numpy as np", "math.exp", "np.exp"),
    ("map", "void", "y[i]\n", "y[i]\n    return 1\n"),
]
ALSO_RIGHT = [
    ("guard", GUARD, GUARD.replace("cuda.grid(1)", "cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x")),
    ("device_function", "@cuda.jit(device=True)", "from cuda_kernels.dialect import device_function\n@device_function"),
    ("shared_memory", "syncthreads", "syncwarp"),
    ("shuffle", "shfl_xor_sync", "shfl_down_sync", "own - top", "own - cuda.shfl_sync(-1, top, 0)"),
    ("set_rows_kernel", "from numba import cuda", "from cuda_kernels.dialect import cuda"),
    ("cosines_kernel", TREE, THREE_TREES),
    ("cosines_kernel", "k * k\n", "summaries[chunk, dim] * summaries[chunk, dim]\n"),
    ("cosines_kernel", "    if dim == 0:", "    cuda.syncthreads()\n    if True:"),
]
CHECKS = sorted({check for check, *_ in MISTAKES})
BARRIERS = [("shared_memory", 0), ("cosines_kernel", 0), ("attention_kernel", 0), ("attention_kernel", 1)]


def marked(cases):
    """The first two lessons' kernels are small enough for the quick tests."""
    return [
        pytest.param(each, id=f"{each[0]}-{each[1]}", marks=[pytest.mark.slow] if each[0].endswith("_kernel") else [])
        for each in cases
    ]


@pytest.mark.parametrize("mistake", marked(MISTAKES))
def test_a_mistake_gets_its_own_hint(simulate, tmp_path, mistake):
    check, hint, *edits = mistake
    said = simulate(printed, edited(check, *edits), tmp_path)
    assert re.fullmatch(r"Not yet: .*\n( .*\n)*", said) and hint in said, said


def test_a_weak_property_of_a_kernel_misses_just_the_bugs_that_it_should(simulate, tmp_path):
    edits = ["[37, 14, 1, 8, 33]", "[14, 9]", "[0, -120, 120]", "[0]", ", hidden=np.nan", ""]
    said = simulate(printed, edited("kernel_property", *edits, "attend(q, *paged(k, v)))", "result)"), tmp_path)
    assert re.findall("MISSED: (.*)", said) == [
        "the maximum starts at 0", "hidden rows get a weight of 0", "it stops after 8 chunks",
        "it sums in the order of the blocks",
    ]  # fmt: skip
    assert "Not yet: it catches 3 of 7" in said


@pytest.mark.parametrize(
    ("hint", "edits"),
    [
        ("launches no kernel", ["    used, out =", "    return q\n    used, out ="]),
        ("logits are off", ["np.float32(scale)", "np.float32(1)"]),
        ("fails on your own kernel", ["table.blocks >= 0", "table.blocks >= -1"]),
        ("3 of 4", ["kv_heads=2", "kv_heads=1"]),
        ("unused entries", ["unused=unused", "unused=0"]),
    ],
)
def test_a_wrong_twin_or_a_weak_property_of_it_gets_its_hint(simulate, tmp_path, hint, edits):
    assert hint in simulate(printed, edited("twin", *edits), tmp_path).partition("Not yet: ")[2]


@pytest.mark.parametrize(("check", "barrier"), BARRIERS)
def test_a_kernel_without_any_one_barrier_has_a_race(simulate, tmp_path, check, barrier):
    source = solution(check)
    start, stop = list(re.finditer(r"cuda\.syncthreads\(\)", source))[barrier].span()
    said = simulate(printed, source[:start] + "pass" + source[stop:], tmp_path)
    assert "with no barrier between them" in said and ("overwrite" in said) == (barrier == 1)


@pytest.mark.parametrize("check", [check for check in CHECKS if check != "copies"])
@pytest.mark.parametrize("value", ["0", "float('nan')", "cuda.threadIdx.x"])
def test_a_lazy_kernel_fails(simulate, tmp_path, check, value):
    source = re.sub(r"((?:out|pool)\[.*\]) = .*", lambda m: f"{m[1].replace('], ', '] = ')} = {value}", solution(check))
    assert "should be" in simulate(printed, source, tmp_path)


@pytest.mark.parametrize("mistake", BEYOND_THE_COMPILER, ids=lambda each: each[1])
def test_code_that_numba_cannot_compile_fails(simulate, tmp_path, mistake):
    check, words, *edits = mistake
    said = simulate(printed, edited(check, *edits), tmp_path)
    assert said.startswith("Not yet") and "Numba cannot compile it" in said and words in said, said


@pytest.mark.parametrize("answer", ALSO_RIGHT, ids=lambda each: each[0])
def test_another_good_answer_passes(simulate, tmp_path, answer):
    said = simulate(printed, edited(*answer), tmp_path)
    assert re.fullmatch(r"(Numba compiles it|It also ran on).*\nRight\.\n", said), said


@pytest.mark.gpu
@pytest.mark.parametrize("path", SOLUTIONS, ids=lambda path: path.stem)
def test_every_solution_runs_unchanged_on_the_gpu_by_an_ordinary_launch(path):
    run = subprocess.run([sys.executable, path], capture_output=True, text=True)
    checks = path.read_text(encoding="utf-8").count("print(check_")
    assert run.stdout.count("It also ran on the") == run.stdout.count("Right.\n") == checks > 0, run.stdout + run.stderr


@pytest.mark.gpu
def test_a_kernel_that_is_right_only_in_the_simulator_fails_on_the_gpu(simulate, tmp_path):
    """Python's integers never overflow, and a GPU's do."""
    source = edited("map", "x[i] + y[i]", "x[i] + y[i] + (0 if (i + 1) << 62 > 0 else 1)")
    assert "gives other numbers" in simulate(printed, source, tmp_path)
