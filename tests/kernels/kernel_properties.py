"""What holds beyond agreeing with NumPy. Each takes `run`, which calls a twin in the simulator or on a GPU."""

from itertools import product

import numpy as np
import pytest
from kernel_cases import CASES, RUNGS
from kernel_harness import assert_close, owner
from kernel_inputs import attention, full_rows, ints, normal, poisoned_rows
from ml_dtypes import bfloat16

from refimpl import ops
from refimpl.support.errors import KVFlashError


def placement_changes_no_bit(run, **settings):
    """Neither the blocks' numbers, nor the pool's size, nor the table's length."""
    first, *others = (
        run("attend", *attention(np.random.default_rng(0), placement=placement, spare=spare, **settings))
        for placement, spare in [(0, 0), (1, 3), (2, 70)]
    )
    assert np.isfinite(first).all()
    for other in others:
        assert_close(other, first, 0)


def a_slot_outside_the_pool_is_refused_or_if_trusted_not_written(run):
    x = normal(np.random.default_rng(0), 5, 1, 32)
    for rung, kv in product(RUNGS["set_rows"], ["f16", "q8_0"]):
        ours, expected = (poisoned_rows(kv, 2, 1, 3, 32) for _ in range(2))
        for slot in [-1, 6]:
            with pytest.raises(KVFlashError, match=r"slots must lie in 0\.\.5"):
                run(rung, ours, x[:2], ints(0, slot))
        run(rung, ours, x, ints(-1, 6, 1, -(2**31), 2**31 - 1), trusted=True)
        ops.set_rows(expected, x[2:3], ints(1))
        assert_close(owner(ours.codes), owner(expected.codes), 0)


def a_row_that_does_not_exist_reads_as_nan(run):
    rng = np.random.default_rng(0)
    for rows in [
        run("embed", normal(rng, 3, 5), ints(-1, 2, 3)),
        run("get_rows", full_rows(rng, "f16", 3, 1, 1, 8), ints(-1, 2, 3)),
        run(
            "mix_experts",
            normal(rng, 3, 2),
            ints(-1, 2, 3)[:, None],
            normal(rng, 3, 1),
            *normal(rng, 3, 3, 2, 2),
            "silu",
        ),
    ]:
        assert np.isnan(rows[[0, 2]]).all() and np.isfinite(rows[1]).all()
    x, chosen, *others = CASES["mix_experts-batch"].arguments()
    chosen[[0, 2]] = [[-1], [3]]
    assert np.flatnonzero(np.isnan(run("mix_experts", x, chosen, *others)[:, 0])).tolist() == [0, 2]


def nan_logits_still_choose_real_experts(run):
    logits = normal(np.random.default_rng(0), 2, 6)
    logits[0], logits[1, [0, 4]] = np.nan, np.nan
    for scoring in ["softmax", "sigmoid"]:
        assert_close(run("route", logits, 5, scoring)[0], ops.route(logits, 5, scoring)[0], 0)


def nan_in_a_visible_row_is_not_hidden(run, formats=(("f32", 8), ("q8_0", 64))):
    rng = np.random.default_rng(0)
    for kv, size in formats:
        q, keys, values, table, *rest = attention(rng, kv, (1, 1, size), chunk=4, length=6)
        row = normal(rng, 1, 1, size)
        row[0, 0, 3] = np.nan
        run("set_rows", keys, row, table.blocks[:1] * 4)
        assert np.isnan(run("attend", q, keys, values, table, *rest)).all()
    query, summaries = CASES["qk_scores-small"].arguments()
    summaries[0, 0, 0, 0] = np.nan
    assert np.isnan(run("qk_scores", query, summaries)).tolist() == [True, False, False]


def tq3_0_has_these_properties_too(run):
    """Apart, as its wide heads are slow to simulate."""
    nan_in_a_visible_row_is_not_hidden(run, [("tq3_0", 128)])
    placement_changes_no_bit(run, kv="tq3_0", heads=(1, 1, 128), chunk=4, length=14)
    rows, x, slots = CASES["set_rows-tq3_0"].arguments()
    run("set_rows", rows, x[:2], ints(-1, 9), trusted=True)
    assert (owner(rows.codes) == 0xFF).all()
    with pytest.raises(KVFlashError, match="this rung does not store tq3_0"):
        run(RUNGS["set_rows"][0], rows, x, slots)
    with pytest.raises(KVFlashError, match="multiple of 128, not 64"):
        run("rotate", x[..., :64], "randomised")


