"""The CPU's Numba twins against the NumPy definitions."""

import os
import platform
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from gguf_tools import golden

from refimpl import KVFlashError, ops
from refimpl.cache_spec import Heads
from refimpl.cpu_kernels import CompiledOps as twins
from refimpl.device import CompiledCpuDevice
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.formats.weights import WEIGHT_FORMATS, random_matrix, widened
from refimpl.ops.types import Attended, BlockTable
from refimpl.paging.pool import NEVER, Pool

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def slow_but(quick, formats):
    """Each takes a moment to compile. The golden GGUF files run them all in the quick tests."""
    return [pytest.param(format, marks=[pytest.mark.slow] * (format != quick)) for format in formats]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(format, *shape, seed=0):
    if format in FLOATS:
        return (noise(*shape, seed=seed) * shape[-1] ** -0.5).astype(FLOATS[format])
    return replace(random_matrix(format, shape, shape[-1] ** -0.5, seed), unrounded=True)


def assert_close(ours, theirs, tolerance=1e-5):
    assert ours.dtype == np.float32 and ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("format", slow_but("q4_k", [*WEIGHT_FORMATS, *FLOATS]))
def test_every_weight_is_decoded_exactly(format):
    weights = matrix(format, 39, 512)
    assert np.array_equal(twins.linear(np.eye(512, dtype=np.float32), weights).T, widened(weights))


@pytest.mark.parametrize("format", slow_but("q4_k", [*WEIGHT_FORMATS, *FLOATS]))
def test_a_token_has_the_same_bits_alone_and_in_a_batch(format):
    x, weights = noise(7, 512), matrix(format, 39, 512)
    batch = twins.linear(x, weights)
    assert_close(batch, x.astype(np.float64) @ widened(weights).T)
    assert np.array_equal(np.vstack([twins.linear(row[None], weights) for row in x]), batch)


@pytest.mark.parametrize("format", slow_but("q4_k", WEIGHT_FORMATS))
def test_the_fast_path_is_the_product_with_activations_rounded_to_16_bits(format):
    x, weights = noise(1, 512), replace(matrix(format, 39, 512), unrounded=False)
    x[0, 100] = -3276.7  # so the unit is a tenth
    fast, dequantised = twins.linear(x, weights), weights.dequantise().astype(np.float64)
    assert_close(fast, np.rint(x * 10.0) / 10 @ dequantised.T, 2e-4)
    assert np.abs(fast - x @ dequantised.T).max() > 0.01


def test_the_fast_path_on_zeros_and_on_what_is_not_finite():
    weights = replace(matrix("q4_k", 3, 256), unrounded=False)
    assert not twins.linear(np.zeros((1, 256), np.float32), weights).any()
    for value in (np.nan, np.inf):
        x = noise(1, 256)
        x[0, 77] = value
        assert not np.isfinite(twins.linear(x, weights)).any()


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 3, 64])
@pytest.mark.parametrize("rows", [401, 1000])
def test_threads_change_no_bit(rows, threads, monkeypatch):
    x, weights = noise(13, 256), matrix("q4_k", rows, 256)
    one_by_one = np.hstack([twins.linear(x, weights[row : row + 1]) for row in range(rows)])  # too small for threads
    monkeypatch.setattr("refimpl.cpu_kernels.products.THREADS", threads)
    assert np.array_equal(twins.linear(x, weights), one_by_one)
    assert np.array_equal(twins.linear(x[:1], weights), one_by_one[:1])


