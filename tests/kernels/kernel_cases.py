"""One list of calls, used three ways: in the simulator, compiled to PTX, and on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
from kernel_inputs import attention, awkward_rows, frequencies, full_rows, ints, normal, poisoned_rows, strided
from ml_dtypes import bfloat16

import cuda_kernels
from refimpl.decoding.speculation.token_tree import TokenTree
from refimpl.ops.formats.tq3 import THRESHOLDS, randomised_hadamard
from refimpl.ops.formats.weights import WEIGHT_FORMATS, random_matrix
from refimpl.ops.types import Attended

# The largest error allowed in any element, as a fraction of the largest expected value.
SAME_BYTES = 0
FLOAT32 = 1e-5  # float32 arithmetic in another order
SPLIT = 3e-5  # activations as two 16-bit terms: 16 bits of them, in bfloat16
HALF = 2e-3  # queries, softmax weights and dequantised rows rounded to float16: 11 bits each
INTEGERS = 1e-4  # activations as 16-bit integers, with a step for each 32
BFLOAT = 6e-3  # activations and dequantised weights rounded to bfloat16: 8 bits each

QUICK, SLOW, LARGE = "quick", "slow", "large"  # large cases are beyond the simulator
CARD_ONLY = "card only"  # large too, and so like others that they are not compiled without a GPU
KV = ["f32", "f16", "q8_0", "q4_0"]
WEIGHTS = {"bf16": bfloat16, "f16": np.float16, "f32": np.float32}
REAL_HEADS = [(24, 4, 256), (16, 2, 256), (16, 8, 128), (16, 2, 512), (8, 1, 512), (48, 8, 128), (9, 3, 64)]


@dataclass(frozen=True)
class Case:
    twin: str  # an op's name, or "op/rung"
    make: Callable  # a random generator -> the op's arguments
    tolerance: float
    tier: str = QUICK
    seed: int = 0

    @property
    def op(self):
        return self.twin.partition("/")[0]

    def arguments(self):
        return self.make(np.random.default_rng(self.seed))


CASES: dict[str, Case] = {}


def add(op, name, make, tolerance=FLOAT32, tier=QUICK, /, **settings):
    assert f"{op}-{name}" not in CASES
    CASES[f"{op}-{name}"] = Case(op, partial(make, **settings), tolerance, tier)


def names(*tiers):
    return [name for name, case in CASES.items() if case.tier in tiers]


def quick_if(condition):
    return QUICK if condition else SLOW


def gate(rng, activation, shape, width):
    gates = strided(rng, *shape[:-1], width, deviation=3)
    gates[0, ..., 0] = -200  # a careless sigmoid overflows
    return strided(rng, *shape), gates, activation


for activation in ["silu", "gelu", "sigmoid", "softplus"]:
    add("gate", activation, gate, activation=activation, shape=(3, 37), width=37)
add("gate", "per-head", gate, activation="softplus", shape=(2, 3, 8), width=1)
add("gate", "heads", lambda rng: (*normal(rng, 2, 2, 3, 50), "silu"))
add("gate", "real", gate, FLOAT32, LARGE, activation="silu", shape=(64, 17408), width=17408)
add("soft_cap", "odd", lambda rng: (strided(rng, 2, 300, deviation=40), 30))

add("rms_norm", "heads", lambda rng: (strided(rng, 2, 3, 24), normal(rng, 24), 1e-6))
add("rms_norm", "weightless", lambda rng: (normal(rng, 3, 70, deviation=1e-3)[-1:], None, 1e-6))
add("rms_norm", "long", lambda rng: (strided(rng, 2, 300), normal(rng, 300), 1e-6))
add("rms_norm", "real", lambda rng: (normal(rng, 64, 5120), normal(rng, 5120), 1e-6), FLOAT32, LARGE)

FAR = ints(0, 7, -4096, 131071, 262144, -262143)
add("rope", "partial", lambda rng: (strided(rng, 6, 3, 24), FAR, frequencies(5), 1.4))
add("rope", "whole", lambda rng: (normal(rng, 6, 1, 8), FAR, frequencies(4)))
add("rope", "real", lambda rng: (normal(rng, 6, 16, 512), FAR, frequencies(256)), FLOAT32, LARGE)

for size, tier in [(24, QUICK), (96, QUICK), (7, SLOW), (64, SLOW), (512, LARGE)]:
    add("hadamard", size, lambda rng, size: (strided(rng, 2, 2, size),), FLOAT32, tier, size=size)


def rotate(rng, rotation, inverse, shape):
    return strided(rng, *shape), rotation, inverse


add("rotate", "hadamard", rotate, FLOAT32, SLOW, rotation="hadamard", inverse=True, shape=(2, 32))
for inverse in [False, True]:
    name, settings = "tq3_0" + "-inverse" * inverse, {"rotation": "randomised", "inverse": inverse}
    add("rotate", name, rotate, SAME_BYTES, quick_if(inverse), shape=(1, 1, 128 if inverse else 256), **settings)
    add("rotate", f"{name}-real", rotate, SAME_BYTES, LARGE, shape=(70, 24, 256), **settings)


def linear(rng, dtype, tokens, outputs, inputs):
    x = normal(rng, tokens + 1, inputs)[1:] if tokens == 1 else strided(rng, tokens, inputs)
    return x, normal(rng, outputs, inputs, dtype=dtype)


for name, dtype in WEIGHTS.items():
    add("embed", name, lambda rng, d: (normal(rng, 9, 37, dtype=d), ints(8, 0, 3, 3)), SAME_BYTES, d=dtype)
    for tokens, outputs, inputs, tier in [
        (1, 3, 37, QUICK),
        (1, 3, 1096, QUICK),
        (3, 5, 37, QUICK),
        (1, 1823, 781, LARGE),
        (1, 1025, 5120, LARGE),
        (1, 300, 17408, LARGE),
        (1, 5, 40000, LARGE),
        (64, 1025, 5120, LARGE),
        (5, 1823, 781, LARGE),
    ]:
        tolerance = FLOAT32 if tokens == 1 or name == "f32" else SPLIT
        shape = {"tokens": tokens, "outputs": outputs, "inputs": inputs}
        add("linear", f"{name}-{tokens}x{outputs}x{inputs}", linear, tolerance, tier, dtype=dtype, **shape)


def linears(rng, dtypes, tokens, outputs, inputs):
    weights = [normal(rng, count, inputs, dtype=dtype) for count, dtype in zip(outputs, cycle(dtypes))]
    return normal(rng, tokens, inputs), *weights


def gated_mlp(rng, dtypes, tokens, width, inner):
    shapes = [(inner, width), (inner, width), (width, inner)]
    weights = [normal(rng, *shape, dtype=d, deviation=shape[1] ** -0.5) for shape, d in zip(shapes, cycle(dtypes))]
    return normal(rng, tokens, width), *weights, "gelu"


MIXED = [bfloat16, np.float32]
add("linears", "one-token", linears, dtypes=[bfloat16], tokens=1, outputs=[3, 1, 2], inputs=16)
add("linears", "mixed", linears, dtypes=MIXED, tokens=1, outputs=[3, 2], inputs=16)
add("linears", "batch", linears, SPLIT, dtypes=[np.float16], tokens=2, outputs=[3, 2], inputs=9)
add("linears", "wide", linears, SPLIT, SLOW, dtypes=[bfloat16], tokens=257, outputs=[3, 2], inputs=9)
add("gated_mlp", "one-token", gated_mlp, dtypes=[bfloat16], tokens=1, width=8, inner=5)
add("gated_mlp", "batch", gated_mlp, SPLIT, dtypes=[bfloat16], tokens=2, width=8, inner=5)
add("gated_mlp", "mixed", gated_mlp, SPLIT, SLOW, dtypes=MIXED, tokens=1, width=8, inner=5)
add("gated_mlp", "f32", gated_mlp, FLOAT32, SLOW, dtypes=[np.float32], tokens=2, width=8, inner=5)
add("linears", "few-tokens", linears, SPLIT, SLOW, dtypes=[bfloat16], tokens=9, outputs=[35, 2], inputs=1024)
add("linears", "three-stacks", linears, SPLIT, CARD_ONLY, dtypes=[np.float16], tokens=24, outputs=[5119], inputs=6144)
add("gated_mlp", "few-tokens", gated_mlp, SPLIT, SLOW, dtypes=[bfloat16], tokens=2, width=1024, inner=19)
for tokens, tolerance in [(1, FLOAT32), (16, SPLIT), (23, SPLIT), (300, SPLIT)]:
    real = {"dtypes": [bfloat16], "tokens": tokens}
    add("linears", f"real-{tokens}", linears, tolerance, LARGE, outputs=[2049, 999, 48, 48], inputs=5120, **real)
    add("gated_mlp", f"real-{tokens}", gated_mlp, tolerance, LARGE, width=2816, inner=2112, **real)


def set_rows(rng, kv, tokens, kv_heads, chunk, size):
    blocks = tokens // chunk + 2
    slots = rng.permutation(blocks * chunk)[:tokens].astype(np.int32)
    return poisoned_rows(kv, blocks, kv_heads, chunk, size), awkward_rows(rng, tokens, kv_heads, size), slots


def scan(rng, kv, recent, heads, chunks, chunk, pairs):
    query_heads, kv_heads, size = heads
    starts = (rng.permutation(4096)[:chunks] * chunk).astype(np.int32)
    keys = full_rows(rng, kv, chunks, kv_heads, chunk, size)
    return strided(rng, recent, query_heads, size, deviation=2), keys, starts, frequencies(pairs), size**-0.5


for kv in KV:
    add("set_rows", kv, set_rows, SAME_BYTES, kv=kv, tokens=8, kv_heads=2, chunk=3, size=64)
    add("set_rows", f"{kv}-real", set_rows, SAME_BYTES, LARGE, kv=kv, tokens=2000, kv_heads=4, chunk=64, size=256)
    add("get_rows", kv, lambda rng, kv: (full_rows(rng, kv, 3, 2, 2, 64), ints(2, 0)), SAME_BYTES, kv=kv)
    tier = quick_if(kv == "q8_0")
    add("key_means", kv, lambda rng, kv: (full_rows(rng, kv, 2, 2, 3, 32),), FLOAT32, tier, kv=kv)
    add("key_means", f"{kv}-real", lambda rng, kv: (full_rows(rng, kv, 9, 4, 64, 256),), FLOAT32, LARGE, kv=kv)
    small = {"kv": kv, "recent": 3, "heads": (4, 2, 32), "chunks": 2, "chunk": 3, "pairs": 5}
    add("scan_chunks", kv, scan, FLOAT32, quick_if(kv == "q4_0"), **small)
    real = {"kv": kv, "recent": 32, "heads": (24, 4, 256), "chunks": 16, "chunk": 64, "pairs": 32}
    add("scan_chunks", f"{kv}-real", scan, FLOAT32 if kv == "f32" else HALF, LARGE, **real)
for kv, heads, tier in [("q8_0", (3, 1, 64), QUICK), ("f16", (2, 2, 128), SLOW), ("q4_0", (2, 1, 512), SLOW)]:
    add("scan_chunks", f"{kv}-halves", scan, HALF, tier, kv=kv, recent=7, heads=heads, chunks=2, chunk=11, pairs=20)
add("set_rows", "odd", set_rows, SAME_BYTES, kv="f16", tokens=5, kv_heads=3, chunk=1, size=7)
add("scan_chunks", "ragged", scan, FLOAT32, SLOW, kv="f32", recent=11, heads=(3, 1, 40), chunks=1, chunk=70, pairs=20)


def chunk_masses(rng, **sizes):
    q, keys, _, _, scale = scan(rng, pairs=1, **sizes)
    return q, keys, scale


def add_shares(rng, **sizes):
    log_mass, log_totals = masses(rng, **sizes)
    return normal(rng, *log_mass.shape[:2]), log_mass, log_totals - 4


add("add_shares", "small", add_shares, chunks=3, recent=2, heads=5)
add("chunk_masses", "f32", chunk_masses, kv="f32", recent=3, heads=(4, 2, 32), chunks=2, chunk=3)
for kv, size in [("f16", 64), ("q8_0", 64), ("q4_0", 256), ("tq3_0", 128)]:
    add("chunk_masses", kv, chunk_masses, HALF, SLOW, kv=kv, recent=7, heads=(3, 1, size), chunks=2, chunk=11)
    add(
        "chunk_masses",
        f"{kv}-real",
        chunk_masses,
        HALF,
        LARGE,
        kv=kv,
        recent=32,
        heads=(24, 4, 256),
        chunks=19,
        chunk=64,
    )


def masses(rng, chunks, recent, heads):
    log_totals = normal(rng, recent, heads) + 9
    return normal(rng, chunks, heads, recent, deviation=4).swapaxes(1, 2), log_totals


for name, tier, shape in [("small", QUICK, (3, 2, 19)), ("real", LARGE, (30, 32, 384))]:
    add("scan_totals", name, lambda rng, shape: masses(rng, *shape), FLOAT32, tier, shape=shape)
    add("scan_votes", name, lambda rng, shape: (*masses(rng, *shape), 8), FLOAT32, tier, shape=shape)
add("scan_totals", "first", lambda rng: (normal(rng, 2, 1, 3), np.full((1, 3), -np.inf, np.float32)))


def qk_scores(rng, chunks, layers, heads):
    query_heads, kv_heads, size = heads
    summaries = normal(rng, chunks, layers, kv_heads, size)
    summaries[1] = 0
    return normal(rng, layers, 2, query_heads, size)[:, -1], summaries


add("qk_scores", "small", qk_scores, chunks=3, layers=2, heads=(4, 2, 40))
add("qk_scores", "real", qk_scores, FLOAT32, LARGE, chunks=300, layers=16, heads=(24, 4, 256))


def route(rng, scoring, tokens, experts, top_k, extras):
    logits = strided(rng, tokens, experts)
    logits[0] = np.round(logits[0])  # many ties
    bias = rng.integers(-2, 3, experts).astype(np.float32) / 4
    return (logits, top_k, scoring, *((bias, normal(rng, experts)) if extras else ()))


for scoring, extras in product(["softmax", "sigmoid"], [False, True]):
    name, settings = scoring + "-biased" * extras, {"scoring": scoring, "extras": extras}
    add("route", name, route, tokens=2, experts=37, top_k=5, **settings)
    add("route", f"{name}-real", route, FLOAT32, LARGE, tokens=64, experts=256, top_k=8, **settings)


def mix_experts(rng, dtype, tokens, top_k, width, inner, activation):
    experts = top_k + 2
    chosen = np.array([rng.permutation(experts)[:top_k] for _ in range(tokens)], np.int32)
    gate_proj, up_proj = normal(rng, 2, experts, inner, width, dtype=dtype, deviation=width**-0.5)
    down_proj = normal(rng, experts, width, inner, dtype=dtype)
    return normal(rng, tokens, width), chosen, normal(rng, tokens, top_k), gate_proj, up_proj, down_proj, activation


for name, dtype in WEIGHTS.items():
    small, tier = {"dtype": dtype, "tokens": 2, "top_k": 2}, quick_if(name == "bf16")
    add("mix_experts", f"{name}-wide-up", mix_experts, FLOAT32, tier, width=8, inner=3, activation="silu", **small)
    add("mix_experts", f"{name}-wide-down", mix_experts, FLOAT32, SLOW, width=5, inner=8, activation="gelu", **small)
    real = {"dtype": dtype, "tokens": 9, "top_k": 8, "width": 2816, "inner": 704, "activation": "gelu"}
    add("mix_experts", f"{name}-real", mix_experts, FLOAT32, LARGE, **real)
    add("mix_experts", f"{name}-real-batch", mix_experts, SPLIT, LARGE, **real | {"tokens": 70})


def fetch_experts(rng, chosen, experts, sizes):
    rows, homes = rng.integers(0, 256, (experts, sum(sizes)), np.uint8), rng.permutation(experts).astype(np.int32)
    parts = tuple(np.full((experts, size), 7, np.uint8) for size in sizes)
    return np.array(chosen, np.int32), homes, rows[: experts // 2].copy(), rows[experts // 2 :].copy(), parts


for name, tier, chosen, experts, sizes in [
    ("one-token", QUICK, [[6, 0, 3]], 7, (16, 8, 40)),
    ("repeats", QUICK, [[2, 0], [3, 2], [2, 3]], 4, (3, 6)),
    ("real", LARGE, [[255, 7, 130, 0, 64, 9, 201, 77]], 256, (65536, 49152, 16384) * 2 + (524288, 73728)),
    ("real-batch", LARGE, np.arange(8192).reshape(1024, 8) * 7 % 300, 300, (4096, 1028)),
]:
    add("fetch_experts", name, fetch_experts, SAME_BYTES, tier, chosen=chosen, experts=experts, sizes=sizes)
add("count_uses", "some", lambda rng: (rng.integers(0, 5, (4, 3), np.int32), np.arange(6) + 2**40), SAME_BYTES)
add("count_uses", "real", lambda rng: (rng.integers(0, 256, (1024, 8), np.int32), np.arange(256)), SAME_BYTES, LARGE)
batch = {"tokens": 32, "top_k": 1, "width": 32, "inner": 32, "activation": "silu"}
add("mix_experts", "batch", mix_experts, SPLIT, dtype=bfloat16, **batch)
add("mix_experts", "long-queues", mix_experts, SPLIT, SLOW, dtype=np.float16, **batch | {"top_k": 3, "inner": 64})
add(
    "mix_experts",
    "many-chosen",
    mix_experts,
    FLOAT32,
    SLOW,
    dtype=bfloat16,
    **batch | {"tokens": 1, "top_k": 9, "width": 3, "inner": 2},
)


def causal_conv(rng, tokens, channels, conv_size):
    history, new_history = normal(rng, 2, conv_size - 1, channels)
    return strided(rng, tokens, channels), normal(rng, channels, conv_size), history, new_history


def delta_rule(rng, tokens, key_heads, heads, key_size, value_size):
    q, k = (strided(rng, tokens, key_heads, key_size) for _ in range(2))
    gates = strided(rng, tokens, heads), strided(rng, tokens, heads), normal(rng, heads) - 2, normal(rng, heads)
    return q, k, strided(rng, tokens, heads, value_size), *gates, *normal(rng, 2, heads, key_size, value_size)


add("causal_conv", "one-token", causal_conv, tokens=1, channels=37, conv_size=4)
add("causal_conv", "batch", causal_conv, tokens=11, channels=9, conv_size=3)
add("causal_conv", "real", causal_conv, FLOAT32, LARGE, tokens=64, channels=10240, conv_size=4)
add("delta_rule", "odd", delta_rule, tokens=3, key_heads=2, heads=4, key_size=6, value_size=10)
add("delta_rule", "staged", delta_rule, tokens=2, key_heads=1, heads=1, key_size=32, value_size=32)
add("delta_rule", "one-token", delta_rule, tokens=1, key_heads=1, heads=2, key_size=32, value_size=32)
add("delta_rule", "restaged", delta_rule, FLOAT32, SLOW, tokens=34, key_heads=1, heads=2, key_size=64, value_size=32)
for tokens in [1, 77]:
    real = {"tokens": tokens, "key_heads": 16, "heads": 48, "key_size": 128, "value_size": 128}
    add("delta_rule", f"real-{tokens}", delta_rule, FLOAT32, LARGE, **real)


def wide_delta_rule(rng, alike=0, forgetting=0, **sizes):
    """Keys that are much `alike` make each correction depend most on those before it."""
    q, k, v, a, b, a_log, *others = delta_rule(rng, **sizes)
    return q.copy(), k + alike * k[:1], v.copy(), a, b, a_log + forgetting, *others


small = {"tokens": 260, "key_heads": 1, "heads": 2, "key_size": 32, "value_size": 32}
real = {"tokens": 1000, "key_heads": 16, "heads": 48, "key_size": 128, "value_size": 128}
add("delta_rule/one_term", "chunked", wide_delta_rule, HALF, SLOW, **small)
add("delta_rule/one_term", "real", wide_delta_rule, HALF, LARGE, **real)
for name, odd in {"alike": {"alike": 9}, "forgetful": {"forgetting": 12}, "tenacious": {"forgetting": -12}}.items():
    add(
        "delta_rule/one_term",
        name,
        wide_delta_rule,
        HALF,
        SLOW if name == "alike" else LARGE,
        **small | {"heads": 1, "value_size": 16},
        **odd,
    )


def evicting_attention(rng, leaving, **settings):
    """`leaving` maps entries of the table to the token of the batch that no longer sees them."""
    q, keys, values, table, positions, *rest = attention(rng, **settings)
    until = np.full_like(table.blocks, 2**31 - 1)
    until[list(leaving)] = positions[list(leaving.values())]
    return q, keys, values, table._replace(until=until), positions, *rest


def tier_of(heads):
    """Each head size is compiled without a GPU. Those with 16 heads differ from another only in their group."""
    return CARD_ONLY if heads[0] == 16 else LARGE


def attend(name, tier, kv, heads, **settings):
    portable = kv == "f32" or heads[2] not in (64, 128, 256, 512) or "gap" in settings
    name = "{}-{}-{}-{}-{}".format(kv, *heads, name)
    make = evicting_attention if "leaving" in settings else attention
    add("attend", name, make, FLOAT32 if portable else HALF, tier, kv=kv, heads=heads, **settings)


for kv in KV:
    attend("portable", QUICK, kv, (2, 1, 32), chunk=3, length=14, tokens=2, evicted=[1])
    attend("portable-96", SLOW, kv, (4, 2, 96), chunk=64, length=110, tokens=2, negative=True)
attend("window", QUICK, "f32", (4, 2, 8), chunk=2, length=12, tokens=4, window=3, spare=0)
attend("negative", QUICK, "f16", (3, 1, 24), chunk=64, length=41, negative=True)
attend("evicting", QUICK, "f32", (2, 1, 8), chunk=2, length=14, tokens=6, leaving={1: 2, 3: 4})
attend("evicting", QUICK, "f16", (2, 1, 64), chunk=2, length=14, tokens=6, leaving={1: 2, 3: 4})
attend("one-row-a-block", SLOW, "f16", (4, 1, 128), chunk=1, length=9, tokens=3)
attend("unaligned", SLOW, "f16", (2, 1, 64), chunk=4, length=7, gap=2)
for kv in KV[1:]:
    attend("decode", QUICK, kv, (6, 2, 64), chunk=32, length=107, evicted=[1], negative=kv == "f16")
    attend("prefill", quick_if(kv == "f16"), kv, (5, 1, 64), chunk=24, length=33, tokens=7, window=18)
    attend("first-token", SLOW, kv, (2, 1, 128), chunk=64, length=1, spare=0)
    attend("many-rounds", SLOW, kv, (4, 4, 64), chunk=2, length=35)
    attend("wide-group", SLOW, kv, (11, 1, 256), chunk=16, length=40, window=20)
    attend("two-slices", SLOW, kv, (2, 1, 512), chunk=16, length=19, tokens=2)
attend("teams", LARGE, "q4_0", (11, 1, 256), chunk=16, length=20, tokens=3)
attend("teams", SLOW, "f16", (6, 1, 512), chunk=16, length=19, tokens=3)
for kv, heads in product(KV, REAL_HEADS):
    attend("real-decode", tier_of(heads), kv, heads, chunk=64, length=9001, evicted=range(1, 20))
    attend("real-prefill", tier_of(heads), kv, heads, chunk=64, length=2048, tokens=64, evicted=[3])
attend("real-wide", LARGE, "q8_0", (24, 4, 256), chunk=64, length=2000, tokens=700, leaving={1: 44, 7: 108, 22: 620})
attend("real-wide-window", LARGE, "f16", (64, 8, 128), chunk=64, length=1500, tokens=700, window=512)
for kv, heads in product(["f16", "q8_0"], [(16, 8, 256), (64, 8, 128)]):
    attend("real-window", LARGE, kv, heads, chunk=64, length=1500, window=1024, negative=True)
    attend("real-window-prefill", LARGE, kv, heads, chunk=64, length=1070, tokens=46, window=512)


def attend_more(rng, first=False, **sizes):
    """The answer so far holds about as much of the softmax as the new keys do, or none if they are the `first`."""
    q, *others, _ = attention(rng, **sizes)
    log_mass = normal(rng, *q.shape[:2]) + np.float32(-np.inf if first else np.log(sizes["length"]) + 2)
    return Attended(normal(rng, *q.shape) * (not first), log_mass), q, *others


short = {"chunk": 3, "length": 14, "tokens": 2, "evicted": [1]}
add("attend_more", "f32", attend_more, kv="f32", heads=(4, 2, 40), **short)
add("attend_more", "first", attend_more, FLOAT32, SLOW, first=True, kv="q4_0", heads=(2, 1, 32), **short)
for (kv, heads), tokens in product(zip(cycle(KV), REAL_HEADS), [1, 16, 700]):
    real = {"kv": kv, "heads": heads, "chunk": 64, "length": 1253, "tokens": tokens, "evicted": [2]}
    add("attend_more", f"real-{'x'.join(map(str, heads))}-{tokens}", attend_more, HALF, tier_of(heads), **real)


# One test for all the rungs of a ladder. They are found by their files, so a new one cannot be left out.


def rungs(op, folder):
    files = (Path(cuda_kernels.__file__).parent / "ops" / folder).glob("rung*.py")
    return [f"{op}/{file.stem}" for file in sorted(files, key=lambda file: int(file.stem[4:].partition("_")[0]))]


RUNGS = {
    op: rungs(op, folder) for op, folder in [("attend", "attention"), ("set_rows", "storing"), ("qk_scores", "qk")]
}

for number, rung in enumerate(RUNGS["attend"], start=1):
    tolerance, size = FLOAT32 if number < 7 else HALF, 128 if number == 7 else 64 if number > 7 else 32
    for kv in KV[1:]:
        small = {"kv": kv, "heads": (2, 1, 256 if (number, kv) == (7, "q4_0") else size), "chunk": 3, "length": 14}
        hard = {"tokens": 2, "evicted": [1], "leaving": {1: 1}, "window": 12, "negative": kv == "f16"}
        add(rung, kv, evicting_attention, tolerance, quick_if(kv == "q8_0"), **small, **hard)
        real = {"kv": kv, "heads": (24, 4, 256), "chunk": 64, "length": 1253, "tokens": 3, "evicted": [2]}
        add(rung, f"{kv}-real", attention, tolerance, LARGE, **real)
for rung in RUNGS["attend"][8:]:
    wide = {"kv": "f16", "heads": (5, 1, 64), "chunk": 80, "length": 150, "tokens": 9, "leaving": {0: 7}}
    add(rung, "two-warps", evicting_attention, HALF, SLOW, **wide)
    wide = {"kv": "q8_0", "heads": (19, 1, 128), "chunk": 40, "length": 78, "tokens": 7, "leaving": {0: 5}}
    add(rung, "five-warps", evicting_attention, HALF, LARGE, **wide)
    add(rung, "many-queries", attention, HALF, CARD_ONLY, kv="q4_0", heads=(9, 3, 64), chunk=64, length=999, tokens=300)
    add(rung, "one-stack", attention, HALF, SLOW, kv="f16", heads=(3, 1, 256), chunk=64, length=70, tokens=2)
for kv, tier in [("f16", SLOW), ("q8_0", CARD_ONLY), ("q4_0", CARD_ONLY), ("tq3_0", CARD_ONLY)]:
    sliced = {"kv": kv, "heads": (9, 1, 512), "chunk": 20, "length": 38, "tokens": 2, "leaving": {0: 1}}
    add(RUNGS["attend"][8], f"{kv}-two-slices", evicting_attention, HALF, tier, **sliced)

for rung, kv in product(RUNGS["set_rows"], KV):
    add(rung, kv, set_rows, SAME_BYTES, quick_if(kv == "q4_0"), kv=kv, tokens=6, kv_heads=2, chunk=3, size=64)
    add(rung, f"{kv}-real", set_rows, SAME_BYTES, LARGE, kv=kv, tokens=2000, kv_heads=4, chunk=64, size=256)
for rung in RUNGS["qk_scores"]:
    add(rung, "small", qk_scores, chunks=3, layers=2, heads=(2, 1, 40))
    add(rung, "real", qk_scores, FLOAT32, LARGE, chunks=300, layers=16, heads=(24, 4, 256))


# tq3_0 takes only multiples of 128 as its head size, so few of the shapes above suit it.


def tq3_edges(rng, **sizes):
    """Rows whose rotation lies within rounding of the thresholds, and rows that nearly count as zeros."""
    rows, x, slots = set_rows(rng, "tq3_0", **sizes)
    edges = np.float32([*np.tile(THRESHOLDS, 10), *[0] * 58])
    edges[-1] = np.sqrt(1 - edges @ edges)
    x[2, 0] = 3 * randomised_hadamard(np.resize(edges, x.shape[2]), inverse=True)
    x[3, 0] = np.resize([1e-10, *[0] * 127, -1.1e-10, *[0] * 127], x.shape[2])
    x[4, 0] = 1
    return rows, x, slots


tq3 = {"kv": "tq3_0"}
add("set_rows", "tq3_0", tq3_edges, SAME_BYTES, tokens=5, kv_heads=1, chunk=3, size=128)
add("set_rows", "tq3_0-three-groups", tq3_edges, SAME_BYTES, SLOW, tokens=5, kv_heads=2, chunk=3, size=384)
add("set_rows", "tq3_0-real", tq3_edges, SAME_BYTES, LARGE, tokens=2000, kv_heads=4, chunk=64, size=256)
add("get_rows", "tq3_0", lambda rng: (full_rows(rng, "tq3_0", 2, 1, 1, 256), ints(1)), SAME_BYTES)
add("key_means", "tq3_0", lambda rng: (full_rows(rng, "tq3_0", 2, 1, 3, 256),), FLOAT32, SLOW)
for size, tolerance in [(128, HALF), (256, HALF), (384, FLOAT32)]:
    small = {"recent": 3, "heads": (2, 1, size), "chunks": 2, "chunk": 5, "pairs": 20}
    add("scan_chunks", f"tq3_0-{size}", scan, tolerance, SLOW, **tq3, **small)
real = {"recent": 32, "heads": (24, 4, 256), "chunks": 16, "chunk": 64, "pairs": 32}
add("scan_chunks", "tq3_0-real", scan, HALF, LARGE, **tq3, **real)
for size in [128, 256, 384, 512]:
    attend("decode", quick_if(size == 128), "tq3_0", (3, 1, size), chunk=16, length=37, evicted=[1])
attend("prefill", SLOW, "tq3_0", (5, 1, 128), chunk=24, length=33, tokens=7, window=18)
for heads in [(24, 4, 256), (48, 8, 128), (16, 2, 512)]:
    attend("real-decode", LARGE, "tq3_0", heads, chunk=64, length=9001, evicted=range(1, 20))
    attend("real-prefill", LARGE, "tq3_0", heads, chunk=64, length=2048, tokens=64, evicted=[3])
add("attend_more", "tq3_0", attend_more, HALF, SLOW, heads=(2, 1, 128), **tq3, **short)
for number, size in [*product(range(1, 7), [128]), (7, 256), (7, 512), (9, 128), (9, 256), (10, 128), (11, 128)]:
    small = {"heads": (2, 1, size), "chunk": 3, "length": 8, "tokens": 2, "window": 6}
    add(RUNGS["attend"][number - 1], f"tq3_0-{size}", attention, FLOAT32 if number < 7 else HALF, SLOW, **tq3, **small)


# Quantised weights. A kernel sees a format only through `pieces.py`, so the simulator tries each format on few kernels.


def matrix(rng, kind, *shape, unrounded=False):
    if kind in WEIGHTS:
        return normal(rng, *shape, dtype=WEIGHTS[kind], deviation=shape[-1] ** -0.5)
    return replace(random_matrix(kind, shape, shape[-1] ** -0.5, int(rng.integers(1000))), unrounded=unrounded)


def quantised(rng, kinds, tokens, outputs, inputs, unrounded=False):
    weights = [matrix(rng, kind, count, inputs, unrounded=unrounded) for count, kind in zip(outputs, cycle(kinds))]
    return strided(rng, tokens, inputs), *weights


def quantised_mlp(rng, kinds, tokens, width, inner, unrounded=False, experts=(), top_k=None):
    shapes = [(inner, width), (inner, width), (width, inner)]
    weights = [matrix(rng, kind, *experts, *shape, unrounded=unrounded) for shape, kind in zip(shapes, cycle(kinds))]
    if not experts:
        return strided(rng, tokens, width), *weights, "silu"
    chosen = np.array([rng.permutation(*experts)[:top_k] for _ in range(tokens)], np.int32)
    return strided(rng, tokens, width), chosen, normal(rng, tokens, top_k), *weights, "silu"


def quantised_table(rng, kind, rows, width):
    return matrix(rng, kind, rows, width), ints(rows - 1, 0, 1, 1)


def quantised_tolerance(op, make, tokens, unrounded, kinds):
    """An MLP rounds twice, and its gate passes an error on enlarged."""
    few_picks = op == "mix_experts" and tokens < 32
    if unrounded or (few_picks and (set(kinds) & set(WEIGHTS) or len(set(kinds[:2])) > 1)):
        return FLOAT32
    tolerance = INTEGERS if tokens == 1 or few_picks else HALF if tokens <= 96 or op == "mix_experts" else BFLOAT
    return tolerance * (2 if make is quantised_mlp else 1)


def add_quantised(op, name, make, tier, tokens, unrounded=False, **settings):
    tolerance = quantised_tolerance(op, make, tokens, unrounded, settings["kinds"])
    add(
        op,
        f"{name}-{tokens}{'-unrounded' * unrounded}",
        make,
        tolerance,
        tier,
        tokens=tokens,
        unrounded=unrounded,
        **settings,
    )


for kind, stored in WEIGHT_FORMATS.items():
    block, large = stored.block_weights, LARGE if kind == "q4_k" else CARD_ONLY
    rare = kind.startswith(("iq1", "iq2"))  # these take no instruction that IQ3 does not, so one card compiles them
    add("embed", kind, quantised_table, SAME_BYTES, quick_if(not rare), kind=kind, rows=3, width=2 * block)
    add("embed", f"{kind}-real", quantised_table, SAME_BYTES, CARD_ONLY, kind=kind, rows=7001, width=5120)
    tier = CARD_ONLY if kind in ("iq2_xxs", "iq2_xs", "iq1_s") else quick_if(kind == "q6_k")  # as IQ2_S and IQ1_M
    add_quantised("linear", kind, quantised, tier, 1, kinds=[kind], outputs=[8], inputs=block)
    for tokens, unrounded in [(1, False), (1, True), (19, False), (19, True), (100, False)]:
        real = {"kinds": [kind], "outputs": [1028], "inputs": 6400 + block}
        add_quantised("linear", f"{kind}-real", quantised, large, tokens, unrounded, **real)
    for tokens in [3, 200]:
        real = {"kinds": [kind], "width": 768, "inner": 768, "experts": [5], "top_k": 4}
        add_quantised("mix_experts", f"{kind}-real", quantised_mlp, CARD_ONLY, tokens, **real)
for tokens, unrounded in [(1, False), (1, True), (3, False), (3, True), (97, False)]:
    mixed = {"kinds": ["q5_0", "f32", "q8_0", "q5_0"], "outputs": [6, 1, 5, 4], "inputs": 160}
    add_quantised(
        "linears", "quantised", quantised, quick_if(tokens < 97 and not unrounded), tokens, unrounded, **mixed
    )
    small = {"kinds": ["q4_0", "f16", "q8_0"], "width": 32, "inner": 32}
    add_quantised(
        "gated_mlp", "quantised", quantised_mlp, SLOW if tokens == 3 else CARD_ONLY, tokens, unrounded, **small
    )
    mixed = {"kinds": ["q6_k", "q4_k", "f32", "q4_k"], "outputs": [1024, 600, 48, 47], "inputs": 5120}
    add_quantised("linears", "quantised-real", quantised, CARD_ONLY, tokens, unrounded, **mixed)
    real = {"kinds": ["q4_k", "q5_k", "q6_k"], "width": 512, "inner": 17408}
    add_quantised("gated_mlp", "quantised-real", quantised_mlp, CARD_ONLY, tokens, unrounded, **real)
    real = {"kinds": ["q4_k", "bf16", "q5_0"], "width": 2816, "inner": 704, "experts": [6], "top_k": 3}
    add_quantised("mix_experts", "quantised-real", quantised_mlp, CARD_ONLY, tokens, unrounded, **real)
add_quantised("linear", "two-tiles", quantised, SLOW, 17, kinds=["q4_k"], outputs=[33], inputs=256)
small = {"width": 32, "inner": 32, "experts": [2], "top_k": 1}
add_quantised("mix_experts", "quantised", quantised_mlp, SLOW, 1, kinds=["q4_0", "f32", "q8_0"], **small | {"top_k": 2})
add_quantised("mix_experts", "quantised", quantised_mlp, SLOW, 35, kinds=["q4_1"], **small)
fused = {"kinds": ["q4_0", "q4_0", "q8_0"], "width": 64, "inner": 32}
add_quantised("gated_mlp", "fused", quantised_mlp, SLOW, 1, **fused)
add_quantised(
    "gated_mlp", "fused-odd", quantised_mlp, SLOW, 1, **fused | {"kinds": ["q4_0", "q4_0", "f32"], "inner": 7}
)
add_quantised("gated_mlp", "fused", quantised_mlp, SLOW, 97, **fused)
add_quantised("mix_experts", "fused", quantised_mlp, SLOW, 2, experts=[3], top_k=2, **fused)
add_quantised("mix_experts", "long-queues", quantised_mlp, LARGE, 70, experts=[1], top_k=1, **fused | {"width": 160})
add_quantised("mix_experts", "unlike", quantised_mlp, CARD_ONLY, 32, kinds=["q4_0", "q8_0", "f32"], **small)
for name, down, width, inner in [("qwen", "q6_k", 2048, 512), ("gemma", "q5_0", 2816, 704)]:
    real = {"kinds": ["q4_k", "q4_k", down], "width": width, "inner": inner}
    add_quantised("gated_mlp", f"{name}-real", quantised_mlp, CARD_ONLY, 1, **real)
    for tokens in [1, 31, 90]:
        tier = LARGE if name == "qwen" and tokens != 31 else CARD_ONLY
        add_quantised("mix_experts", f"{name}-real", quantised_mlp, tier, tokens, experts=[10], top_k=8, **real)

for number, rung in enumerate(rungs("linear", "quantised"), start=1):
    one_token, tolerance = {"kinds": ["q4_k"], "tokens": 1}, FLOAT32 if number < 4 else INTEGERS
    add(rung, "small", quantised, tolerance, outputs=[8], inputs=256, **one_token)
    add(rung, "real", quantised, tolerance, CARD_ONLY, outputs=[1025], inputs=17408, **one_token)


def random_paths(rng, nodes):
    parents = [-1, *(int(rng.integers(max(node - 3, 0), node)) for node in range(1, nodes))]
    return TokenTree([0] * nodes, parents).paths()


def tree_attend(rng, kv, heads, nodes, chunk, length, window=None):
    """The root comes after `length` tokens, so its own slot and those after it hold NaN."""
    _, keys, values, table, _, scale, _ = attention(rng, kv, heads, chunk, length, window=window, evicted=[1])
    scratch = [full_rows(rng, kv, 1, heads[1], nodes + 1, heads[2]) for _ in range(2)]
    paths = random_paths(rng, nodes)
    positions = (length + (paths >= 0).sum(axis=1) - 1).astype(np.int32)
    return (
        strided(rng, nodes, heads[0], heads[2], deviation=2),
        keys,
        values,
        table,
        *scratch,
        paths,
        positions,
        scale,
        window,
    )


def tree_conv(rng, **shape):
    return *causal_conv(rng, **shape)[:-1], random_paths(rng, shape["tokens"])


def tree_delta_rule(rng, **shape):
    return *delta_rule(rng, **shape)[:-1], random_paths(rng, shape["tokens"])


def unbranched_delta_rule(rng, **shape):
    return *delta_rule(rng, **shape)[:-1], TokenTree.chain([0] * shape["tokens"]).paths()


for kv in KV:
    small = {"kv": kv, "heads": (2, 1, 32), "nodes": 5, "chunk": 4, "length": 13}
    add("tree_attend", kv, tree_attend, FLOAT32, quick_if(kv == "q8_0"), **small)
    add(
        "tree_attend",
        f"{kv}-real",
        tree_attend,
        FLOAT32 if kv == "f32" else HALF,
        LARGE,
        kv=kv,
        heads=(24, 4, 256),
        nodes=23,
        chunk=64,
        length=999,
    )
add("tree_attend", "tq3_0", tree_attend, HALF, SLOW, **small | {"kv": "tq3_0", "heads": (2, 1, 128)})
add("tree_attend", "window", tree_attend, kv="f32", heads=(2, 2, 8), nodes=6, chunk=4, length=13, window=2)
for window, length in product([6, 7, 9, 20], [1, 13]):
    windowed = {"kv": "f32", "heads": (1, 1, 8), "nodes": 6, "chunk": 4, "length": length, "window": window}
    add("tree_attend", f"window-{window}-after-{length}", tree_attend, **windowed)
halves = {"kv": "f16", "heads": (2, 1, 64), "nodes": 5, "chunk": 4, "length": 21}
add("tree_attend", "tensor-cores", tree_attend, HALF, SLOW, **halves)
add("tree_attend", "tensor-cores-window", tree_attend, HALF, SLOW, **halves, window=12)
real = {"kv": "f16", "heads": (32, 16, 256), "nodes": 23, "chunk": 64, "length": 1500, "window": 1024}
add("tree_attend", "real-window", tree_attend, HALF, CARD_ONLY, **real)
add("tree_conv", "small", tree_conv, tokens=7, channels=9, conv_size=4)
add("tree_conv", "real", tree_conv, FLOAT32, LARGE, tokens=23, channels=10240, conv_size=4)
add("tree_delta_rule", "odd", tree_delta_rule, tokens=4, key_heads=1, heads=2, key_size=6, value_size=5)
one_head = {"key_heads": 1, "heads": 1, "key_size": 32, "value_size": 32}
add("tree_delta_rule", "by-depth", tree_delta_rule, tokens=5, **one_head)
add("tree_delta_rule", "root-alone", tree_delta_rule, FLOAT32, SLOW, tokens=1, **one_head)
two_heads = {"key_heads": 1, "heads": 2, "key_size": 96, "value_size": 64}
for nodes in [16, 32, 33, 99]:
    add("tree_delta_rule", f"{nodes}-nodes", tree_delta_rule, FLOAT32, LARGE, tokens=nodes, **two_heads)
add("tree_delta_rule", "no-branch", unbranched_delta_rule, FLOAT32, LARGE, tokens=32, **one_head | {"key_size": 128})
real = {"tokens": 23, "key_heads": 16, "heads": 48, "key_size": 128, "value_size": 128}
add("tree_delta_rule", "real", tree_delta_rule, FLOAT32, LARGE, **real)
