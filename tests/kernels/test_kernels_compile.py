"""The cases again, as a dry run: each launch is compiled to PTX, and assembled, for a card that need not be there.

The simulator checks no types, so only this shows that a kernel is one that a GPU can run.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import CASES, LARGE, QUICK, SLOW, names
from kernel_harness import twin

if find_spec("numba_cuda") is None:
    pytest.skip("compiling kernels needs the ptx extra: pip install 'kvflash[ptx]'", allow_module_level=True)

from cuda_kernels import runtime
from cuda_kernels.backends import compiler
from cuda_kernels.backends.compiler import Variant, assemble, compile_ptx, kind_of
from cuda_kernels.ops.activations import make_gate_kernel
from cuda_kernels.random_weights import random_weights
from refimpl.errors import KVFlashError

TURING, AMPERE, HOPPER = (7, 5), (8, 6), (9, 0)
# Reducing a huge angle takes a local table and float64.
EXACT_TRIGONOMETRY = {"rope_kernel", "turn_back_kernel", "random_kernel"}
FIRST_OF_EACH_OP = list({CASES[name].op: name for name in reversed(names(QUICK))}.values())


@cache
def compile_once(variant):
    ptx = compile_ptx(variant)
    assemble(ptx, variant.capability)  # only the assembler knows which instructions a card has
    return ptx


class DryRun:
    arrays = np
    multiprocessors = 132
    shared_bytes = 227 << 10

    def __init__(self, capability):
        self.capability, self.variants = capability, []

    def address(self, array):
        return array.ctypes.data

    def run(self, kernel, grid, threads, shared_bytes, arguments):
        self.variants.append(Variant(kernel, tuple(map(kind_of, arguments)), threads, self.capability))

    def read(self, array):
        return array

    def matmul(self, x, weight, onto=None):
        return np.zeros((len(x), len(weight)), np.float32)


def launches(capability, function, *arguments):
    dry_run = DryRun(capability)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "default_backend", lambda: dry_run)
        function(*arguments)
    return dry_run.variants


def launches_of(name, capability):
    return launches(capability, twin(CASES[name].twin), *CASES[name].arguments())


def assert_compiles_well(variants):
    for variant in variants:
        ptx, name = compile_once(variant), variant.kernel.py_func.__name__
        assert ".target sm_{}{}".format(*variant.capability) in ptx and f".entry {name}(" in ptx
        assert ".extern .func" not in ptx, f"{name} calls code that nothing will link"
        if name not in EXACT_TRIGONOMETRY:
            assert not re.search(r"\.f64", ptx), f"float64 has crept into {name}"
            assert not re.search(r"\.local", ptx), f"an array of {name} has left the registers"


@pytest.mark.parametrize(
    "name", [*FIRST_OF_EACH_OP, "linear-bf16-1x3x1096", "linear-bf16-3x5x37", "attend-q8_0-6-2-64-decode"]
)
def test_each_kernel_compiles(name):
    assert_compiles_well(launches_of(name, AMPERE))


@pytest.mark.parametrize("name", ["linear-bf16-1x3x1096", "attend-f16-6-2-64-decode"])
def test_the_oldest_card_gets_kernels_that_it_can_run(name):
    assert_compiles_well(launches_of(name, TURING))


@pytest.mark.slow
@pytest.mark.parametrize("lesson", [12, 13, 14, 15])
def test_the_solutions_to_the_exercises_are_real_kernels(lesson):
    (path,) = (Path(__file__).parents[2] / "tutorials" / "solutions").glob(f"{lesson}_*.py")
    source, names = path.read_text(encoding="utf-8"), {}
    exec(source[source.index("\n", source.index("CUDASIM")) : source.index("print(")], names)
    (kernel,) = [value for value in names.values() if hasattr(value, "py_func")]
    rows, table, pool = np.zeros((2, 32), "f4"), np.zeros(2, "i4"), np.zeros((2, 1, 4, 32), "f4")
    arguments = {
        12: (pool, pool[0], table),
        13: (rows[0], rows, rows[0]),
        14: (rows, pool, pool, table, table, 5, 0.5, rows),
        15: (pool[0], rows, rows),
    }[lesson]
    assert ".entry" in compile_once(Variant(kernel, tuple(map(kind_of, arguments)), 32, AMPERE))


def test_random_weights_compile():
    assert_compiles_well(launches(TURING, random_weights, (3, 5), 1.0, 0))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [TURING, AMPERE, HOPPER], ids=["sm_75", "sm_86", "sm_90"])
@pytest.mark.parametrize("name", names(QUICK))
def test_quick_cases_compile_for_every_card(name, capability):
    if capability == TURING and re.search("rung[89]", name):
        with pytest.raises(KVFlashError, match="this rung needs"):
            launches_of(name, capability)
    else:
        assert_compiles_well(launches_of(name, capability))


@pytest.mark.slow
@pytest.mark.parametrize("name", names(SLOW, LARGE))
def test_other_cases_compile(name):
    assert_compiles_well(launches_of(name, HOPPER))


@pytest.mark.parametrize(
    ("name", "capability", "kernel"),
    [
        ("attend-f16-6-2-64-decode", AMPERE, "tensor_cores_kernel"),
        ("attend-f16-5-1-64-prefill", HOPPER, "tensor_cores_kernel"),
        ("attend-q8_0-24-4-256-real-wide", HOPPER, "shared_tiles_kernel"),
        ("attend-f16-6-2-64-decode", TURING, "split_keys_kernel"),
        ("attend-f16-2-1-64-unaligned", HOPPER, "split_keys_kernel"),
    ],
)
def test_which_kernel_attends(name, capability, kernel):
    assert launches_of(name, capability)[0].kernel.py_func.__name__ == kernel


@pytest.mark.slow
def test_float16_decoding_leaves_registers_for_combine():
    assert ".maxnreg 224" in compile_once(launches_of("attend-f16-24-4-256-real-decode", HOPPER)[0])


def test_the_cache_key_follows_everything_that_changes_the_code(tmp_path, monkeypatch):
    (variant,) = launches_of("gate-silu", AMPERE)
    (tmp_path / "helper.py").write_text("ONE = 1")
    monkeypatch.setattr(compiler, "PACKAGE", tmp_path)
    monkeypatch.setattr(compiler, "_tool_versions", lambda: "1")
    monkeypatch.setattr(compiler, "_sources_digest", compiler._sources_digest.__wrapped__)

    changes = [{}, {"kernel": make_gate_kernel("gelu")}, {"kinds": ()}, {"threads": 64}, {"capability": HOPPER}]
    keys = [compiler.cache_key(variant._replace(**change)) for change in changes]
    assert compiler.cache_key(variant) == keys[0]
    (tmp_path / "helper.py").write_text("ONE = 2")
    keys.append(compiler.cache_key(variant))
    monkeypatch.setattr(compiler, "_tool_versions", lambda: "2")
    keys.append(compiler.cache_key(variant))
    assert len(set(keys)) == len(keys)
