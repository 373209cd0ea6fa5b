"""Fixtures for all tests. Whatever takes `device` or `model` runs on the CPU, and under `-m gpu` on a GPU."""

import io
import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tiny products gain nothing from threads; set before NumPy loads

import pytest
from checkpoints import FAMILIES, tiny_model
from hypothesis import HealthCheck, Phase, settings
from planted_bugs import BUGS

from refimpl.cli.main import main

# Seeded, so a failure is the same on every machine. `--hypothesis-profile deep` searches harder, and at random.
seeded = settings(
    derandomize=True, max_examples=10, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("seeded", seeded)
settings.register_profile("deep", seeded, derandomize=False, max_examples=200)
settings.register_profile("unshrunk", seeded, phases=[Phase.generate], report_multiple_bugs=False)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--plant", choices=BUGS, metavar="BUG", help="run with a bug from tests/planted_bugs.py")


def pytest_configure(config):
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
def kvflash(capsys, monkeypatch):
    """Runs the command, and gives its exit status, standard output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