@pytest.mark.slow
def test_real_threads_and_a_second_start_give_the_same_bits():
    """The tests' own process has one thread. The second of these takes its machine code from the first one's cache."""
    script = (
        "import sys, zlib; from refimpl import Context, load_model;"
        "context = Context(load_model(sys.argv[1]), pool=None, max_ctx=70);"
        "print(zlib.crc32(context.feed(range(69)).tobytes() + context.feed([7]).tobytes()))"
    )
    command = [sys.executable, "-c", script, golden("qwen35moe_quant")]
    answers = {subprocess.check_output(command, env=os.environ | {"NUMBA_NUM_THREADS": n}) for n in ("2", "1")}
    assert len(answers) == 1


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an older x86 processor, and runs that")
def test_a_processor_with_small_tiles_and_no_float16():
    old = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    chosen = ["-m", "not gpu", "-k", "(q5_0 or f16) and not bf16"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__, *chosen], env=os.environ | old, check=True)


def test_strided_inputs_odd_widths_and_wrong_shapes():
    x, weights = noise(64, 5).T[:, ::2], matrix("q8_0", 20, 32)[::2]
    for tokens in (x, x[:1]):
        assert_close(twins.linear(tokens, weights), ops.linear(tokens, weights))
    assert_close(twins.linear(noise(2, 20), matrix("f16", 3, 20)), ops.linear(noise(2, 20), matrix("f16", 3, 20)))
    with pytest.raises(ValueError, match="cannot multiply"):
        twins.linear(noise(1, 64), weights)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_experts(activation):
    x, stacks = noise(9, 256), [matrix("q4_k", 5, 32, 256), matrix("f16", 5, 32, 256), matrix("q5_0", 5, 256, 32)]
    chosen, shares = ops.route(noise(9, 5), 2, "softmax")
    mixed = twins.mix_experts(x, chosen, shares, *stacks, activation)
    assert_close(mixed, ops.mix_experts(x, chosen, shares, *stacks, activation))
    assert np.array_equal(twins.mix_experts(x[4:5], chosen[4:5], shares[4:5], *stacks, activation), mixed[4:5])


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid"])
def test_gate(activation):
    gates = np.concatenate([np.linspace(-30, 30, 4088), [0, -1e-30, 90, -90, 1e4, -1e4, 1e10, -1e10]]).astype(
        np.float32
    )
    x = noise(len(gates))
    assert_close(twins.gate(x, gates, activation), ops.gate(x, gates.astype(np.float64), activation), 5e-7)
    assert np.isnan(twins.gate(x, gates * np.nan, activation)).all()


def test_rms_norm_and_rope():
    x, weight = noise(5, 3, 2, 40)[:, :, 1], noise(40)
    assert_close(twins.rms_norm(x, weight, 1e-3), ops.rms_norm(x, weight, 1e-3), 1e-6)
    positions = np.array([0, 7, -3, 100_000, 8], np.int32)
    for frequencies, gain in [(noise(20), 1.0), (noise(6), 1.0), (noise(6), 1.3)]:
        assert np.array_equal(twins.rope(x, positions, frequencies, gain), ops.rope(x, positions, frequencies, gain))


def check_attend_more(q, *others):
    ours, theirs = (Attended(noise(*q.shape, seed=5), 4 + noise(*q.shape[:2], seed=6)) for _ in range(2))
    twins.attend_more(ours, q, *others)
    ops.attend_more(theirs, q, *others)
    assert_close(ours.mixed, theirs.mixed)
    assert_close(ours.log_mass, theirs.log_mass)


