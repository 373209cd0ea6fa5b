"""The NumPy ops that paging rests on, against literal versions of their definitions."""

import gguf
import numpy as np
import pytest

from refimpl import KVFlashError, ops
from refimpl.cache.footprint import footprint
from refimpl.cache_spec import Heads, Paged
from refimpl.conformance.cases import hard_cases
from refimpl.decoding.sampling import Sampler
from refimpl.device import CpuDevice
from refimpl.ops.formats.kv import FORMATS
from refimpl.ops.types import BlockTable
from refimpl.paging.pool import Pool
from refimpl.paging.settings import Settings

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32)


@pytest.mark.parametrize("kv", ["q8_0", "q4_0"])
def test_quantised_values_have_the_bits_of_the_gguf_package(kv):
    hard = [case.inputs["x"].reshape(-1, 32) for case in hard_cases().values() if case.op == kv]
    x = np.concatenate([*hard, normal(20_000, 32) * np.exp(2 * normal(20_000, 1, seed=1) - 4)])
    kind = gguf.GGMLQuantizationType[kv.upper()]
    theirs = gguf.quantize(x, kind)
    codes, scales = FORMATS[kv].encode(x)
    assert scales.tobytes() == theirs[:, :2].tobytes()
    assert FORMATS[kv].decode(codes, scales).tobytes() == gguf.dequantize(theirs, kind).tobytes()


@pytest.mark.parametrize("size", [32, 96, 256])
def test_hadamard_keeps_dot_products_spreads_outliers_and_undoes_itself(size):
    a, b = normal(2, 5, size)
    np.testing.assert_allclose(ops.hadamard(a) @ ops.hadamard(b).T, a @ b.T, atol=1e-4)
    np.testing.assert_allclose(ops.hadamard(ops.hadamard(a)), a, atol=1e-5)
    assert np.abs(ops.hadamard(np.eye(size, dtype=F32))).max() < 0.18


def head_size(kv):
    return max(32, FORMATS[kv].group)


def poisoned_pool(kv):
    pool = Pool(CpuDevice(), blocks=5, layers=2, heads=Heads(6, 2, head_size(kv), 1.0), chunk=4, kv=FORMATS[kv])
    pool.memory[:] = 0xFF  # NaN in every format
    return pool


@pytest.mark.parametrize("kv", FORMATS)
def test_scattered_rows_land_as_if_written_one_at_a_time(kv):
    together, apart, x, slots = poisoned_pool(kv), poisoned_pool(kv), normal(3, 2, head_size(kv)), np.array([13, 2, 7])
    ops.set_rows(together.keys[1], x, slots)
    for row, slot in zip(x, slots, strict=True):
        ops.set_rows(apart.keys[1], row[None], slot[None])
    assert together.memory.tobytes() == apart.memory.tobytes()
    stored = ops.get_rows(together.keys[1], np.arange(5))
    np.testing.assert_array_equal(stored[slots], FORMATS[kv].decode(*FORMATS[kv].encode(x)))
    assert np.isnan(np.delete(stored, slots, axis=0)).all()


@pytest.mark.parametrize("slot", [-1, 20])
def test_a_slot_out_of_range_never_reaches_a_write(slot):
    pool = poisoned_pool("f32")
    with pytest.raises(KVFlashError, match="slots must lie"):
        ops.set_rows(pool.keys[0], normal(2, 2, 32), np.array([3, slot]))
    assert (pool.memory == 0xFF).all()


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kv", FORMATS)
def test_attention_reads_only_visible_rows_even_when_all_scores_are_negative(kv, window):
    pool, positions = poisoned_pool(kv), np.array([0, 1, 2, 3, 8, 9, 10, 11, 12, 13, 14])  # chunk 1 is absent
    slots = np.array([12, 13, 14, 15, 0, 1, 2, 3, 16, 17, 18])
    live = slice(0 if window is None else 6, None)  # rows behind the window stay NaN too
    ops.set_rows(pool.keys[0], np.abs(normal(11, 2, head_size(kv)))[live], slots[live])
    ops.set_rows(pool.values[0], normal(11, 2, head_size(kv), seed=1)[live], slots[live])
    k, v = (ops.get_rows(rows[0], np.arange(5))[slots].astype(float) for rows in (pool.keys, pool.values))
    q, table = (
        -np.abs(normal(2, 6, head_size(kv), seed=2)),
        BlockTable(np.array([3, 0, 4, -1]), np.array([0, 8, 12, -1])),
    )

    out = ops.attend(q, pool.keys[0], pool.values[0], table, np.array([13, 14]), 0.3, window)
    for token, head in np.ndindex(2, 6):
        seen = [i for i, p in enumerate(positions) if 0 <= 13 + token - p < (window or 99)]
        weights = np.exp(0.3 * k[seen, head // 3] @ q[token, head])
        expected = weights @ v[seen, head // 3] / weights.sum()
        np.testing.assert_allclose(out[token, head], expected, atol=1e-5, equal_nan=False)


QWEN_27B = [Paged(Heads(24, 4, 256, 1 / 16), ())] * 16


@pytest.mark.parametrize(("kv", "mebibytes"), [("f32", 512), ("f16", 256), ("q8_0", 136), ("q4_0", 72), ("tq3_0", 56)])
def test_reported_bytes_are_the_real_ones(kv, mebibytes):
    pool = Pool(CpuDevice(), 64, 16, QWEN_27B[0].heads, 64, FORMATS[kv])
    assert pool.memory.nbytes == 4096 * footprint(QWEN_27B, Settings(4096, kv, 8192)).per_token == mebibytes << 20


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_sampling_frequencies(options, expected):
    sampler, logits = Sampler(**{"temperature": 1.0, "seed": 0} | options), np.log([0.1, 0.4, 0.2, 0.3], dtype=F32)
    counts = np.bincount([sampler.choose(logits, position) for position in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, expected, atol=0.03)
    assert ((counts == 0) == (np.array(expected) == 0)).all()


def test_nan_logits_are_never_sampled():
    with pytest.raises(KVFlashError, match="not finite"):
        Sampler().choose(np.array([0, np.nan, 1], F32), 0)
