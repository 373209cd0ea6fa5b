"""`Context` as a caller meets it: what it refuses, and what is left when something fails."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from scripts import Arbitrary, Feed, Generate, assert_same_bits, ledger, play, random_ids
from tiny_checkpoints import tiny_model
from unreliable import Unreliable

import refimpl
from refimpl import Context, KVFlashError, Policy
from refimpl.batch_replay import BatchReplay
from refimpl.paging import host_store, staging

SMALL = {"pool": 24, "chunk": 4, "sinks": 1, "tail": 2, "tau": 5, "max_ctx": 256, "batch": 1, "exact": False}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pool": 384}, "at least 448"),
        ({"pool": 0}, "at least 448"),
        ({"pool": 500}, "multiple of the chunk"),
        ({"pool": -64}, "pool must be"),
        ({"pool": 768.0}, "pool must be"),
        ({"pool": True}, "pool must be"),
        ({"pool": 2**50}, "lower the pool"),
        ({"tau": 0}, "tau must be"),
        ({"tail": 0}, "tail must be"),
        ({"chunk": 0}, "chunk must be"),
        ({"batch": 0}, "batch must be"),
        ({"batch": 10**20, "pool": None}, "batch must be at most"),
        ({"kv": "q3"}, "unknown KV format"),
        ({"policy": "newest"}, "unknown policy"),
        ({"policy": Arbitrary}, "scores"),
        ({"max_ctx": 10**6}, "beyond this model's limit"),
    ],
)
def test_bad_settings_are_refused_by_name(llama, settings, words):
    with pytest.raises(KVFlashError, match=words):
        Context(llama, **settings)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c: c.feed([]), "empty"),
        (lambda c: c.feed([1, 272]), "272 .item 1. is out of range"),
        (lambda c: c.feed([-1]), "out of range"),
        (lambda c: c.feed([1.0]), "whole numbers"),
        (lambda c: c.feed(np.ones((2, 2), int)), "whole numbers"),
        (lambda c: c.feed(np.array(3)), "sequence of token ids"),
        (lambda c: c.save(None), "expected a path"),
        (lambda c: c.save("x" * 300), "cannot save"),
        (lambda c: Context.load("file", "a name"), "expected a model"),
        (lambda c: c.feed("text"), "encode text first"),
        (lambda c: c.feed([1] * 220), "max_ctx is 256"),
        (lambda c: c.generate(-1), "max_tokens"),
        (lambda c: c.generate(1, temperature=float("nan")), "temperature"),
        (lambda c: c.generate(1, top_p=0), "top_p"),
        (lambda c: c.generate(1, seed=-1), "seed"),
        (lambda c: c.pin(8, 8), "stop"),
        (lambda c: c.pin(0, 300), "max_ctx"),
        (lambda c: c.pin(4, 12), "at least 28"),
    ],
)
def test_a_bad_call_changes_nothing(hybrid, call, words):
    context, twin = Context(hybrid, **SMALL), Context(hybrid, **SMALL)
    for each in (context, twin):
        each.feed(random_ids(41))
    with pytest.raises(KVFlashError, match=words):
        call(context)
    assert_same_bits(play(context, [Generate(12)]), play(twin, [Generate(12)]))


def test_an_empty_context_cannot_generate(llama):
    context = Context(llama)
    assert list(context.generate(0)) == [] and context.logits is None
    with pytest.raises(KVFlashError, match="feed a prompt"):
        context.generate(1)


@pytest.mark.parametrize("length", [1, 4, 8, 24, 28])
def test_prompts_that_end_on_a_boundary(llama, length, tmp_path):
    context = Context(llama, **SMALL)
    assert context.feed(np.array(random_ids(length)), lookahead=True).shape == (272,)
    context.save(tmp_path / "snapshot")
    answer = list(context.generate(6, stop=[]))
    assert len(answer) == 6 and list(Context.load(tmp_path / "snapshot", llama).generate(6, stop=[])) == answer


def test_at_each_yield_the_context_holds_just_the_tokens_yielded(llama):
    context, ids = Context(llama, **SMALL), random_ids(30)
    logits = context.feed(ids)
    for token in context.generate(9, stop=[]):
        ids.append(token)
        assert token == logits.argmax() and context.tokens == ids
        logits = context.logits
    assert context.stop_reason == "max_tokens"


def test_a_stop_token_is_yielded_and_kept(llama):
    context = Context(llama, **SMALL)
    first = int(context.feed([1, 2, 3]).argmax())
    assert list(context.generate(9, stop=[first])) == [first] == context.tokens[3:]
    assert context.stop_reason == "stop"


@pytest.mark.parametrize("pool", [24, None])
def test_generation_ends_at_max_ctx_and_says_so(llama, pool):
    context = Context(llama, **SMALL | {"pool": pool, "max_ctx": 34})
    context.feed(random_ids(30))
    assert len(list(context.generate(9, stop=[]))) == 4
    assert context.stop_reason == "max_ctx"


class Listener(Policy):
    def __init__(self):
        self.calls = []

    def interval(self, length):
        return length // 6

    def scores(self, evidence):
        self.calls.append((len(evidence.tokens), evidence.upcoming, evidence.device.download(evidence.queries)))
        return np.zeros(evidence.chunks)


def test_the_countdown_follows_the_policy_and_ignores_plain_feeds(llama):
    policy = Listener()
    play(Context(llama, policy=policy, **SMALL), [Feed(42, 0), Generate(3), Feed(20, 1), Generate(17)])
    assert [length for length, *_ in policy.calls] == [42 + 20 + 7, 69 + 11]


def test_a_lookahead_shows_the_policy_the_queries_of_the_question(hybrid):
    policy, ids = Listener(), random_ids(50)
    Context(hybrid, policy=policy, **SMALL).feed(ids, lookahead=True)
    plain = Context(hybrid, policy="lru", **SMALL)
    plain.feed(ids[:42])
    plain.feed(ids[42:])
    ((length, upcoming, queries),) = policy.calls
    assert (length, upcoming) == (42, ids[42:])
    assert_same_bits(queries, hybrid.device.download(plain.sequence.latest_queries(8)))


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("batch", "batches", "fed"),
    [(1, 0, 0), (1, 7, 28), (1, 10, 40), (1, 11, 40), (8, 1, 32), (8, 2, 40)],  # from 40 on, it is in the probe
)
def test_a_failure_in_mid_batch_leaves_the_last_completed_batch(model, monkeypatch, failure, batch, batches, fed):
    settings = SMALL | {"batch": batch}
    context, ids = Context(model, **settings), random_ids(48)
    forward, calls = BatchReplay.run, iter(range(batches))  # a GPU may replay it, without calling the model

    def failing(*arguments):
        hidden = forward(*arguments)
        if next(calls, None) is None:
            raise failure
        return hidden

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(BatchReplay, "run", failing)
        context.feed(ids, lookahead=True)
    assert context.tokens == ids[:fed]

    twin = Context(model, **settings)
    if context.tokens:
        assert_same_bits(context.logits, twin.feed(context.tokens))
    assert ledger(context) == ledger(twin)
    assert_same_bits(play(context, [Feed(9, 1), Generate(7)]), play(twin, [Feed(9, 1), Generate(7)]))


def test_a_failed_wide_batch_gives_back_the_chunk_that_it_began_in_and_the_recent_queries(model, monkeypatch):
    """It is long enough to evict that half-written chunk, and to go all the way round the ring of queries."""
    context, twin = (Context(model, **SMALL | {"batch": 20}) for _ in range(2))
    for each in (context, twin):
        each.feed(random_ids(30))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model, "logits", lambda hidden: 1 / 0)
        context.feed(random_ids(50, seed=1))
    assert_same_bits(play(context, [Generate(7)]), play(twin, [Generate(7)]))
    assert context.stats.reselects == 1 and ledger(context) == ledger(twin)


def test_ctrl_c_as_a_wide_batch_ends_loses_no_chunk(monkeypatch):
    """The batch evicts chunks that it wrote itself, so they go to the host only at its end."""
    model, settings = tiny_model("llama"), SMALL | {"batch": 10}
    context, twin = Context(model, **settings), Context(model, **settings)
    twin.feed(random_ids(40))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(context.sequence.cache.recurrent, "commit", lambda: signal.raise_signal(signal.SIGINT))
        context.feed(random_ids(40))
    assert context.sequence.pager.host.held == {1, 2, 3, 4}
    assert_same_bits(play(context, [Generate(9)]), play(twin, [Generate(9)]))


def test_ctrl_c_waits_until_the_chunks_have_moved(monkeypatch):
    model = tiny_model("llama")
    context, twin, copy_out = Context(model, **SMALL), Context(model, **SMALL), model.device.copy_out
    for each in (context, twin):
        each.feed(random_ids(24))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.device, "copy_out", lambda *a: (signal.raise_signal(signal.SIGINT), copy_out(*a)))
        context.feed([1, 2])
    assert ledger(context) == ledger(twin)
    assert_same_bits(play(context, [Generate(9)]), play(twin, [Generate(9)]))


def test_a_host_store_that_cannot_fit_is_refused_before_any_work(llama, monkeypatch):
    monkeypatch.setattr(host_store, "available_host_memory", lambda: 1000)
    context = Context(llama, **SMALL)
    with pytest.raises(KVFlashError, match="on the host and"):
        context.feed(random_ids(100))
    assert context.tokens == []


def test_a_failed_host_allocation_changes_nothing(llama, monkeypatch):
    def refuse(size):
        raise MemoryError

    context, twin = Context(llama, **SMALL), Context(llama, **SMALL)
    with monkeypatch.context() as patch, pytest.raises(KVFlashError, match="on the host and"):
        patch.setattr(llama.device, "host_memory", refuse)
        context.feed(random_ids(40))
    twin.feed(random_ids(40)[:24])
    assert ledger(context) == ledger(twin)
    assert_same_bits(play(context, [Generate(9)]), play(twin, [Generate(9)]))


@pytest.mark.parametrize("batch", [1, 8])
def test_late_copies_are_waited_for_and_a_chunk_goes_to_the_host_once(monkeypatch, batch):
    model, script = tiny_model("llama"), [Feed(60, 0, lookahead=True), Generate(40)]
    expected = play(Context(model, **SMALL | {"batch": batch}), script)
    monkeypatch.setattr(model, "device", Unreliable(model.device))
    monkeypatch.setattr(staging, "GROUP_CHUNKS", 3)
    context = Context(model, **SMALL | {"batch": batch})
    assert_same_bits(play(context, script), expected)
    assert model.device.outs == len(context.sequence.pager.host.held) < context.stats.page_outs


def test_contexts_that_share_a_model_do_not_disturb_each_other(hybrid):
    script = [Feed(30, 0), Generate(4), Feed(9, 1, lookahead=True), Generate(7)]
    one, other, rows = Context(hybrid, **SMALL), Context(hybrid, **SMALL), []
    for step in script:
        rows += list(play(one, [step]))
        play(other, [Feed(5, 7), Generate(2)])
    assert_same_bits(np.array(rows), play(Context(hybrid, **SMALL), script))


def test_a_plain_token_enters_few_files_and_none_about_speculation(model):
    context, entered = Context(model, **SMALL), set()
    context.feed(random_ids(41))
    tokens = context.generate(3, stop=[])
    next(tokens)
    sys.setprofile(lambda frame, event, _: entered.add(Path(frame.f_code.co_filename)))
    try:
        next(tokens)
    finally:
        sys.setprofile(None)
    package = Path(refimpl.__file__).parent
    ours = {path.relative_to(package).as_posix() for path in entered if path.is_relative_to(package)}
    ours = {path for path in ours if not path.startswith(("ops/", "models/"))}
    assert "paging/page_table.py" in ours and len(ours) <= 13
    assert {path for path in ours if path.startswith("decoding/")} == {"decoding/sampling.py", "decoding/stepper.py"}


def test_a_mark_serves_until_the_text_goes_back_past_it(hybrid):
    context, other = Context(hybrid, **SMALL), Context(hybrid, **SMALL)
    empty = context.mark()
    context.feed(random_ids(30))
    early = context.mark()
    expected = context.feed(random_ids(40, seed=1))
    late = context.mark()
    for _ in range(2):
        context.rewind(early)
        assert_same_bits(context.feed(random_ids(40, seed=1)), expected)
    for void in (late, other.mark(), 30, None, []):
        with pytest.raises(KVFlashError, match="no mark of this text"):
            context.rewind(void)
    assert len(context) == 70
    context.rewind(empty)
    assert context.tokens == [] and context.logits is None
    context.reset()
    with pytest.raises(KVFlashError, match="reset has passed it"):
        context.rewind(empty)


def test_an_unpinned_chunk_can_leave_and_frees_its_place_for_another_pin(llama):
    context = Context(llama, 24, "lru", chunk=4, sinks=1, tail=2)
    context.pin(4, 8)
    context.feed(random_ids(60))
    with pytest.raises(KVFlashError, match="too small"):
        context.pin(12, 13)
    context.unpin(8, 99)
    context.feed(random_ids(8))
    assert 1 in context.resident_chunks()
    context.unpin()
    context.feed(random_ids(4))
    assert 1 not in context.resident_chunks()
    context.pin(12, 13)
    assert 3 in context.resident_chunks()
    with pytest.raises(KVFlashError, match="stop"):
        context.unpin(5, 5)
