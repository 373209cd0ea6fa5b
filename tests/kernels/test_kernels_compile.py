"""The cases again, as a dry run: each launch is compiled to PTX, and assembled, for a card that need not be there.

The simulator checks no types, so only this shows that a kernel is one that a GPU can run.
"""

import os
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest
from chain_programs import REAL, fusing, run_twins
from kernel_cases import CASES, LARGE, QUICK, SLOW, names
from kernel_harness import fits_the_card, twin

if find_spec("numba_cuda") is None:
    pytest.skip("compiling kernels needs the ptx extra: pip install 'kvflash[ptx]'", allow_module_level=True)

from cuda_kernels import runtime
from cuda_kernels.backends import compiler, toolchain
from cuda_kernels.backends.compiler import Variant, assemble, compile_ptx, kind_of
from cuda_kernels.cards import CARDS
from cuda_kernels.ops.activations import make_gate_kernel
from cuda_kernels.random_weights import random_weights
from refimpl.support.errors import KVFlashError

TURING, AMPERE, HOPPER = CARDS["sm_75"], CARDS["sm_86"], CARDS["sm_90"]
SMALL_CARDS = ["sm_75", "sm_86", "sm_89", "sm_120"]
NEWER_CARDS = [*SMALL_CARDS[1:], "sm_90"]
# Reducing a huge angle takes a local table and float64.
EXACT_TRIGONOMETRY = {"rope_kernel", "turn_back_kernel", "random_kernel"}
FIRST_OF_EACH_OP = list({CASES[name].op: name for name in reversed(names(QUICK))}.values())


@cache
def compile_once(variant):
    ptx = compile_ptx(variant)
    assemble(ptx, variant.capability)  # only the assembler knows which instructions a card has
    return ptx


class Launch(NamedTuple):
    variant: Variant
    shared_bytes_left: int  # for the arrays that the kernel sizes itself

    @property
    def kernel(self):
        return self.variant.kernel


class DryRun:
    arrays = np
    multiprocessors = 132

    def __init__(self, card):
        (self.capability, self.shared_bytes), self.launches = card, []

    def address(self, array):
        return array.ctypes.data

    def run(self, kernel, grid, threads, shared_bytes, arguments):
        variant = Variant(kernel, tuple(map(kind_of, arguments)), threads, self.capability)
        self.launches.append(Launch(variant, self.shared_bytes - shared_bytes))

    def read(self, array):
        return array

    def matmul(self, x, weight, onto=None):
        assert self.capability >= (8, 0) or weight.dtype.name != "bfloat16", "this card has no such product"
        return np.zeros((len(x), len(weight)), np.float32)


def launches(card, function, *arguments):
    dry_run = DryRun(card)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "default_backend", lambda: dry_run)
        function(*arguments)
    return dry_run.launches


def launches_of(name, card):
    return launches(card, twin(CASES[name].twin), *CASES[name].arguments())


def assert_compiles_well(launches):
    for variant, shared_bytes_left in launches:
        ptx, name = compile_once(variant), variant.kernel.py_func.__name__
        assert ".target sm_{}{}".format(*min(variant.capability, (9, 0))) in ptx and f".entry {name}(" in ptx
        assert ".extern .func" not in ptx, f"{name} calls code that nothing will link"
        fixed = sum(map(int, re.findall(r"\.shared \.align .*\[(\d+)\];", ptx)))
        assert fixed <= shared_bytes_left, f"{name} takes more shared memory than the card has"
        if name not in EXACT_TRIGONOMETRY:
            assert not re.search(r"\.f64", ptx), f"float64 has crept into {name}"
            assert not re.search(r"\.local", ptx), f"an array of {name} has left the registers"


@pytest.mark.parametrize(
    "name", [*FIRST_OF_EACH_OP, "linear-bf16-1x3x1096", "linear-bf16-3x5x37", "attend-q8_0-6-2-64-decode"]
)
def test_each_kernel_compiles(name):
    assert_compiles_well(launches_of(name, AMPERE))


