"""Each policy's scores against its definition, written out with loops in float64."""

import math
from collections import defaultdict

import numpy as np
import pytest
from oracles import as_stored
from scripts import assert_close, random_ids
from tiny_checkpoints import FAMILIES, on_cpu, tiny_model

from refimpl import Context
from refimpl.cache.model_cache import ModelCache
from refimpl.cache_spec import Paged
from refimpl.models.llama import Attention
from refimpl.paging import staging
from refimpl.policies import host_rows
from refimpl.policies.policy import Evidence
from refimpl.policies.registry import make_policy

CHUNK = 4
POOL = {"pool": 8 * CHUNK, "chunk": CHUNK, "tail": 3}  # a lookahead of 12 tokens
LENGTH, WINDOW = 90, 12  # the head is half written
CASES = [(family, "f32") for family in FAMILIES]
CASES += [(family, kv) for family in ("llama", "gemma4_shared", "qwen3_5") for kv in ("f16", "q8_0", "q4_0")]
CASES += [("qwen3_5-wide", "tq3_0")]


class Tap:
    """Notes what each cache's paged layers were given: `keys[cache][layer][position]`, and `queries` alike."""

    def __init__(self, monkeypatch, layout, kv):
        self.keys, self.queries = (defaultdict(lambda: defaultdict(dict)) for _ in range(2))
        store, attend = ModelCache.store, ModelCache.attend

        def note(notes, cache, layer, rows):
            notes[cache][layer] |= zip(cache.positions.tolist(), rows.astype(float), strict=True)

        def noting_store(cache, layer, k, v):
            if isinstance(layout[layer], Paged):
                note(self.keys, cache, layer, as_stored(k, kv, keys=True))
            store(cache, layer, k, v)

        def noting_attend(cache, layer, q):
            if isinstance(layout[layer], Paged):
                note(self.queries, cache, layer, q)
            return attend(cache, layer, q)

        monkeypatch.setattr(ModelCache, "store", noting_store)
        monkeypatch.setattr(ModelCache, "attend", noting_attend)

    def heads(self, cache):
        """For every query head of every layer: (its layer, its queries [S, D], its KV head's keys [S, D])."""
        for layer in self.keys[cache]:
            q, k = (np.array(list(notes[cache][layer].values())) for notes in (self.queries, self.keys))
            for head in range(q.shape[1]):
                yield layer, q[:, head], k[:, head * k.shape[1] // q.shape[1]]


def turned(x, positions, paged):
    """RoPE as a product of complex numbers. [..., D], turned by `positions` more."""
    pairs = len(paged.frequencies)
    z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * np.multiply.outer(positions, paged.frequencies))
    return np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], axis=-1)


def rows_of(chunk):
    return slice(chunk * CHUNK, (chunk + 1) * CHUNK)


def literal_qk(heads, candidates, layers):
    best = defaultdict(lambda: defaultdict(lambda: -1.0))
    for layer, q, k in heads:
        for chunk in candidates:
            summary = k[rows_of(chunk)].mean(axis=0)
            cosine = q[-1] @ summary / math.sqrt((q[-1] @ q[-1]) * (summary @ summary))
            best[chunk][layer] = max(best[chunk][layer], cosine)
    return [np.mean(list(best[chunk].values())) for chunk in candidates]


def literal_scan(heads, candidates, layers):
    votes = []
    for layer, q, k in heads:
        paged = layers[layer]
        for position in range(LENGTH - WINDOW, LENGTH):
            mass = []
            for chunk in candidates:
                moved = turned(q[position], chunk * CHUNK + 2048 - position, paged)
                mass.append(np.exp(paged.heads.scale * k[rows_of(chunk)] @ moved).sum())
            votes.append((np.array(mass) / sum(mass)) ** 8)
    s = dict(zip(candidates, np.mean(votes, axis=0), strict=True))
    return [max(s[chunk], 0.9 * s.get(chunk - 1, 0)) for chunk in candidates]


def literal_drafter(heads, candidates, layers):
    strongest = np.zeros((8, LENGTH))
    for layer, q, k in heads:
        paged = layers[layer]
        q, k = (turned(x, -np.arange(LENGTH), paged) for x in (q, k))
        for row, position in enumerate(range(LENGTH - 8, LENGTH)):
            weights = np.exp(paged.heads.scale * k[: position + 1] @ q[position])
            strongest[row, : position + 1] = np.maximum(strongest[row, : position + 1], weights / weights.sum())
    by_token = strongest.mean(axis=0)
    smooth = np.array([by_token[max(position - 6, 0) : position + 7].mean() for position in range(LENGTH)])
    return [((smooth - smooth.mean()) / smooth.std())[rows_of(chunk)].mean() for chunk in candidates]


def evidence_after(model, ids, **settings):
    context = Context(model, policy="lru", **POOL | settings)
    context.feed(ids)
    return Evidence(context.sequence, context.sequence.latest_queries(WINDOW), [])


def scores_of(name, evidence):
    policy = make_policy(name, evidence.model if name == "drafter" else None)
    return policy.scores(evidence)[evidence.candidates]


