"""What the list of cases cannot say about the quantised kernels: packing, odd values, bad input and large matrices."""

from unittest.mock import patch

import numpy as np
import pytest
from kernel_cases import BFLOAT, FLOAT32, HALF, INTEGERS, matrix, quantised_mlp
from kernel_harness import assert_close, in_simulator, on_gpu
from kernel_inputs import ints, normal
from ml_dtypes import bfloat16

from refimpl import ops
from refimpl.device import CpuDevice, open_device
from refimpl.models.host_experts import HostExperts
from refimpl.ops.experts import Stacks
from refimpl.ops.formats.weights import WEIGHT_FORMATS, random_matrix
from refimpl.support.errors import KVFlashError

CODEBOOK_KIB = {"iq3_xxs": 1, "iq3_s": 2, "iq2_xxs": 2, "iq2_xs": 4, "iq2_s": 8, "iq1_s": 16, "iq1_m": 16}


def packing_keeps_the_size(run):
    from cuda_kernels.ops.quantised.packing import pack

    for name in WEIGHT_FORMATS:
        stack = random_matrix(name, (2, 3, 256), 1, seed=0)
        assert pack(stack).nbytes - stack.nbytes == 1024 * CODEBOOK_KIB.get(name, 0)


def a_view_is_packed_in_parts(run):
    table, ids = random_matrix("q6_k", (10, 256), 1, seed=0)[::2], ints(0, 2, 4)
    with patch("cuda_kernels.ops.quantised.packing.PART_BYTES", 400):
        assert_close(run("embed", table, ids), ops.embed(table, ids), 0)


def a_tall_matrix_is_multiplied_in_slabs(run):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 256), matrix(rng, "q4_k", 5, 256, unrounded=True)
    with patch("cuda_kernels.ops.quantised.dequantise.SLAB_BYTES", 3 * 4 * 256):
        assert_close(run("linear", x, weight), ops.linear(x, weight), FLOAT32)


def rows_too_long_for_shared_memory_are_multiplied_too(run):
    from cuda_kernels.runtime import backend

    arguments = quantised_mlp(np.random.default_rng(0), ["q4_0"], 1, 32, 32)
    with patch.object(backend(), "shared_bytes", 100):
        assert_close(run("gated_mlp", *arguments), ops.gated_mlp(*arguments), 2 * INTEGERS)


def activations_of_any_size_keep_their_precision(run):
    """Gemma's outgrow float16."""
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 3, 32) * np.float32([[1e12], [1e-12], [0]]), matrix(rng, "q8_0", 4, 32)
    for token, (expected, in_batch) in enumerate(zip(ops.linear(x, weight), run("linear", x, weight), strict=True)):
        assert_close(in_batch, expected, HALF if token < 2 else 1e-30)
        assert_close(run("linear", x[token : token + 1], weight)[0], expected, INTEGERS if token < 2 else 1e-30)


def a_nan_is_not_rounded_away(run):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 32), matrix(rng, "q4_0", 2, 32)
    x[0, 7] = np.nan
    assert np.isnan(run("linear", x[:1], weight)).all()
    assert np.isnan(run("linear", x, weight)).tolist() == [[True, True], [False, False]]


def every_power_of_two_of_mxfp4_is_exact(run):
    """Random matrices have only two."""
    table = random_matrix("mxfp4", (1, 32 * 8), 1, seed=0)
    table.blocks[0, ::17] = [0, 1, 2, 3, 127, 128, 200, 252]
    assert_close(run("embed", table, ints(0)), table.dequantise(), 0)


def a_bad_index_gives_nan(run):
    rng = np.random.default_rng(0)
    rows = run("embed", matrix(rng, "q4_0", 3, 32), ints(-1, 2, 3))
    assert np.isnan(rows[[0, 2]]).all() and not np.isnan(rows[1]).any()


def a_bad_expert_gives_nan(run):
    for tokens in [2, 40] if run is on_gpu else [2]:
        x, chosen, *others = quantised_mlp(np.random.default_rng(0), ["q4_0"], tokens, 32, 32, experts=[2], top_k=1)
        chosen[0] = 2
        out = run("mix_experts", x, chosen, *others)
        assert np.isnan(out[0]).all() and not np.isnan(out[1:]).any()


def mistakes_are_refused(run):
    from cuda_kernels import ops as twins
    from cuda_kernels.runtime import backend

    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 64), matrix(rng, "q4_0", 3, 32)
    with pytest.raises(KVFlashError, match=r"weight must have the shape \[any, 64\], not \[3, 32\]"):
        run("linear", x, weight)
    with pytest.raises(KVFlashError, match=r"table must have the shape \[any, any\]"):
        run("embed", matrix(rng, "q4_0", 2, 3, 32), ints(0))
    with pytest.raises(KVFlashError, match="must not be empty"):
        run("linear", x[:, :32], weight[:0])
    with pytest.raises(KVFlashError, match="upload it first"):
        twins.linear(backend().arrays.asarray(x[:, :32]), weight)


