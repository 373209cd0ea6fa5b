"""Hypothesis strategies for every kernel's arguments: tiny for the simulator, and across tiles' edges for a GPU."""

from dataclasses import replace
from functools import partial

import kernel_cases as make
import numpy as np
from hypothesis import strategies as st
from kernel_cases import FLOAT32, HALF, KV, RUNGS, SAME_BYTES, SPLIT, WEIGHTS, Case
from kernel_harness import assert_close, check
from kernel_inputs import frequencies, full_rows, normal, strided

from refimpl.ops.formats.weights import WEIGHT_FORMATS

EDGES = [8, 16, 32, 64, 96, 128, 256, 512, 1024]  # of warps, tiles, splits and thread blocks


class Drawer:
    """Draws one call's arguments. A kernel is compiled for each format, head and chunk, so those have few values."""

    def __init__(self, draw, twin, on_card):
        self.draw, self.twin, self.on_card = draw, twin, on_card

    def one_of(self, *values, card=None):
        return self.draw(st.sampled_from(card if self.on_card and card else values))

    def count(self, simulated, card, least=1):
        """From `least` up to a limit for each place. On a card it is mostly within 1 of an edge."""
        if not self.on_card:
            return self.draw(st.integers(least, simulated))
        near = [size for edge in EDGES for size in (edge - 1, edge, edge + 1) if least <= size <= card]
        return self.draw(st.sampled_from([least, *near]) | st.integers(least, card))

    def case(self, maker, tolerance=FLOAT32, /, **settings):
        return Case(self.twin, partial(maker, **settings), tolerance, seed=self.draw(st.integers(0, 999)))

    @property
    def rung(self):
        """Its number; 0 for the op itself."""
        return int(self.twin.partition("/rung")[2].partition("_")[0] or 0)

    def heads(self, size):
        kv_heads, group = self.one_of((1, 1), (1, 2), (2, 1), (1, 3), card=[(2, 3), (1, 8), (4, 1)])
        return kv_heads * group, kv_heads, size

    def format_and_size(self, formats=KV):
        kv = self.one_of(*formats, card=[*formats, "tq3_0"])
        small = (32,) if kv.startswith("q") else (8, 5, 32)
        return kv, self.one_of(*small, card=(128, 256) if kv == "tq3_0" else (64, 96, 128, 256))


def attention_sizes(d):
    kv, size = d.format_and_size(KV[1:] if d.rung >= 7 else KV)
    if d.rung == 7:
        size = 256 if kv in ("q4_0", "tq3_0") or d.on_card else 128
    elif d.rung >= 6 and size not in (64, 128, 256):
        size = 32 if d.rung == 6 else 64
    chunk = d.one_of(3, 1, 4, card=(64, 24))
    length = d.count(3 * chunk + 1, 1100) if not d.on_card else d.count(0, 1100) + d.one_of(0, 0, 4096)
    tokens = min(d.count(2, 300 if d.rung > 2 or not d.rung else 17), length)
    before = (length - tokens) // chunk  # the chunks that no query lies in
    evicted = d.draw(st.lists(st.integers(0, before - 1), max_size=3, unique=True)) if before else []
    sizes = {"kv": kv, "heads": d.heads(size), "chunk": chunk, "length": length, "tokens": tokens, "evicted": evicted}
    on_tensor_cores = d.rung >= 7 or (not d.rung and kv != "f32" and size in (64, 128, 256))
    return sizes | {"negative": d.one_of(False, True)}, HALF if on_tensor_cores else FLOAT32, before - len(evicted)


def attend(d):
    """Every slot that no query sees holds NaN, so a kernel that reads one fails."""
    sizes, tolerance, older = attention_sizes(d)
    sizes["window"] = d.count(sizes["length"], sizes["length"]) if d.one_of(False, False, True) else None
    if not (older and d.one_of(False, True)):
        return d.case(make.attention, tolerance, **sizes)
    leaving = {d.draw(st.integers(0, older - 1)): d.draw(st.integers(1, sizes["tokens"])) - 1}
    return d.case(make.evicting_attention, tolerance, leaving=leaving if all(leaving.values()) else {}, **sizes)


def attend_more(d):
    sizes, tolerance, _ = attention_sizes(d)
    return d.case(make.attend_more, tolerance, first=d.one_of(False, True), **sizes)