def test_the_gather_from_host_memory_compiles():
    from cuda_kernels.gather import gather

    assert_compiles_well(launches(TURING, gather, 0, 64, np.zeros(3, np.int64), 0, 32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear-bf16-1x3x1096", "gated_mlp-batch", "attend-f16-6-2-64-decode"])
def test_the_oldest_card_gets_kernels_that_it_can_run(name):
    assert_compiles_well(launches_of(name, TURING))


@pytest.mark.parametrize(
    ("card", "driver", "early"),
    [(HOPPER, (12, 2), False), (HOPPER, (12, 3), True), (HOPPER, (13, 0), True), (AMPERE, (13, 0), False)],
)
def test_a_kernel_starts_early_only_if_both_card_and_driver_can(card, driver, early):
    assert compiler.may_start_early(card.capability, driver) == early


def test_random_weights_compile():
    assert_compiles_well(launches(TURING, random_weights, (3, 5), 1.0, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "card"),
    [(name, card) for name, newer in zip(names(QUICK), cycle(NEWER_CARDS)) for card in ("sm_75", newer)],
)
def test_quick_cases_compile_for_the_oldest_card_and_a_newer_one(name, card):
    """The newer cards take turns, as they mostly get the same kernels. The other cases are all compiled for sm_90."""
    if not fits_the_card(name, CARDS[card]):
        pytest.skip("this rung is not for this card")
    assert_compiles_well(launches_of(name, CARDS[card]))


@pytest.mark.slow
@pytest.mark.parametrize("card", SMALL_CARDS)
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("attend-f16-24-4-256-real-decode", "tensor_cores_kernel"),
        ("attend-q4_0-11-1-256-teams", "tensor_cores_kernel"),
        ("attend-f16-8-1-512-real-decode", "tensor_cores_kernel"),
        ("attend-q4_0-9-3-64-real-prefill", "shared_tiles_kernel"),
        ("attend-f16-64-8-128-real-wide-window", "shared_tiles_kernel"),
        ("attend-q8_0-24-4-256-real-wide", "shared_tiles_kernel"),
        ("delta_rule-real-77", "staged_delta_rule_kernel"),
        ("qk_scores-real", "shared_queries_kernel"),
    ],
)
def test_real_sizes_get_fast_kernels_that_fit_a_small_card(name, kernel, card):
    launched = launches_of(name, CARDS[card])
    assert kernel in [launch.kernel.py_func.__name__ for launch in launched]
    assert_compiles_well(launched)


@pytest.mark.slow
@pytest.mark.parametrize("card", SMALL_CARDS)
def test_the_widest_heads_prefill_on_rung_9_where_two_of_their_tiles_fit(card):
    launched = launches_of("attend-f16-8-1-512-real-prefill", CARDS[card])
    assert launched[0].kernel.py_func.__name__ == ("tensor_cores_kernel" if card == "sm_75" else "shared_tiles_kernel")
    assert_compiles_well(launched)


def test_too_much_shared_memory_is_noticed():
    with pytest.raises(KVFlashError, match=r"tensor_cores_kernel needs [\d,]+ bytes .* the card has 1,000"):
        launches_of("attend-f16-6-2-64-decode", TURING._replace(shared_bytes=1000))
    launch, _ = launches_of("attend-f16-6-2-64-decode", TURING)
    with pytest.raises(AssertionError, match="more shared memory"):
        assert_compiles_well([launch._replace(shared_bytes_left=1000)])


@pytest.mark.slow
@pytest.mark.parametrize("name", names(SLOW, LARGE))
def test_other_cases_compile(name):
    assert_compiles_well(launches_of(name, HOPPER))


@pytest.mark.parametrize(
    ("name", "card", "kernel"),
    [
        ("attend-f16-6-2-64-decode", AMPERE, "tensor_cores_kernel"),
        ("attend-f16-5-1-64-prefill", HOPPER, "tensor_cores_kernel"),
        ("attend-q8_0-24-4-256-real-wide", HOPPER, "shared_tiles_kernel"),
        ("attend-q4_0-24-4-256-real-prefill", HOPPER, "ping_pong_kernel"),
        ("attend-f16-64-8-128-real-wide-window", HOPPER, "ping_pong_kernel"),
        ("attend-q4_0-48-8-128-real-prefill", HOPPER, "shared_tiles_kernel"),
        ("attend-f16-6-2-64-decode", TURING, "tensor_cores_kernel"),
        ("attend-f16-2-1-64-unaligned", HOPPER, "split_keys_kernel"),
    ],
)
def test_which_kernel_attends(name, card, kernel):
    assert launches_of(name, card)[0].kernel.py_func.__name__ == kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["attend-q8_0-24-4-256-real-wide", "attend-q4_0-24-4-256-real-prefill", "attend-f16-64-8-128-real-wide-window"],
)
def test_warpgroups_have_no_call_that_would_make_their_products_wait_for_each_other(name):
    ptx = compile_once(launches_of(name, HOPPER)[0].variant)
    assert "wgmma" in ptx and not re.search(r"\b(call|div|rem|sqrt|rcp\.rn)\b", ptx)


@pytest.mark.parametrize(("tokens", "kernel"), [(23, "few_tokens_kernel"), (300, "split_kernel")])
def test_a_round_of_guesses_has_products_of_its_own(tokens, kernel):
    assert launches_of(f"linears-real-{tokens}", AMPERE)[0].kernel.py_func.__name__ == kernel


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("linears-quantised-real-1", "persistent matvec"),
        ("gated_mlp-qwen-real-1", "persistent_gated persistent"),
        ("mix_experts-qwen-real-1", "experts_up experts_down"),
        ("mix_experts-qwen-real-90", "queue tiles halves quantised_grouped halves quantised_grouped expert_sum"),
        ("delta_rule-real-1", "one_token_delta_rule"),
        ("delta_rule/one_term-chunked", "prepare_runs chunked_delta_rule"),
    ],
)
def test_an_op_takes_no_more_launches_than_these(name, kernels):
    launched = [launch.kernel.py_func.__name__.removesuffix("_kernel") for launch in launches_of(name, HOPPER)]
    assert launched == kernels.split()


