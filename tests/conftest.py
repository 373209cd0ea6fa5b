"""Fixtures for all tests. Whatever takes `device` or `model` runs on the CPU, and under `-m gpu` on a GPU."""

import io
import os
import signal
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tiny products gain nothing from threads; set before NumPy loads
os.environ.setdefault("NUMBA_NUM_THREADS", "1")  # and threads that wait for each other crawl on a busy machine

import pytest
from hypothesis import HealthCheck, Phase, settings
from planted_bugs import BUGS
from scripts import Witness
from tiny_checkpoints import FAMILIES, tiny_model

from refimpl.app.cli.main import main

# Seeded, so a failure is the same on every machine. `--hypothesis-profile deep` searches harder, and at random.
seeded = settings(
    derandomize=True, max_examples=10, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("seeded", seeded)
settings.register_profile("deep", seeded, derandomize=False, max_examples=200)
settings.register_profile("unshrunk", seeded, phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--plant", choices=BUGS, metavar="BUG", help="run with a bug from tests/planted_bugs.py")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored
    if name := config.getoption("plant"):
        BUGS[name].plant()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


# Between them these have every kind of layer. The other variants run with the slow tests.
QUICK = {"llama", "qwen3_5_moe", "gemma4_shared", "laguna"}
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


@pytest.fixture
def witness():
    """For a property about paging, which proves nothing unless its examples did all of these between them."""
    yield (witness := Witness())
    assert [deed for deed in ("eviction", "recall", "rewind") if not witness.seen[deed]] == []


@pytest.fixture
def kvflash(capsys, monkeypatch):
    """Runs the command, and gives its exit status, standard output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
