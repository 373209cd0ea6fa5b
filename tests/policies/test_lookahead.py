"""How far a lookahead reaches, and what a follow-up keeps."""

import numpy as np
import pytest
from scripts import assert_close, assert_same_bits, random_ids
from tiny_checkpoints import tiny_model

from refimpl import Context, KVFlashError, PrefixCache
from refimpl.conformance import check_trace, tracing
from refimpl.policies import scan

WIDE = {"pool": 16 * 24, "chunk": 16, "tail": 18, "max_ctx": 900, "kv": "f32"}


class Looking:
    def scores(self, evidence):
        self.upcoming, self.queries = evidence.upcoming, evidence.plain_queries()


@pytest.mark.parametrize(
    ("lookahead", "tail", "fed", "probed"),
    [(True, 18, 300, 256), (True, 3, 300, 48), (True, 18, 9, 9), (1, 18, 300, 1), (np.True_, 18, 300, 256),
     (2, 18, 300, 2), (np.int64(70), 18, 300, 70), (999, 18, 300, 256), (0, 18, 9, 0), (None, 18, 9, 0)],
)  # fmt: skip
def test_the_tokens_that_are_probed(llama, lookahead, tail, fed, probed):
    policy, ids = Looking(), random_ids(fed, seed=1)
    context = Context(llama, policy=policy, **WIDE | {"tail": tail, "batch": 8})
    context.feed(random_ids(400))
    context.feed(ids, lookahead)
    assert getattr(policy, "upcoming", []) == ids[fed - probed :]


@pytest.mark.parametrize("lookahead", [-1, 2.5, "64", [64]])
def test_a_lookahead_that_is_no_count_is_refused_before_any_work(tmp_path, lookahead):
    context = Context(tiny_model("llama"), **WIDE)
    for call in (context.feed, lambda ids, lookahead: PrefixCache(tmp_path).prefill(context, ids, lookahead=lookahead)):
        with pytest.raises(KVFlashError, match=r"^lookahead.*whole number"):
            call(random_ids(300), lookahead)
    assert len(context) == 0


@pytest.mark.parametrize("batch", [1, 16])
def test_a_wide_probe_sees_every_query_and_leaves_no_trace(model, batch):
    """It runs far past the rings' room to rewind. With no scores, nothing else may change."""
    policy, ids, options = Looking(), random_ids(650), WIDE | {"batch": batch}
    probing, plain = Context(model, policy=policy, **options), Context(model, policy="lru", **options)
    plain.feed(ids[:-256])
    mark, queries = plain.mark(), []
    for first in range(394, 650, 32):
        plain.feed(ids[first : first + 32])
        queries.append(model.device.download(plain.sequence.latest_queries(32)))
    plain.rewind(mark)
    for first in range(394, 618, 16):
        plain.feed(ids[first : first + 16])
    assert_same_bits(probing.feed(ids, lookahead=True), plain.feed(ids[-32:]))
    assert_close(policy.queries, np.concatenate(queries, axis=1))


def test_a_long_question_is_scanned_by_phrases_in_the_scratch_of_one(hybrid):
    class Both(scan.Scan):
        def scores(self, evidence):
            self.candidates, self.given = evidence.candidates, super().scores(evidence)
            self.phrases = [self._votes(evidence, part) for part in (slice(40, 72), slice(8, 40), slice(0, 8))]
            return self.given

    policy = Both()
    Context(hybrid, policy=policy, **WIDE | {"batch": 8}).feed(random_ids(700), lookahead=72)
    latest, middle, first = policy.phrases
    votes = [[v * (v / sum(chunk)) ** 2 for v in chunk] for chunk in zip(latest, middle, first / 4, strict=True)]
    totals = np.sum(votes, axis=0)
    best = [max(v * (totals[0] / totals[p]) ** 0.5 * 0.8**p for p, v in enumerate(chunk)) for chunk in votes]
    expected = np.maximum(best, 0.9 * np.array([0, *best[:-1]]))
    np.testing.assert_allclose(policy.given[policy.candidates], expected, rtol=1e-6, equal_nan=False)
    assert policy._scratch.shape[1] == 32


def test_one_phrases_choice_beats_a_chunk_that_every_phrase_likes():
    assert scan.best_phrase(np.array([[1.0, 0.0], [1.0, 0.9], [1.0, 0.0]])).argmax() == 1


@pytest.mark.parametrize("batch", [1, 8])
def test_what_a_long_question_recalled_stays_while_it_is_read_and_when_the_answer_begins(llama, tmp_path, batch):
    class Oldest:
        def scores(self, evidence):
            return -np.arange(evidence.chunks)

    context, seen = Context(llama, 10 * 32, Oldest(), chunk=32, tail=4, max_ctx=900, batch=batch), []
    with tracing(context, tmp_path / "trace", text=False):
        context.feed(random_ids(800), lookahead=True, progress=lambda _: seen.append(context.resident_chunks()))
    assert [resident[:4] for resident in seen[-4:]] == [[0, 1, 2, 3]] * 4
    assert context.resident_chunks() == [0, 1, 2, 3, 19, 20, 21, 22, 23, 24]
    check_trace(tmp_path / "trace")


def test_a_follow_up_keeps_the_best_chunks_of_the_last_turn(llama):
    context, newcomers = Context(llama, 40, "scan", chunk=4, tail=2, max_ctx=400), 0
    context.feed(random_ids(200), lookahead=True)
    for seed in range(1, 6):
        resident = context.resident_chunks()
        best = sorted(context.scores, key=context.scores.get)[-2:]
        context.feed(random_ids(3, seed), lookahead=True)
        assert set(best) <= set(context.resident_chunks())
        newcomers += len({chunk for chunk in context.resident_chunks() if chunk < 45} - set(resident))
    assert newcomers


def test_the_prefix_cache_leaves_the_question_that_it_is_told_of(llama, tmp_path):
    cache, document = PrefixCache(tmp_path), random_ids(500)
    for seed, size, reused in [(1, 90, 0), (2, 7, 464)]:
        ids, warm, cold = (
            document + random_ids(size, seed),
            *(Context(llama, policy="scan", **WIDE, batch=1) for _ in range(2)),
        )
        assert cache.prefill(warm, ids, 500, lookahead=size) == reused
        assert_same_bits(warm.feed(ids[len(warm) :], size), cold.feed(ids, size))
