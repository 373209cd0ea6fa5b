"""Inputs for the checked ops: builders that take any sizes, and the hard cases that the vectors hold."""

from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from refimpl.conformance.answers import OPS, PRECISIONS, tq3_0_is_clear


@dataclass(frozen=True)
class Case:
    op: str
    inputs: dict[str, Any] = field(repr=False)  # arrays and numbers, in the order of the op's arguments
    about: str
    same_bits_as: str | None = None  # a hard case whose output must be identical to this one's
    ties: tuple[int, ...] = ()  # elements of the output that must be identical to each other
    slack: float = 0.0  # added to the op's share of error

    def expected(self) -> np.ndarray:
        return OPS[self.op].answer(**self.inputs)

    def tolerance(self, expected: np.ndarray, precision: str) -> np.ndarray:
        """For each element."""
        op = OPS[self.op]
        largest = np.maximum(np.abs(expected).max(axis=-1, keepdims=True), op.least)
        return np.broadcast_to((op.shares[PRECISIONS.index(precision)] + self.slack) * largest, expected.shape).copy()


def narrow(x: np.ndarray) -> np.ndarray:
    """As float32 that float16 and bfloat16 both hold exactly, so that every engine starts from the same numbers."""
    return (np.round(x * 1024) / 1024).astype(ml_dtypes.bfloat16).astype(np.float32)


