"""Exact mode's own drafts: the shares of attention that choose their chunks, and rounds that cross a chunk's edge."""

import numpy as np
import pytest
from oracles import DenseCache, dense_logits
from scripts import Feed, Generate, assert_close, play, random_ids
from tiny_checkpoints import on_cpu
from unreliable import Unreliable

from refimpl import Context, KVFlashError, load_proposer
from refimpl.cache_spec import Paged, Shared
from refimpl.conformance import check_trace, tracing
from refimpl.decoding.sampling import Sampler, gumbel_noise
from refimpl.decoding.speculation.proposers import pool_draft

POOL = {"pool": 32, "chunk": 4, "tail": 2, "kv": "f32", "max_ctx": 512, "batch": 2}


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    monkeypatch.setattr(pool_draft, "LINK_SLOWDOWN", 10**6)


def drafting(model, **others):
    return Context(model, proposer=load_proposer("pool", model), **POOL | others)


class Weighing(DenseCache):
    """Notes each streaming layer's attention weights, averaged over its heads: [T, T]."""

    weights = ()

    def attend(self, layer, q):
        source = self.layout[layer].source if isinstance(self.layout[layer], Shared) else layer
        if isinstance(memory := self.layout[source], Paged):
            k = self.kept[source][0].repeat(q.shape[1] // memory.heads.kv_heads, axis=1)
            weights = np.tril(np.exp(np.einsum("thd,shd->hts", q, k) * memory.heads.scale))
            self.weights += ((weights / weights.sum(axis=-1, keepdims=True)).mean(axis=0),)
        return super().attend(layer, q)


def test_the_shares_are_the_true_ones_of_the_tokens_that_were_kept(model):
    context = drafting(model)
    play(context, [Feed(88, 0), Feed(8, 1, lookahead=True), Generate(21, temperature=0.8)])
    cache = Weighing(model.layout, np.ones((117, 117), bool), "f32")
    on_cpu(model).forward(np.array(context.tokens, np.int32), cache)
    by_chunk = np.mean(cache.weights, axis=0)[88:, :88].reshape(29, 22, 4).sum(axis=-1)
    assert_close(context.sequence.shares[:22], 0.5 ** (np.arange(28, -1, -1) / 8) @ by_chunk, 1e-4)
    assert context.policy_name == "attention" and 0 < context.stats.accepted < context.stats.guesses
    assert context.stats.reselects == 21 - context.stats.accepted  # one before each pass


@pytest.fixture
def perfect(monkeypatch):
    """The drafts read every chunk, so all their guesses are right."""
    monkeypatch.setattr("refimpl.cache.model_cache.ModelCache.resident_only", lambda cache: cache.measuring(False))


def test_a_round_crosses_chunks_and_evicts_only_for_accepted_tokens(model, perfect, tmp_path):
    context = drafting(model, pool=48, tail=8)
    with tracing(context, tmp_path / "trace", digests=True):
        logits = play(context, [Feed(70, 0), Generate(50)])
    assert (context.stats.rounds, context.stats.accepted) == (2, 48)
    assert_close(logits, dense_logits(on_cpu(model), context.tokens, np.ones((120, 120), bool)))
    check_trace(tmp_path / "trace")


def test_the_runners_up_are_leaves_where_the_draft_was_least_sure(llama):
    scores = np.float32([[9, 1, 0, 2], [0, 5, 4.5, 4], [3, 0, 1, 6]])
    seconds = pool_draft._closest_seconds(drafting(llama).sequence, llama.device.upload(scores), 3)
    assert seconds == [(1, 2), (1, 3), (2, 0)]


def test_drafting_stops_where_few_chunks_are_absent(llama, monkeypatch):
    monkeypatch.setattr(pool_draft, "LINK_SLOWDOWN", 40)
    play(context := drafting(llama, pool=128), [Feed(129, 0, lookahead=True), Generate(3)])
    assert context.stats.page_outs and not context.stats.rounds and not context.stats.reselects


def test_rounds_get_shorter_as_guesses_fail():
    request, lengths = pool_draft.Request(), []
    for _ in range(30):
        lengths.append(pool_draft.best_length(request.acceptance([0]), 0.4, 24))
        request.guesses = [1] * lengths[-1]
    assert lengths[0] > 3 and max(lengths[10:]) <= 1 and 0 in lengths


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("copies", [0, 3, 7, 12])
def test_a_failure_in_mid_round_leaves_the_last_yielded_token(hybrid, monkeypatch, failure, copies):
    monkeypatch.setattr(hybrid, "device", device := Unreliable(hybrid.device))
    gatherer, left, yielded = device.gatherer, [10**6], []

    def failing(runs):
        def gather(*arguments):
            left[0] -= 1
            if left[0] == -1:
                raise failure
            gatherer(runs)(*arguments)

        return gather

    monkeypatch.setattr(device, "gatherer", failing)
    (context := drafting(hybrid)).feed(text := random_ids(70))
    left[0] = copies
    with pytest.raises(failure):
        for token in context.generate(60, stop=[]):
            yielded.append(token)
    assert context.tokens == text + yielded
    logits = play(context, [Generate(9)])
    assert_close(logits, dense_logits(on_cpu(hybrid), context.tokens, np.ones((len(context),) * 2, bool))[-9:])


def test_the_attention_policy_needs_exact_mode(llama):
    assert Context(llama, policy="attention", **POOL).settings.exact
    with pytest.raises(KVFlashError, match="only exact mode measures"):
        Context(llama, policy="attention", exact=False)


def test_the_noise_is_gumbels_and_the_same_on_every_device(llama):
    on_host = [gumbel_noise(2**70, position, np.zeros(50_000)) for position in (5, 6)]
    assert_close(llama.device.download(gumbel_noise(2**70, 5, llama.device.zeros((50_000,), "f4"))), on_host[0], 1e-9)
    uniform = np.sort(np.exp(-np.exp(-on_host[0])))
    assert np.abs(uniform - np.linspace(0, 1, 50_000)).max() < 1.95 / 50_000**0.5  # Kolmogorov-Smirnov, at 0.1%
    assert max(abs(np.corrcoef(on_host)[0, 1]), abs(np.corrcoef(on_host[0][1:], on_host[0][:-1])[0, 1])) < 0.015


def test_samples_have_the_softmaxs_distribution():
    logits, sampler = np.random.default_rng(0).normal(size=20).astype(np.float32), Sampler(0.8, seed=3)
    counts = np.bincount([sampler.choose(logits, position) for position in range(5000)], minlength=20)
    expected = 5000 * np.exp(logits / 0.8) / np.exp(logits / 0.8).sum()
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-squared with 19 degrees of freedom, at 0.1%
