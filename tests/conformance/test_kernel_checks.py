"""The `check_` functions pass our ops, and fail lazy or subtly wrong ones."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from adapters import OURS

from refimpl import KVFlashError
from refimpl.conformance import (
    WrongOutput,
    answers,
    check_attention,
    check_hadamard,
    check_qk_scores,
    check_quantisation,
    check_set_rows,
)
from refimpl.conformance.cases import hard_cases
from refimpl.ops.formats import tq3

CHECKS = {
    "attention": check_attention,
    "set_rows": check_set_rows,
    "q8_0": partial(check_quantisation, kv="q8_0"),
    "q4_0": partial(check_quantisation, kv="q4_0"),
    "tq3_0": partial(check_quantisation, kv="tq3_0"),
    "hadamard": check_hadamard,
    "qk_scores": check_qk_scores,
}


def test_our_attention():
    check_attention(OURS["attention"])


def test_our_set_rows():
    check_set_rows(OURS["set_rows"])


@pytest.mark.parametrize("op", ["q8_0", "q4_0", "tq3_0", "hadamard", "qk_scores"])
def test_our_other_ops(op):
    CHECKS[op](OURS[op])


LAZY = {
    "zeros": np.zeros_like,
    "NaN": lambda right: right * np.nan,
    "its index": lambda right: np.arange(right.size).reshape(right.shape),
    "one element off": lambda right: right + 0.002 * (np.arange(right.size) == right.size - 1).reshape(right.shape),
    "another shape": lambda right: right[None],
}


@pytest.mark.parametrize("op", CHECKS)
@pytest.mark.parametrize("laziness", LAZY)
def test_a_lazy_function_fails(op, laziness):
    with pytest.raises(WrongOutput, match=op):
        CHECKS[op](lambda *inputs: LAZY[laziness](answers.OPS[op].answer(*inputs)))


def test_the_worst_element_is_located():
    def attention(*inputs):
        out = OURS["attention"](*inputs)
        out[0, 0, [3, 5]] += [0.01, 0.02]
        return out

    with pytest.raises(WrongOutput, match=r"attention-plain .* 2 of 64 .* token 0, head 0, dim 5"):
        check_attention(attention)


@pytest.mark.parametrize(
    ("name", "misread"),
    [
        ("scale", lambda q, k, v, blocks, starts, at, scale, window: (blocks, starts, at, q.shape[2] ** -0.5, window)),
        (
            "window-gap",
            lambda q, k, v, blocks, starts, at, scale, window: (
                blocks,
                *closed_up(starts, at, k.shape[2]),
                scale,
                window,
            ),
        ),
    ],
)
def test_the_hard_cases_alone_catch_an_ignored_argument(name, misread):
    with pytest.raises(WrongOutput, match=f"attention-{name} "):
        check_attention(lambda *inputs: OURS["attention"](*inputs[:3], *misread(*inputs)), examples=0)


def closed_up(starts, positions, chunk):
    """As if nothing had been evicted."""
    together = chunk * np.arange(len(starts))
    return together, positions - starts[-1] + together[-1]


@pytest.mark.parametrize("windows", [True, False])
def test_other_float32_arithmetic_passes(windows):
    def attention(q, *rest):
        """The scale goes in with log2(e), as for an exp2, which rounds every query."""
        return OURS["attention"](q * np.float32(np.log2(np.e)), *rest[:-2], rest[-2] * np.log(2), rest[-1])

    check_attention(attention, windows=windows)


def test_the_hard_cases_tell_a_division_from_ggmls_reciprocal():
    def q8_0(x):
        groups = x.reshape(-1, 32)
        scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
        steps = (groups / np.where(scales, scales, 1)).astype(float)
        return (np.sign(steps) * np.floor(np.abs(steps) + 0.5) * scales.astype(np.float16)).reshape(x.shape)

    with pytest.raises(WrongOutput, match="q8_0-halves"):
        check_quantisation(q8_0, "q8_0", examples=0)


@pytest.mark.parametrize(
    ("name", "wrong", "case"),
    [
        ("SIGNS", tq3.SIGNS[::-1], "plain"),
        ("THRESHOLDS", np.nextafter(tq3.THRESHOLDS, 1), "ties"),  # a tie goes down
        ("CENTROIDS", tq3.CENTROIDS.astype(np.float16).astype(np.float32), "plain"),
    ],
)
def test_a_subtly_wrong_tq3_0_fails(monkeypatch, name, wrong, case):
    monkeypatch.setattr(tq3, name, wrong)
    with pytest.raises(WrongOutput, match=f"tq3_0-{case}"):
        check_quantisation(OURS["tq3_0"], "tq3_0", examples=0)


def test_slot_order_is_told_from_a_wrong_answer():
    def in_slot_order(q, keys, values, blocks, starts, *rest):
        """Our op wants a rising table only to cut off hidden slots, so those are cleared here."""
        order = blocks.argsort()
        return OURS["attention"](
            q,
            np.nan_to_num(keys, posinf=0, neginf=0),
            np.nan_to_num(values, posinf=0, neginf=0),
            blocks[order],
            starts[order],
            *rest,
        )

    check_attention(in_slot_order, same_bits=False, examples=0)
    with pytest.raises(WrongOutput, match=r"attention-shuffled .* last bits"):
        check_attention(in_slot_order)


def test_equal_summaries_must_tie_exactly():
    def scores(query, summaries):
        return OURS["qk_scores"](query, summaries) + 1e-9 * np.arange(len(summaries))

    check_qk_scores(scores, same_bits=False, examples=0)
    with pytest.raises(WrongOutput, match="qk_scores-ties"):
        check_qk_scores(scores)


def test_a_fault_at_other_sizes_is_found_and_shrunk():
    def attention(q, *rest):
        return OURS["attention"](q, *rest) * (q.shape[2] != 128)

    with pytest.raises(WrongOutput, match=r"a random case .* tokens=1, .* size=128"):
        check_attention(attention)


@pytest.mark.parametrize(("precision", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_inputs_fit_16_bits_and_a_16_bit_output_needs_its_own_tolerance(precision, dtype):
    for case in hard_cases().values():
        for x in case.inputs.values():
            if np.asarray(x).dtype == np.float32:
                np.testing.assert_array_equal(x.astype(dtype).astype(np.float32), x)

    def attention(*inputs):
        return OURS["attention"](*inputs).astype(dtype)

    check_attention(attention, precision=precision, examples=5)
    with pytest.raises(WrongOutput):
        check_attention(attention)


def summing_in(dtype):
    """A flash kernel that takes one key at a time, and keeps its running sum of V in this type."""

    def attention(q, keys, values, blocks, starts, positions, scale, window):
        k, v = (rows[blocks].swapaxes(1, 2).reshape(-1, *rows.shape[1::2]) for rows in (keys, values))
        k, v = (rows.repeat(q.shape[1] // rows.shape[1], axis=1) for rows in (k, v))  # [S, H, D]
        held, out = (starts[:, None] + np.arange(keys.shape[2])).ravel(), np.empty_like(q)
        for token, position in enumerate(positions):
            top, total, mixed = np.float32(-1e30), 0, np.zeros(q.shape[1:], dtype)
            for key in np.flatnonzero((held <= position) & (position - held < (window or np.inf))):
                score = scale * (q[token] * k[key]).sum(axis=1, keepdims=True)
                old_top, top = top, np.maximum(top, score)
                shrink, weight = np.exp(old_top - top), np.exp(score - top)
                total, mixed = total * shrink + weight, ((mixed * shrink).astype(dtype) + weight * v[key]).astype(dtype)
            out[token] = mixed / total
        return out

    return attention


def test_a_float16_sum_of_v_is_told_that_it_needs_float32():
    check_attention(summing_in(np.float32), precision="f16", examples=0)
    check_attention(summing_in(np.float16), precision="bf16", examples=0)
    with pytest.raises(WrongOutput, match="running sum of V need float32"):
        check_attention(summing_in(np.float16), precision="f16")


@pytest.mark.parametrize("precision", ["f16", "bf16"])
@pytest.mark.parametrize(
    "misread",
    [
        lambda blocks, starts, at, scale, window: (np.sort(blocks), starts, at, scale, window),
        lambda blocks, starts, at, scale, window: (blocks, starts, at + 1, scale, window),
        lambda blocks, starts, at, scale, window: (blocks, starts, at, scale, window and window + 1),
        lambda blocks, starts, at, scale, window: (blocks[1:], starts[1:], at, scale, window),
    ],
    ids=["ignores the table", "sees one position ahead", "a window too wide", "drops the sink"],
)
def test_16_bit_tolerances_still_catch_a_planted_bug(precision, misread):
    def attention(*inputs):
        return OURS["attention"](*inputs[:3], *misread(*inputs[3:]))

    with pytest.raises(WrongOutput) as wrong:
        check_attention(attention, precision=precision, examples=0)
    assert precision == "bf16" or "float32" not in str(wrong.value)


def test_windows_and_cases_can_be_left_out():
    def attention(q, *rest):
        assert rest[-1] == 0 and q.shape[2] < 256
        return OURS["attention"](q, *rest)

    check_attention(attention, windows=False, skip=["attention-real-size"], examples=10)
    with pytest.raises(AssertionError) as raised:
        check_attention(attention)
    assert "attention-window" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "options", [{"precision": "f8"}, {"skip": ["nan"]}, {"skip": "hadamard-plain"}, {"examples": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(KVFlashError, match=next(iter(options))):
        check_hadamard(OURS["hadamard"], **options)


def only_6_chunks(q, keys, values, blocks, starts, *rest):
    return OURS["attention"](q, keys, values, blocks[-6:], starts[-6:], *rest)


def only_19_queries(*inputs):
    return OURS["attention"](*inputs) * (np.arange(len(inputs[0])) < 19)[:, None, None]


def only_3_bits_of_a_block(q, keys, values, blocks, *rest):
    return OURS["attention"](q, keys, values, blocks & 7, *rest)


def only_8_bits_of_a_block(q, keys, values, blocks, *rest):
    return OURS["attention"](q, keys, values, blocks & 255, *rest)


def only_7_tokens(pool, x, slots):
    return OURS["set_rows"](pool, x[:7], slots[:7])


def only_40_chunks(query, summaries):
    return OURS["qk_scores"](query, summaries) * (np.arange(len(summaries)) < 40)


def only_3_layers(query, summaries):
    return OURS["qk_scores"](query[:3], summaries[:, :3])


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        *(("attention", each) for each in (only_6_chunks, only_19_queries, only_3_bits_of_a_block)),
        ("attention", only_8_bits_of_a_block),
        ("set_rows", only_7_tokens),
        *(("qk_scores", each) for each in (only_40_chunks, only_3_layers)),
    ],
)
def test_a_kernel_that_is_right_only_at_small_sizes_fails(op, kernel):
    """By a hard case, so the vectors catch it too."""
    with pytest.raises(WrongOutput, match=f"{op}-many"):
        CHECKS[op](kernel, examples=0)
