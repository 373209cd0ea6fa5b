"""Hypothesis strategies, for properties of your own. Most sizes are small, and a failure shrinks to those."""

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refimpl.conformance.cases import Case, attention_case, qk_case, rows_case, set_rows_case, tq3_case

_seeds = st.integers(0, 999)
_head_sizes = st.sampled_from([32, 64, 128])
_chunk_sizes = st.sampled_from([4, 16, 64])


def _mostly(small: int, large: int, least: int = 1) -> st.SearchStrategy[int]:
    """Up to `small`, and about one time in eight up to `large`, past the usual sizes of tiles."""
    return st.integers(0, 7).flatmap(lambda turn: st.integers(least, small) if turn < 7 else st.integers(small, large))


@st.composite
def pools(draw: st.DrawFn) -> dict[str, int]:
    """`blocks`, `chunk`, `sinks` and `tail`, from the smallest legal pool up."""
    sinks, tail = draw(st.integers(0, 2)), draw(st.integers(1, 3))
    blocks = sinks + tail + 2 + draw(st.integers(0, 4))
    return {"blocks": blocks, "chunk": draw(st.sampled_from([4, 1, 3, 64])), "sinks": sinks, "tail": tail}


def scores(chunks: int) -> st.SearchStrategy[list[float]]:
    """One for each chunk: often tied, often negative, and now and then NaN or infinite."""
    score = st.sampled_from([0.0, -1.0, -2.0, 1.0, math.nan, -math.inf, math.inf]) | st.floats(-4, 4, width=32)
    return st.lists(score, min_size=chunks, max_size=chunks)


@st.composite
def attention_cases(draw: st.DrawFn, windows: bool = True) -> Case:
    chunk, older = draw(_chunk_sizes), sorted(draw(st.sets(st.integers(0, 30), max_size=4)))
    first, unwritten = max(older, default=-1) + 1, draw(st.integers(0, chunk - 1))
    latest = range(first, first + draw(_mostly(2, 70, least=2)))  # with no gap, as the queries lie in them
    sizes: dict[str, Any] = {
        "tokens": min(draw(_mostly(9, 140)), len(latest) * chunk - unwritten),
        "kv_heads": draw(st.integers(1, 3)),
        "group": draw(st.integers(1, 4)),
        "size": draw(_head_sizes),
        "window": draw(st.just(0) | st.integers(1, 3 * chunk)) if windows else 0,
        "scores": draw(st.sampled_from(["ordinary", "negative", "huge", "tied"])),
        "hidden": draw(st.sampled_from(["old rows", "zeros", "nan"])),
        "placement": draw(st.none() | _seeds),
        "free": draw(_mostly(2, 300, least=0)),
    }
    return attention_case(chunks=(*older, *latest), chunk=chunk, unwritten=unwritten, seed=draw(_seeds), **sizes)


@st.composite
def set_rows_cases(draw: st.DrawFn) -> Case:
    shape = draw(_mostly(5, 300)), draw(st.integers(1, 3)), draw(_chunk_sizes), draw(_head_sizes)
    slots = np.random.default_rng(draw(_seeds)).permutation(shape[0] * shape[2])[: draw(_mostly(6, 140))]
    return set_rows_case(slots.tolist(), shape, draw(_seeds))


def rows_cases(op: str) -> st.SearchStrategy[Case]:
    """For "q8_0", "q4_0", "tq3_0" or "hadamard"."""
    rows, outliers = st.integers(1, 5), st.sampled_from([1.0, 30.0])
    if op == "tq3_0":
        return st.builds(tq3_case, rows, st.sampled_from([128, 256]), outliers, _seeds)
    return st.builds(rows_case, st.just(op), rows, _head_sizes, outliers, _seeds)


def qk_cases() -> st.SearchStrategy[Case]:
    few = st.integers(1, 3)
    return st.builds(qk_case, _mostly(40, 300), _mostly(3, 17), few, few, _head_sizes, _seeds)