def tree_attend(d):
    (kv, size), chunk = d.format_and_size(), d.one_of(2, 3, card=(64,))
    sizes = {"nodes": d.count(3, 65), "chunk": chunk, "length": 2 * chunk + d.count(4, 1100)}
    tolerance = HALF if kv != "f32" and size in (64, 128, 256) else FLOAT32
    window = d.count(9, 1100) if d.one_of(False, True) else None
    return d.case(make.tree_attend, tolerance, kv=kv, heads=d.heads(size), window=window, **sizes)


def set_rows(d):
    kv, size = d.format_and_size()
    kv = "q4_0" if kv == "tq3_0" and d.rung in (1, 2) else kv  # those rungs refuse it
    sizes = {"tokens": d.count(6, 1100, least=4), "kv_heads": d.one_of(1, 2), "chunk": d.one_of(1, 3, 64)}
    return d.case(make.set_rows, SAME_BYTES, kv=kv, size=size, **sizes)


def qk_scores(d):
    size = d.one_of(5, 8, 33, card=(64, 80, 256))
    return d.case(make.qk_scores, chunks=d.count(4, 600, least=3), layers=d.count(2, 33), heads=d.heads(size))


def stored_rows(rng, blocks, wanted, **sizes):
    rows = full_rows(rng, blocks=blocks, **sizes)
    return (rows, rng.integers(blocks, size=wanted, dtype=np.int32)) if wanted else (rows,)


def rows(d):
    kv, size = d.format_and_size()
    sizes = {"kv": kv, "blocks": d.count(2, 65), "kv_heads": d.one_of(1, 2), "chunk": d.count(3, 65), "size": size}
    wanted = d.count(3, 65) if d.twin == "get_rows" else 0
    return d.case(stored_rows, SAME_BYTES if wanted else FLOAT32, wanted=wanted, **sizes)


