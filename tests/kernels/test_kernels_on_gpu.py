"""The twins on a GPU. Asked for with `-m gpu` where there is none, these fail."""

from functools import partial

import numpy as np
import pytest
from kernel_cases import CASES, HALF, KV, REAL_HEADS, SPLIT
from kernel_harness import arrays_in, assert_close, check_case, fits_the_card, map_arrays, on_gpu, twin
from kernel_inputs import attention, ints, normal
from kernel_properties import (
    PROPERTIES,
    placement_changes_no_bit,
    scores_ignore_a_chunks_place_in_the_batch,
    tq3_0_has_these_properties_too,
)

from refimpl import ops
from refimpl.device import open_device
from refimpl.ops.types import BlockTable, Rows

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def gpu():
    return open_device("cuda")


@pytest.mark.parametrize("name", CASES)
def test_twin_matches_numpy(name):
    if not fits_the_card(name):
        pytest.skip("this rung is not for this card")
    check_case(on_gpu, name)


@pytest.mark.parametrize("check", [*PROPERTIES, tq3_0_has_these_properties_too])
def test_property(check):
    check(on_gpu)


@pytest.mark.parametrize("tokens", [1, 7, 150])
@pytest.mark.parametrize("heads", REAL_HEADS, ids=str)
@pytest.mark.parametrize("kv", KV)
def test_placement_changes_no_bit(kv, heads, tokens):
    placement_changes_no_bit(on_gpu, kv=kv, heads=heads, chunk=64, length=1253, tokens=tokens, evicted=[2, 5])


def test_scores_at_real_size_ignore_a_chunks_place():
    scores_ignore_a_chunks_place_in_the_batch(on_gpu, "scan_chunks-q8_0-real", "qk_scores-real")


@pytest.mark.parametrize("name", {case.twin: name for name, case in CASES.items()}.values())
def test_every_op_replays_in_a_graph(gpu, name):
    if not fits_the_card(name):
        pytest.skip("this rung is not for this card")
    op, arguments = twin(CASES[name].twin), map_arrays(gpu.upload, CASES[name].arguments())
    op = partial(op, trusted=True) if CASES[name].op == "set_rows" else op
    expected = map_arrays(gpu.download, op(*arguments))
    replay = gpu.replayable(lambda: op(*arguments))
    map_arrays(lambda array: array.fill(-7), replay())
    for actual, wanted in zip(arrays_in(replay()), arrays_in(expected), strict=True):
        assert_close(gpu.download(actual), wanted, 0)


def test_cublas_replays_in_a_graph_on_new_input(gpu):
    rng = np.random.default_rng(0)
    weight, x = gpu.random((700, 512), 1.0, 0), gpu.zeros((64, 512), np.float32)
    replay = gpu.replayable(lambda: gpu.ops.linear(x, weight))
    for _ in range(3):
        gpu.write(x, values := normal(rng, 64, 512))
        assert_close(gpu.download(replay()), ops.linear(values, gpu.download(weight)), SPLIT)


@pytest.mark.parametrize(("kv", "size", "tokens"), [("q8_0", 128, 1), ("q8_0", 128, 50), ("q8_0", 96, 1)])
def test_a_block_beyond_2_to_the_31_elements(gpu, kv, size, tokens):
    """On rungs 8, 9 and 5. It starts 5 * 2**30 elements into the pool."""
    settings = {"chunk": 64, "length": 50, "tokens": tokens, "spare": 0}
    q, keys, values, table, *rest = attention(np.random.default_rng(0), kv, (12, 2, size), **settings)
    memory = gpu.zeros((6, 1 << 30), np.uint8)
    far = []
    for offset, rows in [(0, keys), (1 << 20, values)]:
        codes = gpu.view(memory, offset, rows.codes.shape[1:], rows.codes.dtype)
        far.append(Rows(kv, codes, gpu.view(memory, offset + (1 << 19), rows.scales.shape[1:], np.float16)))
        x = ops.get_rows(rows, ints(0))[:50]
        gpu.ops.set_rows(far[-1], gpu.upload(x), gpu.upload(ints(*range(5 * 64, 5 * 64 + 50))))
        ops.set_rows(rows, x, np.arange(50))
        assert_close(gpu.download(codes[5, :, :50]), rows.codes[0, :, :50], 0)
    far_table = BlockTable(gpu.upload(ints(5)), gpu.upload(table.starts))
    out = gpu.ops.attend(gpu.upload(q), *far, far_table, *map_arrays(gpu.upload, tuple(rest)))
    assert_close(gpu.download(out), ops.attend(q, keys, values, table, *rest), HALF)