@pytest.mark.parametrize("multiprocessors", [40, 82, 132])
@pytest.mark.parametrize("lengths", [[2 * 17408], [248320], [5120], [10240, 6144, 48, 48], [1024] * 8])
def test_persistent_thread_blocks_leave_no_wave_nearly_empty(lengths, multiprocessors, monkeypatch):
    """A few thread blocks that are left over take nearly as long as a whole wave."""
    from cuda_kernels.ops.quantised.bands import plan_bands

    monkeypatch.setattr(DryRun, "multiprocessors", multiprocessors)
    monkeypatch.setattr(runtime, "default_backend", lambda: DryRun(HOPPER))
    plan, rows = plan_bands("q4_k", 5120, *lengths)
    waves = -(-sum(-(-length // rows) for length in lengths) // multiprocessors)
    assert rows <= plan.threads and waves * multiprocessors * rows <= 1.1 * sum(lengths)


@pytest.mark.parametrize(("name", "card"), [("widest", TURING), ("27b-delta", HOPPER), ("35b", AMPERE)])
@pytest.mark.slow
def test_a_chain_compiles(name, card):
    with fusing() as left:
        *_, last = launches(card, run_twins, REAL[name])
    assert len(left) == 1
    assert_compiles_well([last])


def test_a_trees_past_goes_to_the_tensor_cores():
    kernels = [launch.kernel.py_func.__name__ for launch in launches_of("tree_attend-tensor-cores", HOPPER)]
    assert kernels == ["tree_attention_kernel", "tensor_cores_kernel", "join_kernel"]


@pytest.mark.slow
def test_float16_decoding_leaves_registers_for_combine():
    assert ".maxnreg 224" in compile_once(launches_of("attend-f16-24-4-256-real-decode", HOPPER)[0].variant)


def test_the_cache_key_follows_everything_that_changes_the_code(tmp_path, monkeypatch):
    variant = launches_of("gate-silu", AMPERE)[0].variant
    (tmp_path / "helper.py").write_text("ONE = 1")
    monkeypatch.setattr(compiler, "PACKAGE", tmp_path)
    monkeypatch.setattr(compiler, "_tool_versions", compiler._tool_versions.__wrapped__)
    monkeypatch.setattr(compiler, "_sources_digest", compiler._sources_digest.__wrapped__)

    changes = [{}, {"kernel": make_gate_kernel("gelu")}, {"kinds": ()}, {"threads": 64}, {"capability": (9, 0)}]
    keys = [compiler.cache_key(variant._replace(**change)) for change in changes]
    assert compiler.cache_key(variant) == keys[0]
    (tmp_path / "helper.py").write_text("ONE = 2")
    keys.append(compiler.cache_key(variant))
    for tool in ["compiler_build", "linker_release"]:
        monkeypatch.setattr(compiler, tool, lambda: (99, 0))
        keys.append(compiler.cache_key(variant))
    assert len(set(keys)) == len(keys)


def test_the_compilers_build_is_the_one_that_signs_our_kernels():
    ptx = compile_once(launches_of("gate-silu", AMPERE)[0].variant)
    assert "V{}.{}.{}\n".format(*toolchain.compiler_build()) in ptx


def test_the_cache_serves_only_whole_files(tmp_path, monkeypatch):
    variant, compiled = launches_of("gate-silu", AMPERE)[0].variant, []
    monkeypatch.setenv("KVFLASH_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_ptx", lambda variant: compiled.append(variant) or compile_once(variant))
    cubin = compiler.machine_code(variant, (8, 6))
    assert cubin.startswith(b"\x7fELF") and compiler.machine_code(variant, (8, 6)) == cubin and len(compiled) == 1
    (path,) = tmp_path.iterdir()
    for length in [len(cubin) // 2, 0]:
        path.write_bytes(cubin[:length])
        assert compiler.machine_code(variant, (8, 6)) == cubin
    assert len(compiled) == 3 and compiler.machine_code(variant, (9, 0)) != cubin


@pytest.mark.slow
def test_a_command_names_each_kernel_that_it_has_to_compile(tmp_path):
    code = (
        "from test_kernels_compile import *; from refimpl.app.cli import demo, main; "
        "demo.run = lambda _: compiler.machine_code(launches_of('gate-silu', AMPERE)[0].variant, (8, 6)) and 0; "
        "main.main(['demo']); main.main(['demo'])"
    )
    env = os.environ | {"KVFLASH_KERNEL_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("", "kvflash: compiling gate_kernel, to keep for later runs\n")
