"""Exact mode, by example. Its property is in test_guarantees.py."""

import json

import numpy as np
import pytest
from oracles import Rules, dense_logits
from scripts import (
    EVENTFUL,
    NARROW_FORMATS,
    Arbitrary,
    Feed,
    Generate,
    assert_close,
    play,
    random_ids,
)
from tiny_checkpoints import FIXTURES, SMOLLM, on_cpu, suited_to, tiny, tiny_model
from unreliable import Unreliable

from refimpl import Context, KVFlashError, PrefixCache, load_model, load_proposer
from refimpl.bench.facts import story
from refimpl.conformance import check_trace, tracing
from refimpl.decoding.speculation.proposers import pool_draft
from refimpl.paging import host_store

POOL, SCRIPT = EVENTFUL


def drafting(model):
    return {"proposer": load_proposer("pool", model)}


def dense(model, tokens, kv="f32"):
    return dense_logits(on_cpu(model), tokens, np.ones((len(tokens),) * 2, bool), kv)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(host_store, "SLAB_CHUNKS", 5)  # so that a piece is gathered from several
    monkeypatch.setattr(pool_draft, "LINK_SLOWDOWN", 10**6)  # so that drafting pays, however few chunks are absent


@pytest.mark.parametrize(
    ("kv", "tolerance"), [*NARROW_FORMATS[:-1], pytest.param(*NARROW_FORMATS[-1], marks=pytest.mark.slow)]
)
def test_exact_in_narrow_formats_stays_near_the_float64_answer(model, kv, tolerance):
    """The bounds are those of Pooled-is-full. Without `exact`, the same run must miss them."""
    model = suited_to(kv, model)
    errors = []
    for exact in (True, False):
        context = Context(model, policy=Arbitrary(), exact=exact, gate=None, **POOL | {"kv": kv})
        logits = play(context, SCRIPT)[POOL["pool"] :]
        expected = dense(model, context.tokens, kv)[POOL["pool"] :]
        errors.append(np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    assert 0 < errors[0] < tolerance < errors[1]


@pytest.mark.parametrize("batch", [1, 3])
def test_exact_waits_for_late_copies_and_forgets_an_earlier_text(hybrid, monkeypatch, tmp_path, batch):
    """The second text has the same chunks absent as the first, so a piece that was sent ahead would fit it."""
    monkeypatch.setattr(hybrid, "device", Unreliable(hybrid.device))
    pool = POOL | {"batch": batch}
    context = Context(hybrid, policy=Arbitrary(), exact=True, gate=None, **pool)
    with tracing(context, tmp_path / "trace", digests=True, text=False):
        context.feed(random_ids(61, seed=9))
        context.reset()
        logits = play(context, SCRIPT)
    assert_close(logits, dense(hybrid, context.tokens))
    assert context.resident_chunks() == sorted(Rules(**pool, scoring=True).play(SCRIPT).resident)
    check_trace(tmp_path / "trace")


def test_a_draft_draws_as_the_sampler_will(llama):
    """At this temperature a guess with a draw of its own would be right about once in 272 times."""
    context = Context(llama, 448, "lru", "f32", chunk=32, tail=2, max_ctx=512, exact=True, **drafting(llama))
    play(context, [Feed(450, 0), Generate(28, temperature=3.0, seed=5)])
    assert context.stats.acceptance > 0.1


def test_the_pool_does_not_draft_while_it_holds_the_whole_text(llama):
    context = Context(llama, **drafting(llama), **POOL)
    play(context, [Feed(5, 0), Generate(20)])
    assert context.stats.rounds == 0


def test_the_prefix_cache_keeps_exact_and_plain_entries_apart(llama, tmp_path):
    cache, ids = PrefixCache(tmp_path), random_ids(90)
    assert [cache.prefill(Context(llama, exact=e, **POOL), ids) for e in (False, True, True, False)] == [0, 0, 80, 80]


def test_the_sample_of_version_2_still_opens_and_drafts_as_it_did():
    model = tiny_model("qwen3_5")
    loaded = Context.load(FIXTURES / "snapshots" / "version-2.safetensors", model)
    logits = play(loaded, [Feed(5, 1), Generate(6)])
    assert loaded.settings.exact and len(loaded) == 51 and loaded.stats.rounds
    assert_close(logits, dense(model, loaded.tokens)[-11:])


@pytest.mark.parametrize("exact", [1, "yes"])
def test_exact_is_true_or_false(exact):
    with pytest.raises(KVFlashError, match="exact must be True or False"):
        Context(tiny_model("llama"), exact=exact)


def test_the_commands_say_when_chunks_were_out_of_sight(kvflash):
    ask = ["generate", tiny("qwen3_5"), "--prompt", "A long story. " * 50, "--max-tokens", 8, "--json", "--device=cpu"]
    runs = [kvflash(*ask, *flags) for flags in (["--kvflash", 512], ["--pool", 512], ["--pool", "full"])]
    assert ["out of sight (--exact" in err.splitlines()[-1] for _, _, err in runs] == [True, False, False]
    _, exact, full = (json.loads(out) for _, out, _ in runs)
    assert exact["exact"] and exact["page_outs"] and exact["tokens"] == full["tokens"]
    _, _, err = kvflash("chat", tiny("qwen3_5"), "--kvflash", 512, "--max-tokens", 2, stdin=b"A long story. " * 50)
    assert "out of sight (--exact" in err
    plan = ["plan", tiny("qwen3_5"), "--pool", 512, "--exact", "--gpu-memory", "1GiB"]
    figures = json.loads(kvflash(*plan, "--json")[1])
    assert figures["exact_bytes_per_pass"] == figures["full_cache_bytes"] - figures["pool_bytes"] > 0
    assert figures["exact_buffer_bytes"] > 0 and "each pass copies" in kvflash(*plan)[1]


@pytest.mark.real_model
def test_exact_gives_the_real_models_answer(device):
    """In float32 weights. With bfloat16 a GPU rounds each activation to two terms, which alone can use up the bound."""
    model = load_model(SMOLLM, device, widen=True)
    asked = "\n\n".join(story()[:14]) + "\n\nRetell the beginning of this story."
    ids = model.tokenizer.encode_chat([{"role": "user", "content": asked}])
    full, exact = (Context(model, pool, kv="f32", max_ctx=2048, **drafting(model)) for pool in (None, 448))
    assert_close(exact.feed(ids, lookahead=True), full.feed(ids, lookahead=True), 2e-4)  # the same batches
    assert list(exact.generate(24, stop=[])) == list(full.generate(24, stop=[]))
    assert len(ids) > 448 + 128 and exact.stats.accepted
