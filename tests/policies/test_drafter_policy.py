"""The drafter under the guarantees, and what happens when it is missing, too short or fails."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from scripts import Feed, Generate, assert_same_bits, ledger, play, pools_and_scripts, random_ids
from tiny_checkpoints import tiny_model

from refimpl import Context, KVFlashError
from refimpl.paging import staging
from refimpl.policies.drafter.reader import thinning_back_from

POOL = {"pool": 28, "chunk": 4, "tail": 2, "tau": 5}


@pytest.fixture(scope="module", params=["llama", "gemma4_shared", "qwen3_5"])
def small(request, device):
    """A drafter with each kind of memory: the pool alone, rings, and recurrent state."""
    return tiny_model(request.param, device)


def drafted(target, drafter, **settings):
    return Context(target, policy="drafter", drafter=drafter, **POOL | settings)


def counting(model):
    """A twin of the model, and the list of the sizes of the batches that it has run."""
    twin, batches = copy.copy(model), []
    twin.forward = lambda ids, cache: batches.append(len(ids)) or model.forward(ids, cache)
    return twin, batches


@settings(max_examples=2)
@given(pools_and_scripts())
def test_resume(llama, small, tmp_path, case):
    pool, script = case
    unbroken, saved = drafted(llama, small, **pool), drafted(llama, small, **pool)
    for context in (unbroken, saved):
        play(context, script)
    saved.save(tmp_path / "snapshot")
    loaded, more = Context.load(tmp_path / "snapshot", llama, drafter=small), [Generate(12), Feed(9, 1, True)]
    expected = play(unbroken, more)
    for context in (loaded, saved):  # saving must not disturb the saver either
        assert_same_bits(play(context, more), expected)
        assert ledger(context) == ledger(unbroken) and context.stats.reselects


def test_scores_depend_on_the_text_alone(llama, small):
    """Not on how it arrived, nor on what was read and taken back on the way."""
    ids, direct, winding = random_ids(150), drafted(llama, small), drafted(llama, small)
    direct.feed(ids, lookahead=True)
    for start, stop, detour in [(0, 41, 50), (41, 90, 3), (90, 91, 19), (91, 142, 9)]:
        winding.feed(ids[start:stop], lookahead=True)
        mark = winding.mark()
        play(winding, [Feed(detour, 1, lookahead=True), Generate(7)])
        winding.rewind(mark)
    winding.feed(ids[142:], lookahead=True)
    assert winding.scores == direct.scores and np.isfinite(list(direct.scores.values())).all()


def test_the_drafter_reads_new_tokens_and_little_else(tmp_path):
    target, (drafter, batches) = tiny_model("llama"), counting(tiny_model("qwen3_5"))
    again = 8 + POOL["chunk"]  # at most: its queries, and an unfinished chunk
    context = drafted(target, drafter)
    context.feed(random_ids(400), lookahead=True)
    assert sum(batches) == 400

    mark = context.mark()
    batches.clear()
    context.feed(random_ids(30, 1), lookahead=True)
    assert 30 <= sum(batches) <= 30 + again

    context.rewind(mark)
    batches.clear()
    context.feed(random_ids(10, 2), lookahead=True)
    assert 10 <= sum(batches) <= 10 + 3 * 30

    context.save(tmp_path / "snapshot")
    batches.clear()
    Context.load(tmp_path / "snapshot", target, drafter=drafter).feed(random_ids(10, 3), lookahead=True)
    assert 10 <= sum(batches) <= 10 + again


def test_marks_are_few_and_never_far_from_a_rewind():
    assert thinning_back_from(21) == {21, 20, 18, 16, 8, 0}
    for last in range(1, 300):
        marks = thinning_back_from(last) | {0}
        assert len(marks) <= last.bit_length() + 2
        for wanted in range(last + 1):
            assert wanted - max(mark for mark in marks if mark <= wanted) <= 3 * (last - wanted)


def test_bound(llama, hybrid, monkeypatch):
    """Past the staging buffer's size, a longer text allocates nothing new and moves no larger array."""
    monkeypatch.setattr(staging, "GROUP_CHUNKS", 16)
    largest = {}

    def metered(name, call):
        def measure(*arguments):
            result = call(*arguments)
            largest[name] = max(largest.get(name, 0), result.nbytes)
            return result

        return measure

    for name in ("zeros", "upload", "download"):
        monkeypatch.setattr(hybrid.device, name, metered(name, getattr(hybrid.device, name)))
    context = drafted(llama, hybrid)
    context.feed(random_ids(100), lookahead=True)
    context.feed(random_ids(9, 2), lookahead=True)  # the drafter's first rewind, which uploads its logits
    assert largest.pop("zeros")
    short = dict(largest)
    context.feed(random_ids(300, 1), lookahead=True)
    assert largest == short and context.stats.reselects == 3
    assert context._policy.inner._reader.sequence.settings.pool == context.settings.pool