@pytest.mark.parametrize(("family", "kv"), CASES)
def test_scores_follow_their_definitions(monkeypatch, family, kv):
    monkeypatch.setattr(staging, "GROUP_CHUNKS", 7)  # so that the chunks come in several batches
    monkeypatch.setattr(host_rows, "ROWS_AT_ONCE", 5)
    model = tiny_model(family)
    tap = Tap(monkeypatch, model.layout, kv)
    evidence = evidence_after(model, random_ids(LENGTH), kv=kv)
    qk, scan, drafter = (scores_of(name, evidence) for name in ("qk", "scan", "drafter"))
    target_heads, drafter_heads = (list(tap.heads(cache)) for cache in tap.keys)
    about = evidence.candidates, evidence.model.layout

    assert len(evidence.candidates) == 18 and all(np.ptp(scores) > 0.02 for scores in (qk, np.log(scan), drafter))
    assert_close(qk, literal_qk(target_heads, *about), 1e-5)
    # A float32 angle near 2,048 is off by 1e-4, and the eighth power multiplies the logit's error by eight.
    assert_close(np.log(scan), np.log(literal_scan(target_heads, *about)), 5e-3)
    assert_close(drafter, literal_drafter(drafter_heads, *about), 1e-4)


def test_a_lookahead_scores_with_the_question_in_its_place(monkeypatch):
    model, ids = tiny_model("llama"), random_ids(LENGTH)
    tap = Tap(monkeypatch, model.layout, "f32")
    for name, literal, tolerance in [("scan", literal_scan, 5e-3), ("drafter", literal_drafter, 1e-4)]:
        tap.keys.clear()
        context = Context(model, policy=name, drafter=model if name == "drafter" else None, **POOL)
        context.feed(ids, lookahead=True)
        plain = evidence_after(model, ids)  # what the probe, and the drafter, computed
        expected = literal(tap.heads(list(tap.keys)[-1]), list(context.scores), plain.model.layout)
        scale = np.log if name == "scan" else np.array
        assert_close(scale(list(context.scores.values())), scale(expected), tolerance)


def test_plain_keys_and_queries_are_what_the_projections_made(monkeypatch):
    model, made, project = tiny_model("llama"), defaultdict(list), Attention.project

    def noting(attention, x):
        made[attention.layer].append(project(attention, x))
        return made[attention.layer][-1]

    monkeypatch.setattr(Attention, "project", noting)
    evidence = evidence_after(model, random_ids(LENGTH))
    q, k = (np.array([np.concatenate([call[part] for call in calls]) for calls in made.values()]) for part in (0, 1))
    chunks = list(range(21, -1, -1))
    assert_close(evidence.plain_queries(rope=False), q[:, -WINDOW:], 1e-5)
    assert_close(evidence.plain_keys(chunks, rope=False), np.stack([k[:, rows_of(c)] for c in chunks], axis=1), 1e-5)
    assert_close(evidence.plain_queries()[:, -1], turned(q[:, -1], LENGTH - 1, evidence.paged), 1e-4)
    assert_close(evidence.plain_keys([5])[:, 0, 1], turned(k[:, 21], 21, evidence.paged), 1e-4)


@pytest.mark.parametrize("name", ["qk", "scan", "drafter"])
def test_when_all_scores_tie_the_newest_chunks_stay(monkeypatch, llama, name):
    store = ModelCache.store
    monkeypatch.setattr(
        ModelCache, "store", lambda cache, layer, k, v: store(cache, layer, cache.device.zeros(k.shape, "f4"), v)
    )
    context = Context(llama, policy=name, drafter=llama if name == "drafter" else None, **POOL)
    context.feed(random_ids(98))
    context.feed([1], lookahead=True)  # no chunk opens after it, which would evict the evidence
    assert context.stats.reselects == 1 and len(set(context.scores.values())) == 1
    assert context.resident_chunks() == [0, *range(18, 25)]


@pytest.mark.parametrize("kv", ["f32", "q4_0"])
def test_chunks_with_the_same_keys_tie_exactly_under_qk(llama, kv):
    evidence = evidence_after(llama, random_ids(LENGTH), kv=kv)
    stored_keys = evidence.stored_keys

    def three_chunks_over_and_over(chunks):
        for batch in (chunks[:16], chunks[16:]):
            yield next(stored_keys([chunk % 3 for chunk in batch]))._replace(chunks=batch)

    evidence.stored_keys = three_chunks_over_and_over
    scores = scores_of("qk", evidence).reshape(6, 3)
    assert (scores == scores[0]).all() and len(set(scores[0])) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma4_shared", "qwen3_5"])
def test_cuda_gives_the_scores_of_numpy(family):
    model = tiny_model(family, "cuda")
    gpu, cpu = (evidence_after(one, random_ids(LENGTH), kv="f32") for one in (model, on_cpu(model)))
    assert_close(scores_of("qk", gpu), scores_of("qk", cpu))
    assert_close(np.log(scores_of("scan", gpu)), np.log(scores_of("scan", cpu)), 5e-3)
    assert_close(scores_of("drafter", gpu), scores_of("drafter", cpu), 1e-3)
    assert_close(gpu.plain_keys([20, 3], rope=False), cpu.plain_keys([20, 3], rope=False))
    assert_close(gpu.plain_queries(rope=False), cpu.plain_queries(rope=False))