@pytest.mark.parametrize(
    ("kv", "tokens", "heads", "kv_heads", "size", "window"),
    [
        ("f32", 1, 6, 2, 64, None),
        ("f32", 11, 7, 1, 80, None),
        ("f32", 11, 2, 2, 128, 13),
        ("f16", 5, 6, 2, 64, None),
        ("q8_0", 5, 6, 2, 32, None),
        pytest.param("f32", 11, 64, 4, 48, None, marks=pytest.mark.slow),  # large enough to be cut up for threads
    ],
)
def test_attention_reads_only_what_it_sees(kv, tokens, heads, kv_heads, size, window, monkeypatch):
    """Every slot that is not written holds NaN, and one chunk is evicted in the middle of the batch."""
    monkeypatch.setattr("refimpl.cpu_kernels.attention.THREADS", 3)
    pool = Pool(CompiledCpuDevice(), 7, 2, Heads(heads, kv_heads, size, 1), 8, FORMATS[kv])
    pool.memory.fill(0xFF)
    keys, values, end = pool.keys[1], pool.values[1], 77
    blocks, starts = np.array([3, 0, 5, 6, 1, -1], np.int32), np.array([0, 24, 56, 64, 72, -1], np.int32)
    slots = (blocks[:5, None] * 8 + np.arange(8, dtype=np.int32)).ravel()[:-3]
    for rows, seed in ((keys, 1), (values, 2)):
        twins.set_rows(rows, written := noise(len(slots), kv_heads, size, seed=seed), slots)
        assert kv != "f32" or np.array_equal(ops.get_rows(rows, blocks[:5])[:-3], written)
    q, positions = noise(tokens, heads, size), np.arange(end - tokens, end, dtype=np.int32)
    for until in (None, np.array([NEVER, end - 2, NEVER, NEVER, NEVER, -1], np.int32)):
        arguments = q, keys, values, BlockTable(blocks, starts, until), positions, 0.3, window
        assert_close(twins.attend(*arguments), ops.attend(*arguments))
        check_attend_more(*arguments[:-1])

    if kv == "f32":
        twins.set_rows(keys, np.full((1, kv_heads, size), np.nan, np.float32), slots[-1:])
        assert np.isnan(twins.attend(*arguments)[-1]).all(), "a NaN that is seen must show"


@pytest.mark.parametrize("keys_seen", [1, 255, 256, 257, 321, 384])
def test_one_token_whose_keys_are_split_into_parts(keys_seen):
    pool = Pool(CompiledCpuDevice(), 6, 1, Heads(3, 1, 32, 1), 64, FORMATS["f32"])
    pool.memory.fill(0xFF)
    slots, blocks = np.arange(keys_seen, dtype=np.int32), np.arange(6, dtype=np.int32)
    for rows, seed in ((pool.keys[0], 1), (pool.values[0], 2)):
        twins.set_rows(rows, noise(keys_seen, 1, 32, seed=seed), slots)
    arguments = noise(1, 3, 32), pool.keys[0], pool.values[0], BlockTable(blocks, 64 * blocks), slots[-1:], 0.7
    assert_close(twins.attend(*arguments), ops.attend(*arguments))
    check_attend_more(*arguments)


@pytest.mark.parametrize("slot", [-1, 16])
def test_a_slot_outside_the_pool_is_refused_and_nothing_is_written(slot):
    pool = Pool(CompiledCpuDevice(), 2, 1, Heads(1, 1, 16, 1), 8, FORMATS["f32"])
    with pytest.raises(KVFlashError, match="slots must lie in"):
        twins.set_rows(pool.keys[0], noise(2, 1, 16), np.array([0, slot], np.int32))
    assert not pool.memory.any()


@pytest.mark.parametrize(("kv", "recent", "chunk"), [("f32", 7, 5), ("f16", 2, 64), ("f32", 1, 300), ("q8_0", 2, 3)])
def test_a_scan_gives_each_chunks_mass(kv, recent, chunk):
    pool = Pool(CompiledCpuDevice(), blocks=3, layers=1, heads=Heads(6, 2, 32, 1.0), chunk=chunk, kv=FORMATS[kv])
    (keys,) = pool.keys
    ops.set_rows(keys, noise(3 * chunk, 2, 32), np.arange(3 * chunk, dtype=np.int32))
    frequencies = (10_000.0 ** -np.linspace(0, 1, 12)).astype(np.float32)
    arguments = 2 * noise(recent, 6, 32), keys, np.array([0, 70_000, 640], np.int32), frequencies, 0.2
    np.testing.assert_allclose(twins.scan_chunks(*arguments), ops.scan_chunks(*arguments), atol=1e-5, equal_nan=False)
