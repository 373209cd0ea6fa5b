"""Compiling a model's kernels side by side, before its first answer."""

import os
import subprocess
import sys

import pytest
from test_kernels_compile import AMPERE, launches_of
from tiny_checkpoints import tiny

from cuda_kernels.backends import compiler
from cuda_kernels.backends.rehearsal import compile_ahead, understudy
from refimpl.support.errors import KVFlashError


def rehearsal_of(*names):
    variants = [launches_of(name, AMPERE)[0].variant for name in names]
    return variants, lambda: [understudy.get()(variant) for variant in variants * 2]


@pytest.mark.slow
def test_other_processes_compile_what_a_rehearsal_launches_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFLASH_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_ptx", lambda variant: pytest.fail("this process had to compile"))
    variants, rehearse = rehearsal_of("gate-silu", "gate-gelu", "soft_cap-odd")
    compile_ahead("a model", rehearse, (8, 6))
    assert len({compiler.machine_code(variant, (8, 6)) for variant in variants}) == 3 and understudy.get() is None
    compile_ahead("a model", lambda: pytest.fail("it was rehearsed again"), (8, 6))


@pytest.mark.slow
def test_a_workers_complaint_reaches_the_user(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("KVFLASH_KERNEL_CACHE", str(tmp_path / "a file"))
    with pytest.raises(KVFlashError, match="cannot keep compiled kernels"):
        compile_ahead("a model", rehearsal_of("gate-silu")[1], (8, 6))


@pytest.mark.gpu
def test_a_first_answer_compiles_before_it_reads_and_is_the_second_ones(tmp_path):
    command = [sys.executable, "-m", "refimpl", "generate", tiny("llama"), "--device", "cuda", "--prompt", "Hello"]
    env = os.environ | {"KVFLASH_KERNEL_CACHE": str(tmp_path)}
    first, second = (
        subprocess.run([*command, "--max-tokens", "5"], env=env, capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    compiling = ["compiling" in line for line in first.stderr.splitlines()]
    assert compiling[0] and compiling == sorted(compiling, reverse=True) and "compiling" not in second.stderr
    assert first.stdout == second.stdout