def attention_case(
    *,
    chunks: tuple[int, ...] = (0, 2, 5, 6),
    chunk: int = 16,
    unwritten: int = 0,
    tokens: int = 1,
    kv_heads: int = 2,
    group: int = 3,
    size: int = 64,
    window: int = 0,
    sharpness: int = 1,
    scores: str = "ordinary",
    hidden: str = "old rows",
    placement: int | None = None,
    free: int = 2,
    seed: int = 0,
) -> Case:
    """These `chunks` are resident, and the last lacks `unwritten` rows. The queries are the last `tokens` positions.

    `scores` are "ordinary", "negative", "huge" or "tied". Slots that no query sees hold "old rows", "zeros" or "nan".
    `sharpness`, a power of two, multiplies the usual scale. `placement` seeds a shuffle of the blocks, of
    which `free` hold no chunk.
    """
    about = ", ".join(f"{name}={value!r}" for name, value in locals().items())
    rng, end = np.random.default_rng(seed), (chunks[-1] + 1) * chunk - unwritten
    q = 2 * rng.standard_normal((tokens, kv_heads * group, size))
    k, v = rng.standard_normal((2, len(chunks) + free, kv_heads, chunk, size))
    scale = sharpness * 2.0 ** -(size.bit_length() // 2)  # a power of two, so that scaling a query rounds nothing
    if scores in ("negative", "huge"):  # by 110 or so, where float32's exp is 0 or infinite
        q[..., 0], k[..., 0] = 8, (14 if scores == "huge" else -14) / scale
    elif scores == "tied":
        k[:] = k[0, :, :1]

    starts = np.array(chunks, np.int32) * chunk
    held = np.concatenate([starts[:, None] + np.arange(chunk), np.full((free, chunk), end)])
    unseen = (held >= end) | (held <= end - tokens - window if window else False)
    if hidden != "old rows":
        for rows in (k, v):
            rows.swapaxes(1, 2)[unseen] = np.resize([np.nan, np.inf, -np.inf], size) if hidden == "nan" else 0
    order = np.arange(len(k)) if placement is None else np.random.default_rng(placement).permutation(len(k))
    inputs = {
        "q": narrow(q),
        "keys": narrow(k)[order.argsort()],
        "values": narrow(v)[order.argsort()],
        "blocks": order[: len(chunks)].astype(np.int32),
        "starts": starts,
        "positions": np.arange(end - tokens, end, dtype=np.int32),
        "scale": scale,
        "window": window,
    }
    slack = 5e-4 if scores in ("negative", "huge") else 0  # float32 holds a score of 110 to about 1e-5
    return Case("attention", inputs, about, slack=slack)


def set_rows_case(slots: list[int], shape: tuple[int, int, int, int] = (5, 2, 16, 64), seed: int = 0) -> Case:
    rng = np.random.default_rng(seed)
    pool, x = rng.standard_normal(shape), rng.standard_normal((len(slots), shape[1], shape[3]))
    inputs = {"pool": narrow(pool), "x": narrow(x), "slots": np.array(slots, np.int32)}
    return Case("set_rows", inputs, f"{slots=}, {shape=}, {seed=}")


def rows_case(op: str, rows: int = 5, size: int = 64, outlier: float = 1.0, seed: int = 0) -> Case:
    """For "q8_0", "q4_0" or "hadamard". One channel is `outlier` times as large as the others."""
    x = np.random.default_rng(seed).standard_normal((rows, size))
    x[:, 7] *= outlier
    return Case(op, {"x": narrow(x)}, f"{rows=}, {size=}, {outlier=}, {seed=}")


def tq3_case(rows: int = 5, size: int = 128, outlier: float = 1.0, seed: int = 0) -> Case:
    """Only rows whose codes and scales are the same in any order of arithmetic. Few are not."""
    x = rows_case("tq3_0", 2 * rows + 8, size, outlier, seed).inputs["x"]
    return Case("tq3_0", {"x": x[tq3_0_is_clear(x)][:rows]}, f"{rows=}, {size=}, {outlier=}, {seed=}")


def qk_case(chunks: int = 7, layers: int = 3, kv_heads: int = 2, group: int = 3, size: int = 64, seed: int = 0) -> Case:
    about, rng = f"{chunks=}, {layers=}, {kv_heads=}, {group=}, {size=}, {seed=}", np.random.default_rng(seed)
    query = rng.standard_normal((layers, kv_heads * group, size))
    summaries = rng.standard_normal((chunks, layers, kv_heads, size))
    return Case("qk_scores", {"query": narrow(query), "summaries": narrow(summaries)}, about)


def hard_cases() -> dict[str, Case]:
    """By name. Within an op the easy ones come first, so that the first failure is the plainest."""
    formats = _quantisation("q8_0") | _quantisation("q4_0") | _tq3_0()
    return _attention() | _set_rows() | formats | _hadamard() | _qk_scores()


def _attention() -> dict[str, Case]:
    real: dict[str, Any] = {"chunks": (0, 900, 4094, 4095), "chunk": 64, "kv_heads": 4, "group": 6, "size": 256}
    negative: dict[str, Any] = {"scores": "negative", "hidden": "zeros"}
    settings: dict[str, tuple[str, dict[str, Any]]] = {
        "plain": ("one query, one head, and nothing evicted", {"chunks": (0, 1, 2), "kv_heads": 1, "group": 1}),
        "evicted": ("gaps in the text, and query heads that share a KV head", {}),
        "shuffled": ("the same chunks as `evicted`, in other blocks", {"placement": 1}),
        "part-filled": ("the last chunk has one row, and old rows after it", {"unwritten": 15, "placement": 2}),
        "causal": ("a batch that spans two chunks", {"tokens": 19, "unwritten": 5, "placement": 3}),
        "window": ("a sliding window", {"tokens": 5, "window": 21, "unwritten": 2, "placement": 4}),
        "window-gap": ("a window that reaches across evicted chunks", {"window": 70, "placement": 8}),
        "scale": ("a scale that is not one over the root of the head's size", {"sharpness": 2}),
        "tied": ("all scores are equal", {"scores": "tied", "unwritten": 7}),
        "huge": ("scores of about 110, which need float32 and a subtracted maximum", {"scores": "huge"}),
        "negative": ("scores of about -110, and zeros in hidden slots", negative | {"unwritten": 9}),
        "nan": ("NaN and infinity in hidden slots", {"hidden": "nan", "tokens": 3, "unwritten": 6, "placement": 5}),
        "nan-window": ("NaN behind the window too", {"hidden": "nan", "window": 13, "unwritten": 6, "placement": 6}),
        "many-chunks": ("70 chunks, more than a tile or a split holds", {"chunks": (0, *range(3, 72)), "placement": 9}),
        "many-queries": ("a batch of 130 queries", {"chunks": (0, *range(2, 11)), "tokens": 130, "unwritten": 3}),
        "many-blocks": ("300 blocks, whose numbers need 9 bits", {"free": 296, "kv_heads": 1, "placement": 8}),
        "real-size": ("Qwen3.6-27B's heads, near position 262,144", real | {"unwritten": 23, "placement": 7}),
    }  # fmt: skip
    cases = {name: replace(attention_case(**sizes), about=about) for name, (about, sizes) in settings.items()}
    cases["shuffled"] = replace(cases["shuffled"], same_bits_as="attention-evicted")
    return {f"attention-{name}": case for name, case in cases.items()}


def _set_rows() -> dict[str, Case]:
    slots = {
        "one": ("one token", [37]),
        "square": ("as many tokens as heads, so that swapped axes still fit", [50, 3]),
        "scattered": ("the last slot, the first, and two blocks that are not neighbours", [79, 0, 30, 31, 64, 65, 17]),
    }
    cases = {f"set_rows-{name}": replace(set_rows_case(some), about=about) for name, (about, some) in slots.items()}
    many = set_rows_case(list(range(4799, 0, -37)), shape=(300, 1, 16, 64))
    return cases | {"set_rows-many": replace(many, about="130 tokens, all over a pool of 300 blocks")}


def _quantisation(op: str) -> dict[str, Case]:
    ties = np.zeros((4, 32), np.float32)
    ties[0], ties[1] = [127, *np.arange(31) - 15.5], [-8, *np.arange(31) / 2 - 7.5]  # a scale of 1 in each format
    ties[2, :3], ties[3, :3] = [9, -9, 1], [-9, 9, 1]
    zeros = np.zeros((2, 64), np.float32)
    zeros[1, 40] = 2**-14
    peaks = np.arange(1, 256, dtype=np.float32)[:, None]
    halves = narrow(peaks * np.array([16, *range(-15, 16)]) / 16)
    return {
        f"{op}-plain": replace(rows_case(op), about="random rows"),
        f"{op}-outlier": replace(rows_case(op, outlier=300), about="one channel is 300 times as large"),
        f"{op}-ties": Case(op, {"x": ties}, "values halfway between two codes, and peaks that differ only in sign"),
        f"{op}-halves": Case(op, {"x": halves}, "values at which x * (1 / scale) and x / scale round apart"),
        f"{op}-zeros": Case(op, {"x": zeros}, "groups of zeros, and a scale that is subnormal in float16"),
    }


def _tq3_0() -> dict[str, Case]:
    ties, zeros = np.zeros((1, 128), np.float32), np.zeros((2, 256), np.float32)
    ties[0, [1, 2, 36, 72]] = 1  # the length is 2, so every step is exact
    zeros[1, 140] = 2**-15
    return {
        "tq3_0-plain": replace(tq3_case(), about="random rows"),
        "tq3_0-outlier": replace(tq3_case(size=256, outlier=30), about="two groups, and a channel 30 times as large"),
        "tq3_0-ties": Case("tq3_0", {"x": ties}, "elements that the rotation makes exactly 0, which take code 4"),
        "tq3_0-zeros": Case("tq3_0", {"x": zeros}, "groups of zeros, and a scale that is subnormal in float16"),
    }


def _hadamard() -> dict[str, Case]:
    return {
        "hadamard-identity": Case("hadamard", {"x": np.eye(32, dtype=np.float32)}, "the matrix, in Sylvester's order"),
        "hadamard-plain": replace(rows_case("hadamard", size=128), about="random rows"),
        "hadamard-outlier": replace(rows_case("hadamard", size=256, outlier=300), about="one very large channel"),
    }


def _qk_scores() -> dict[str, Case]:
    negative, zeros, tied = qk_case(), qk_case(), qk_case(chunks=37)
    negative.inputs.update(query=np.abs(negative.inputs["query"]), summaries=-np.abs(negative.inputs["summaries"]))
    zeros.inputs["summaries"][2] = zeros.inputs["summaries"][4, 1] = zeros.inputs["query"][0, 1] = 0
    tied.inputs["summaries"][[5, 18, 36]] = tied.inputs["summaries"][0]
    return {
        "qk_scores-plain": replace(qk_case(), about="random vectors"),
        "qk_scores-negative": replace(negative, about="every cosine is negative, so a maximum must not start at 0"),
        "qk_scores-zeros": replace(zeros, about="vectors of zeros, whose cosine is 0"),
        "qk_scores-ties": replace(tied, about="equal summaries, which must tie exactly", ties=(0, 5, 18, 36)),
        "qk_scores-many-chunks": replace(qk_case(chunks=300), about="300 chunks"),
        "qk_scores-many-layers": replace(qk_case(layers=16), about="16 layers, as Qwen3.6-27B pages"),
    }