def scan_chunks(d):
    kv, size = d.format_and_size()
    sizes = {"recent": d.count(2, 32), "chunks": d.count(2, 33), "chunk": d.one_of(1, 3, card=(64, 24))}
    tolerance = HALF if kv != "f32" and size in (64, 128, 256) else FLOAT32
    if d.twin == "chunk_masses":
        return d.case(make.chunk_masses, tolerance, kv=kv, heads=d.heads(size), **sizes)
    return d.case(make.scan, tolerance, kv=kv, heads=d.heads(size), pairs=size // d.one_of(2, 4), **sizes)


def masses(rng, more, **sizes):
    return *make.masses(rng, **sizes), *more


def scan_sums(d):
    sizes = {"chunks": d.count(3, 257), "recent": d.count(2, 32), "heads": d.count(9, 400)}
    if d.twin == "add_shares":
        return d.case(make.add_shares, **sizes)
    return d.case(masses, more=[8] * (d.twin == "scan_votes"), **sizes)


def rowwise(rng, shape, more):
    """`more` has the other arguments; a function among them is given the generator."""
    return strided(rng, *shape, deviation=3), *(each(rng) if callable(each) else each for each in more)


def noise(rng, size):
    return normal(rng, size)


def rms_norm(d):
    shape = d.count(2, 65), d.count(70, 6000, least=2)
    return d.case(rowwise, shape=shape, more=[d.one_of(None, partial(noise, size=shape[1])), 1e-6])


def rope(d):
    tokens, pairs = d.count(3, 130), d.count(5, 128)
    positions = np.int32(d.draw(st.lists(st.integers(-262_144, 262_144), min_size=tokens, max_size=tokens)))
    shape = tokens, d.count(2, 33), 2 * pairs + d.one_of(0, 3, 64)
    return d.case(rowwise, shape=shape, more=[positions, frequencies(pairs), d.one_of(1.0, 1.4)])


def rotate(d):
    size = d.one_of(128, card=(128, 256, 512))
    shape = d.count(1, 130), d.count(1, 9), size
    return d.case(make.rotate, SAME_BYTES, rotation="randomised", inverse=d.one_of(False, True), shape=shape)


def table_rows(rng, kind, rows, width, tokens):
    return make.matrix(rng, kind, rows, width), rng.integers(rows, size=tokens, dtype=np.int32)


def embed(d):
    kind = d.one_of(*WEIGHTS, *WEIGHT_FORMATS)
    width = d.count(40, 1100) if kind in WEIGHTS else WEIGHT_FORMATS[kind].block_weights * d.count(1, 9)
    return d.case(table_rows, SAME_BYTES, kind=kind, rows=d.count(3, 300), width=width, tokens=d.count(2, 130))


def products(d):
    """At least 8 outputs, as an error is measured against the largest, and one alone can be near 0 by chance."""
    name, tokens = d.one_of(*WEIGHTS), d.count(2, 300)
    wide, other = d.count(9, 1100, least=8), d.count(40, 1100, least=4) * d.one_of(1, card=(1, 8))
    tolerance, sizes = FLOAT32 if tokens == 1 or name == "f32" else SPLIT, {"dtypes": [WEIGHTS[name]], "tokens": tokens}
    if d.twin == "gated_mlp":
        return d.case(make.gated_mlp, tolerance, width=wide, inner=other if d.on_card else other % 5 + 4, **sizes)
    return d.case(make.linears, tolerance, outputs=[wide, 8][: 1 + (d.twin == "linears")], inputs=other, **sizes)


def quantised_product(d):
    kind = d.one_of(*WEIGHT_FORMATS)
    tokens, unrounded = (1, False) if d.rung else (d.count(1, 130), d.one_of(False, True))
    tolerance = make.quantised_tolerance("linear", make.quantised, tokens, unrounded or d.rung in (1, 2, 3), [kind])
    sizes = {"outputs": [d.count(9, 1100, least=8)], "inputs": WEIGHT_FORMATS[kind].block_weights * d.count(1, 33)}
    case = d.case(make.quantised, tolerance, kinds=[kind], tokens=tokens, unrounded=unrounded, **sizes)
    return Case(d.twin.removesuffix("-quantised"), case.make, tolerance, seed=case.seed)


def quantised_mlp(d):
    """The fused kernels for one token or a few, and the grouped product for a batch's experts."""
    op, kinds = d.twin.removesuffix("-quantised"), d.one_of(["q4_0"], card=[["q4_k", "q4_k", "q6_k"], ["q5_0"]])
    block = WEIGHT_FORMATS[kinds[0]].block_weights
    sizes = {"width": block * d.one_of(1, 2, card=(1, 5)), "inner": block, "tokens": 1}
    if op == "mix_experts":
        sizes |= {"tokens": d.count(1, 130), "experts": [d.count(3, 17, least=3)], "top_k": d.one_of(1, 2, card=(3,))}
    tolerance = make.quantised_tolerance(op, make.quantised_mlp, sizes["tokens"], False, kinds)
    return replace(d.case(make.quantised_mlp, tolerance, kinds=kinds, **sizes), twin=op)


def route(d):
    experts, scoring = d.count(37, 257, least=2), d.one_of("softmax", "sigmoid")
    sizes = {"tokens": d.count(2, 130), "experts": experts, "top_k": min(d.count(4, 9), experts)}
    return d.case(make.route, scoring=scoring, extras=d.one_of(False, True), **sizes)


def mix_experts(d):
    name, tokens = d.one_of(*WEIGHTS), d.count(1, 130)
    sizes = {"top_k": d.count(2, 9), "width": d.count(8, 600, least=8), "inner": d.count(3, 300, least=3)}
    if d.one_of(False, card=(False, True)):  # the grouped product takes only multiples of 32
        sizes |= {"width": 32 * d.count(1, 17), "inner": 32 * d.count(1, 9)}
    tolerance = SPLIT if tokens >= 32 else FLOAT32
    return d.case(make.mix_experts, tolerance, dtype=WEIGHTS[name], tokens=tokens, activation="silu", **sizes)


def uses(rng, chosen, experts):
    return np.array(chosen, np.int32), np.arange(experts)


def cold_experts(d):
    experts = d.count(5, 257, least=2)
    chosen = np.random.default_rng(d.count(9, 99)).integers(experts, size=(d.count(3, 130), d.count(2, 9))).tolist()
    if d.twin == "count_uses":
        return d.case(uses, SAME_BYTES, chosen=chosen, experts=experts)
    sizes = tuple(d.count(20, 1100) * d.one_of(1, 4, 16) for _ in range(2))
    return d.case(make.fetch_experts, SAME_BYTES, chosen=chosen, experts=experts, sizes=sizes)


def convolution(d):
    sizes = {"tokens": d.count(5, 130), "channels": d.count(9, 1100, least=4), "conv_size": d.one_of(4, 2, 3)}
    return d.case(make.tree_conv if "tree" in d.twin else make.causal_conv, **sizes)


def delta_rule(d):
    key_heads, (key_size, value_size) = d.one_of(1, 2), d.one_of((4, 5), (6, 4), card=[(128, 128), (64, 32), (20, 12)])
    sizes = {
        "key_heads": key_heads,
        "heads": key_heads * d.one_of(1, 2),
        "key_size": key_size,
        "value_size": value_size,
    }
    maker, most = (make.tree_delta_rule, 40) if "tree" in d.twin else (make.delta_rule, 130)
    return d.case(maker, tokens=d.count(3, most), **sizes)


def chunked_delta_rule(d):
    key_heads, (key_size, value_size) = d.one_of(1, card=(1, 2)), d.one_of((16, 16), card=[(128, 128), (64, 48)])
    sizes = {"key_heads": key_heads, "heads": key_heads * d.one_of(1, card=(1, 3)), "tokens": 257 + d.count(17, 300)}
    habits = {"alike": d.one_of(0, 3), "forgetting": d.one_of(0, -6, 6)}
    return d.case(make.wide_delta_rule, HALF, key_size=key_size, value_size=value_size, **sizes, **habits)


def gate(d):
    shape, activation = (d.count(2, 130), d.count(40, 1100, least=4)), d.one_of("silu", "gelu", "sigmoid", "softplus")
    return d.case(
        make.gate, activation=activation, shape=shape, width=shape[1] if shape[0] < 2 else d.one_of(shape[1], 1)
    )


DRAWS = {
    **dict.fromkeys(["attend", *RUNGS["attend"]], attend),
    **dict.fromkeys(RUNGS["set_rows"], set_rows),
    **dict.fromkeys(RUNGS["qk_scores"], qk_scores),
    **dict.fromkeys(["linear-quantised", *make.rungs("linear", "quantised")], quantised_product),
    **dict.fromkeys(["linear", "linears", "gated_mlp"], products),
    **dict.fromkeys(["gated_mlp-quantised", "mix_experts-quantised"], quantised_mlp),
    "delta_rule/one_term": chunked_delta_rule,
    **dict.fromkeys(["get_rows", "key_means"], rows),
    **dict.fromkeys(["scan_totals", "scan_votes", "add_shares"], scan_sums),
    **dict.fromkeys(["scan_chunks", "chunk_masses"], scan_chunks),
    **dict.fromkeys(["fetch_experts", "count_uses"], cold_experts),
    **dict.fromkeys(["causal_conv", "tree_conv"], convolution),
    **dict.fromkeys(["delta_rule", "tree_delta_rule"], delta_rule),
    **{each.__name__: each for each in (attend_more, tree_attend, embed, route, mix_experts, gate)},
    **{each.__name__: each for each in (rms_norm, rope, rotate)},
    "soft_cap": lambda d: d.case(rowwise, shape=(d.count(2, 33), d.count(70, 1100)), more=[2.0]),
    "hadamard": lambda d: d.case(rowwise, shape=(d.count(2, 130), d.count(24, 512)), more=[]),
}


def calls(twin, on_card):
    return st.composite(lambda draw: DRAWS[twin](Drawer(draw, twin, on_card)))()


def holds(run, case, placement, spare):
    """It equals NumPy. And no bit depends on where a chunk lies, or on which experts the other tokens chose."""
    result = check(run, case)
    if case.op in ("attend", "attend_more"):
        moved = partial(case.make, placement=placement, spare=spare)(np.random.default_rng(case.seed))
        if case.op == "attend":
            assert_close(run(case.twin, *moved), result, SAME_BYTES, "the result under another placement")
        else:
            run(case.twin, *moved), run(case.twin, *(first := case.arguments()))
            assert_close(moved[0].mixed, first[0].mixed, SAME_BYTES, "the result under another placement")
    elif case.op == "mix_experts" and len(result) > 1:
        x, chosen, *others = case.arguments()
        chosen[1:] = chosen[1]
        assert_close(run(case.twin, x, chosen, *others)[:2], result[:2], SAME_BYTES, "the result beside other choices")
    elif case.op == "qk_scores":
        query, summaries = case.arguments()
        order = np.random.default_rng(placement).permutation(len(summaries))[: 1 + spare]
        assert_close(run(case.twin, query, summaries[order]), result[order], SAME_BYTES, "the scores in another order")
