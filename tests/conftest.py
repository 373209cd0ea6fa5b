"""Fixtures for all tests. Whatever takes `device` or `model` runs on the CPU, and under `-m gpu` on a GPU."""

import io
import math
import os
import random
import signal
import sys
import time

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tiny products gain nothing from threads; set before NumPy loads
os.environ.setdefault("NUMBA_NUM_THREADS", "1")  # and threads that wait for each other crawl on a busy machine

import pytest
from hypothesis import HealthCheck, Phase, settings
from planted_bugs import BUGS
from scripts import FORMATS
from searching import TALLIES, Subjects
from stand_ins import stand_in
from tiny_checkpoints import FAMILIES, QUICK, suited_to, tiny_model

from refimpl.app.cli.main import main

ALL = [*FORMATS, "tq3_0"]

# Seeded, so a failure is the same on every machine. `make test-deep` takes the profile "deep", with a seed a round.
seeded = settings(
    derandomize=True, max_examples=10, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("seeded", seeded)
settings.register_profile("deep", seeded, derandomize=False, max_examples=30, print_blob=True)
settings.register_profile("unshrunk", seeded, phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--plant", choices=BUGS, metavar="BUG", help="run with a bug from tests/planted_bugs.py")
    parser.addoption("--tally", action="store_true", help="show what the draws of each property did; not with -n")
    parser.addoption("--share", type=float, default=1, help="of the guarantees' draws on the stand-ins")
    parser.addoption("--until", type=float, metavar="TIME", help="start no test after this Unix time")


def pytest_collection_modifyitems(config, items):
    if config.getoption("until"):  # so that rounds which are cut short do not all try the same tests
        random.Random(config.getoption("hypothesis_seed") or 0).shuffle(items)


def pytest_runtest_setup(item):
    if time.time() > (item.config.getoption("until") or math.inf):
        pytest.skip("the time is up")


def pytest_terminal_summary(terminalreporter, config):
    for line in TALLIES if config.getoption("tally") else []:
        terminalreporter.write_line(line)


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
    if name := config.getoption("plant"):
        BUGS[name].plant()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


VARIANTS = [pytest.param(family, marks=[] if family in QUICK else [pytest.mark.slow]) for family in FAMILIES]


@pytest.fixture(scope="session", params=VARIANTS)
def model(request, device):
    """Each family's tiny checkpoint in turn."""
    return tiny_model(request.param, device)


@pytest.fixture(scope="session")
def llama(device):
    return tiny_model("llama", device)


@pytest.fixture(scope="session")
def hybrid(device):
    return tiny_model("qwen3_5", device)


@pytest.fixture
def bfloat16_tensor_cores():
    from cuda_kernels.runtime import backend

    if backend().capability < (8, 0):
        pytest.skip("this card multiplies bfloat16 weights in float32")


@pytest.fixture(params=["stand-ins", "checkpoints", pytest.param("all checkpoints", marks=pytest.mark.slow)])
def subjects(request, device):
    """For `searching.guarantee`. Most draws go to the stand-ins, which are several times as quick."""
    if request.param == "stand-ins":
        share = (
            request.config.getoption("share") if device == "cpu" else 0.1
        )  # on a GPU each new size of chunk compiles its kernels
        return Subjects(FAMILIES, lambda name, kv: stand_in(name, 128 if kv == "tq3_0" else 32, device), ALL, share)
    names, formats, share = (QUICK, FORMATS, 0.06) if request.param == "checkpoints" else (FAMILIES, ALL, 0.25)
    share = share if device == "cpu" else share / 2
    return Subjects(names, lambda name, kv: suited_to(kv, tiny_model(name, device)), formats, share)


@pytest.fixture
def kvflash(capsys, monkeypatch):
    """Runs the command, and gives its exit status, standard output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
