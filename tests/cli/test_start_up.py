"""Failures before any work: an old Python, a Ctrl-C during the imports, and CUDA tools that do not fit together."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cuda_kernels.backends.toolchain import mismatch
from refimpl import KVFlashError

PRESS_CTRL_C_ON_IMPORT = """
import runpy, signal, sys
sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == {!r} and signal.raise_signal(2))
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("refimpl", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["numpy._core", "tokenizers"])
def test_ctrl_c_during_the_imports_gives_no_traceback(module):
    done = subprocess.run([sys.executable, "-c", PRESS_CTRL_C_ON_IMPORT.format(module), "--help"], capture_output=True)
    assert (done.returncode, done.stderr.strip()) == (130, b"")


@pytest.mark.slow
def test_a_linker_error_gives_one_line():
    pytest.importorskip("cuda.bindings.nvjitlink")
    from cuda_kernels.backends.compiler import assemble

    with pytest.raises(KVFlashError, match=r"^NVIDIA's linker rejects a kernel .*version.*--device cpu\Z"):
        assemble(".version 99.0\n.target sm_90\n.address_size 64\n", (9, 0))


@pytest.mark.parametrize(
    ("driver", "compiler", "linker", "cure"),
    [
        ((12, 8), (12, 9), (12, 8), 'pip install "nvidia-nvjitlink-cu12==12.9.*"'),
        ((13, 0), (13, 1), (12, 9), 'pip install "nvidia-nvjitlink==13.1.*"'),
        ((12, 8), (13, 0), (12, 9), "install kvflash[cu12] in a new environment with no CUDA 13 package"),
        ((12, 8), (12, 9), (13, 0), "install kvflash[cu12] in a new environment with no CUDA 13 package"),
        ((11, 8), (12, 9), (12, 9), "is 12.9 and the linker 12.9; update the driver"),
    ],
)
def test_tools_that_do_not_fit_together_get_their_cure(driver, compiler, linker, cure):
    assert mismatch(driver, compiler, linker).endswith(cure)


def test_a_driver_may_lag_within_its_major_version_and_a_linker_may_lead():
    assert mismatch((12, 2), (12, 9), (12, 9)) is None and mismatch((13, 0), (12, 9), (13, 1)) is None


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("make"), reason="needs make and a shell")
def test_make_refuses_an_old_python_and_leaves_no_environment(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    (tmp_path / "old.py").write_text("import sys; sys.version_info = (3, 10, 4); exec(sys.argv[2])")
    command = ["make", "demo", f"PYTHON={Path(sys.executable).name} old.py"]
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    done = subprocess.run(command, cwd=tmp_path, env=path, capture_output=True, text=True)
    assert done.returncode and "needs Python 3.11 or later" in done.stderr and "is 3.10; name a newer" in done.stderr
    assert not (tmp_path / ".venv").exists()