def random_weights_have_the_spread_asked_for(run):
    from cuda_kernels.ops.quantised import packing

    with patch.object(packing, "RANDOM_BLOCKS", 31):
        table = packing.random_packed("iq3_s", (4, 16 * 256), 0.5, seed=0, unrounded=False)
    rows = run("embed", table, ints(0, 1, 2, 3))
    assert abs(rows.std() - 0.5) < 0.05 and abs(np.corrcoef(rows)[0, 1:]).max() < 0.3


QUICK = [
    packing_keeps_the_size,
    a_view_is_packed_in_parts,
    every_power_of_two_of_mxfp4_is_exact,
    a_bad_index_gives_nan,
    mistakes_are_refused,
]
SLOW = [
    a_tall_matrix_is_multiplied_in_slabs,
    rows_too_long_for_shared_memory_are_multiplied_too,
    activations_of_any_size_keep_their_precision,
    a_nan_is_not_rounded_away,
    a_bad_expert_gives_nan,
    random_weights_have_the_spread_asked_for,
]


@pytest.mark.parametrize("check", [*QUICK, *(pytest.param(check, marks=pytest.mark.slow) for check in SLOW)])
def test_in_the_simulator(simulate, check):
    simulate(check, in_simulator)


@pytest.mark.gpu
@pytest.mark.parametrize("check", QUICK + SLOW)
def test_on_a_gpu(check):
    open_device("cuda")
    check(on_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "tolerance"), [(1, INTEGERS), (16, HALF), (200, BFLOAT)])
def test_a_head_of_real_size(tokens, tolerance):
    """It is packed in many parts and dequantised in ten slabs."""
    gpu, rng = open_device("cuda"), np.random.default_rng(0)
    rows, order = matrix(rng, "q6_k", 97, 5120), np.arange(248320) % 97
    x, head = normal(rng, tokens, 5120), gpu.upload_quantised(rows[order])
    assert_close(gpu.download(gpu.ops.linear(gpu.upload(x), head)), ops.linear(x, rows)[:, order], tolerance)
    assert_close(gpu.download(gpu.ops.embed(head, gpu.upload(ints(248319)))), rows[order[-1:]].dequantise(), 0)


def test_the_compile_cache_follows_the_codebooks(tmp_path, monkeypatch):
    pytest.importorskip("numba_cuda")
    from cuda_kernels.backends import compiler

    assert (compiler.FORMATS / "weight_tables.py").exists()
    monkeypatch.setattr(compiler, "FORMATS", tmp_path)
    before = compiler._sources_digest.__wrapped__()
    (tmp_path / "weight_tables.py").write_text("LEVELS = 1")
    assert compiler._sources_digest.__wrapped__() != before


def cold_experts_keep_their_bits(kinds, tokens):
    """The GPU's layout of each format, taken apart and fetched by the twins."""
    from cuda_kernels import ops as twins
    from cuda_kernels.ops.quantised.packing import pack, take_apart

    device, rng = CpuDevice(), np.random.default_rng(0)
    device.ops, device.take_apart = twins, take_apart
    stacks = Stacks(
        *(
            normal(rng, 4, 32, 32, dtype=bfloat16, deviation=0.2)
            if kind == "bf16"
            else pack(random_matrix(kind, (4, 32, 32), 0.2, seed))
            for seed, kind in enumerate(kinds)
        )
    )
    x, shares, chosen = normal(rng, tokens, 32), normal(rng, tokens, 2), np.int32([[3, 1], [0, 3]] * tokens)[:tokens]
    split = HostExperts(device, stacks, np.array([False, True, True, False]))
    split.work_in(np.full(split.workspace_bytes, 0xFF, np.uint8))
    expected = twins.mix_experts(x, chosen, shares, *stacks, "silu")
    assert np.isfinite(expected).all()
    assert_close(twins.mix_experts(x, chosen, shares, *split.fetch(chosen), "silu"), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "tokens"), [(["q5_0", "bf16", "iq4_nl"], 1), (["bf16"] * 3, 1)])
def test_cold_experts_keep_their_bits(simulate, kinds, tokens):
    simulate(cold_experts_keep_their_bits, kinds, tokens)


def a_packed_stack_comes_apart_by_expert(kind):
    from cuda_kernels.ops.quantised.packing import pack, take_apart

    matrix, kept = random_matrix(kind, (4, 3, 256), 1.0, 0), np.array([3, 1])
    parts, put_together = take_apart(pack(matrix))
    actual, expected = put_together([part[kept] for part in parts]), pack(matrix[kept])
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert [plane.tobytes() for plane in actual.planes] == [plane.tobytes() for plane in expected.planes]


@pytest.mark.parametrize("kind", WEIGHT_FORMATS)
def test_a_packed_stack_comes_apart_by_expert(simulate, kind):
    simulate(a_packed_stack_comes_apart_by_expert, kind)