def test_a_loader_is_called_once_at_the_first_reselect_that_needs_it(tmp_path):
    model, loads = tiny_model("llama"), []
    context = drafted(model, lambda: loads.append(1) or model)
    play(context, [Feed(15, 0, lookahead=True), Generate(12), Feed(40, 1)])
    context.save(tmp_path / "snapshot")
    Context.load(tmp_path / "snapshot", model, drafter=lambda: loads.append(1))
    assert not loads
    play(context, [Generate(20)])
    assert loads == [1] and context.stats.reselects > 1


def test_a_reset_context_is_a_new_one():
    model, script = tiny_model("gemma4"), [Feed(60, 1, lookahead=True), Generate(8)]
    used, new = drafted(model, model), drafted(model, model)
    play(used, [Feed(90, 0, lookahead=True)])
    used.reset()
    assert_same_bits(play(used, script), play(new, script))
    assert ledger(used) == ledger(new)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"policy": "drafter"}, "needs a drafter"),
        ({"policy": "drafter", "drafter": "a/name"}, "a model from load_model"),
        ({"policy": "scan", "drafter": lambda: None}, "only the policy"),
    ],
)
def test_a_drafter_and_its_policy_go_together(arguments, words):
    with pytest.raises(KVFlashError, match=words):
        Context(tiny_model("llama"), **arguments)


def test_a_snapshot_names_the_drafter_that_it_needs(tmp_path):
    model, path = tiny_model("llama"), tmp_path / "snapshot"
    context = drafted(model, tiny_model("qwen3"))
    context.feed(random_ids(60), lookahead=True)
    context.save(path)
    with pytest.raises(KVFlashError, match="needs a drafter"):
        Context.load(path, model)
    with pytest.raises(KVFlashError, match=r"another drafter, .*qwen3"):
        Context.load(path, model, drafter=model)
    assert Context.load(path, model, policy="scan").tokens == context.tokens


def test_a_drafter_that_cannot_cover_the_text_is_an_error_and_not_lru():
    drafter = copy.copy(tiny_model("qwen3"))
    drafter.max_ctx = 50
    context = drafted(tiny_model("llama"), drafter)
    context.feed(random_ids(50), lookahead=True)
    before = ledger(context)
    with pytest.raises(KVFlashError, match="reads at most 50 tokens, and this text is 51"):
        context.feed([1], lookahead=True)
    assert ledger(context) == before


def test_a_drafter_that_computes_nan_is_an_error_and_not_lru():
    drafter = copy.copy(tiny_model("llama"))
    drafter.embedding = drafter.embedding * np.nan
    with pytest.raises(KVFlashError, match="not finite"):
        drafted(tiny_model("llama"), drafter).feed(random_ids(50), lookahead=True)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_in_the_drafter_leaves_both_whole(failure):
    target, drafter, ids = tiny_model("llama"), tiny_model("qwen3_5"), random_ids(80)
    failing, batches = counting(drafter)
    forward = failing.forward

    def fail_once(*arguments):
        hidden = forward(*arguments)
        if len(batches) == 14:
            raise failure
        return hidden

    failing.forward = fail_once
    context, unharmed = drafted(target, failing), drafted(target, drafter)
    with pytest.raises(KVFlashError if failure is RuntimeError else failure):
        context.feed(ids, lookahead=True)
    assert_same_bits(context.feed(ids[len(context) :], lookahead=True), unharmed.feed(ids, lookahead=True))
    assert ledger(context) == ledger(unharmed)