def scores_ignore_a_chunks_place_in_the_batch(run, scan="scan_chunks-f16", qk="qk_scores-small"):
    q, keys, starts, *rest = CASES[scan].arguments()
    last = keys._replace(codes=keys.codes[-1:], scales=keys.scales[-1:])
    assert_close(run("scan_chunks", q, last, starts[-1:], *rest), run("scan_chunks", q, keys, starts, *rest)[-1:], 0)
    assert_close(run("key_means", last), run("key_means", keys)[-1:], 0)
    query, summaries = CASES[qk].arguments()
    assert_close(run("qk_scores", query, summaries[-1:]), run("qk_scores", query, summaries)[-1:], 0)


def bad_arguments_are_refused(run):
    def misaligned(x):
        return np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)

    attend = "attend-f16-2-1-32-portable"
    for name, index, spoil, complaint in [
        (attend, 0, lambda q: q.astype(np.float16), "q must be float32, not float16"),
        (attend, 0, lambda q: q[..., :16], r"q must have the shape \[any, any, 32\]"),
        (attend, 0, lambda q: q.tolist(), "q must be a .* array"),
        (attend, 1, lambda keys: keys._replace(format="q8_0"), "keys.codes must be int8"),
        (attend, 1, lambda keys: keys._replace(codes=keys.codes[..., ::2]), "each block of keys must be contiguous"),
        (attend, 2, lambda _: poisoned_rows("f16", 1, 1, 3, 32), "same format and shape"),
        (attend, 3, lambda table: table._replace(starts=table.starts[1:]), "table.starts must have the shape"),
        (attend, 4, lambda positions: positions.astype(np.int64), "positions must be int32"),
        (attend, 6, lambda _: 0, "window must be a whole number of at least 1"),
        ("attend-f32-4-2-8-window", 0, lambda q: q[:, :3], "3 heads cannot share 2"),
        ("set_rows-q8_0", 0, lambda rows: rows._replace(scales=rows.scales[..., :1]), "rows.scales must have"),
        ("set_rows-f16", 2, lambda slots: slots[1:], "slots must have the shape"),
        ("linear-f32-3x5x37", 1, lambda weight: weight[::2], "weight must be contiguous"),
        ("linear-f32-1x3x37", 0, misaligned, "x must be aligned"),
        ("rms_norm-heads", 1, lambda weight: weight.astype(bfloat16), "weight must be float32"),
        ("rope-whole", 2, lambda _: np.ones(5, np.float32), "5 frequencies are too many"),
        ("hadamard-24", 0, lambda _: np.ones((1, 1024), np.float32), "head sizes from 1 to 512"),
        ("gate-silu", 1, lambda gates: gates[:, :2], "that many gates or one"),
        ("gate-silu", 2, lambda _: "relu", "unknown activation 'relu'"),
        ("route-softmax", 1, lambda _: 38, "top_k must lie in 1..37"),
        ("mix_experts-bf16-wide-up", 5, lambda down: down[1:], "down_proj must have the shape"),
        ("delta_rule-odd", 8, lambda state: state[1:], "new_state must have the shape"),
    ]:
        arguments = list(CASES[name].arguments())
        arguments[index] = spoil(arguments[index])
        with pytest.raises(KVFlashError, match=complaint):
            run(CASES[name].op, *arguments)


def an_expert_that_does_not_exist_is_not_fetched_or_counted(run):
    (_, homes, hot, cold, parts), uses = CASES["fetch_experts-one-token"].arguments(), np.zeros(7, np.int64)
    chosen, expected = np.int32([[5, 7], [-1, 5]]), np.concatenate(parts, axis=1)
    expected[5] = np.concatenate([hot, cold])[homes[5]]
    run("fetch_experts", chosen, homes, hot, cold, parts)
    run("count_uses", chosen, uses)
    assert_close(np.concatenate(parts, axis=1), expected, 0)
    assert uses.tolist() == [0, 0, 0, 0, 0, 2, 0]


PROPERTIES = [
    an_expert_that_does_not_exist_is_not_fetched_or_counted,
    a_slot_outside_the_pool_is_refused_or_if_trusted_not_written,
    a_row_that_does_not_exist_reads_as_nan,
    nan_logits_still_choose_real_experts,
    nan_in_a_visible_row_is_not_hidden,
    scores_ignore_a_chunks_place_in_the_batch,
    bad_arguments_are_refused,
]
