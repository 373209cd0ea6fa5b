"""Fusion changes no bit: a chain of small ops gives what they give one by one, which is what NumPy does."""

import numpy as np
import pytest
from chain_programs import REAL, SMALL, by_operators, check_without_a_graph, on_device, programs, run_twins
from hypothesis import given, settings
from kernel_cases import matrix
from kernel_harness import assert_close
from kernel_inputs import normal

from refimpl.device import open_device

QUICK = ["delta", "own-result", "rows-torn"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in SMALL])
def test_in_the_simulator(simulate, name):
    simulate(check_without_a_graph, SMALL[name])


@pytest.mark.slow
@pytest.mark.hypothesis
@settings(max_examples=8)
@given(programs(large=False))
def test_any_program_in_the_simulator(simulate, program):
    simulate(check_without_a_graph, program)


def check_in_a_graph(program):
    """Through a step's own `+` and `*`. The inputs change after the recording, so no result can be left over."""
    gpu = open_device("cuda")
    x, operands = on_device(program, gpu.upload)
    apart = list(map(gpu.download, run_twins(program, gpu.upload)))

    def work():
        from cuda_kernels.step_arrays import StepArray

        own = [each if isinstance(each, list) else each.view(StepArray) for each in operands]
        return program.run(gpu.ops, by_operators, x.view(StepArray), own)

    x.fill(np.nan)
    replay = gpu.replayable(work)
    replay()
    gpu.write(x, apart[0])
    program.check(apart, list(map(gpu.download, replay())))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | REAL)
def test_in_a_graph(name, monkeypatch):
    from cuda_kernels import graph

    program, launches = (SMALL | REAL)[name], []
    monkeypatch.setattr(graph._Recording, "count_launch", lambda _: launches.append(None))
    check_in_a_graph(program)
    assert len(launches) == program.launches


@pytest.mark.gpu
@pytest.mark.hypothesis
@pytest.mark.parametrize("large", [False, True])
def test_any_program_in_a_graph(large):
    settings(max_examples=15)(given(programs(large))(check_in_a_graph))()


@pytest.mark.gpu
@pytest.mark.parametrize("between", ["cupy", "piece"])
def test_work_of_anothers_between_two_ops_keeps_them_apart(between):
    """The run before the recording cannot see that work, so the recording needs a kernel that is not loaded yet."""
    gpu, rng = open_device("cuda"), np.random.default_rng(0)
    x, weight = gpu.upload(normal(rng, 1, 416)), gpu.upload_quantised(matrix(rng, "q4_0", 8, 416))

    def work():
        y = gpu.ops.rms_norm(x, None, 1e-6)
        y.fill(3) if between == "cupy" else gpu.unrecorded(lambda: y.fill(3))
        return gpu.ops.linear(y, weight)

    replayed = gpu.download(gpu.replayable(work)())
    assert_close(replayed, gpu.download(gpu.ops.linear(x * 0 + 3, weight)), 0)
