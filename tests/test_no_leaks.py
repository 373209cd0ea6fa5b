"""Every file that we write depends only on the tokens that it holds: not on a text that was taken back or reset."""

import pytest
from hypothesis import strategies as st
from scripts import EVENTFUL, Feed, Generate, feeds, generations, play, random_ids
from searching import guarantee

from refimpl import Context, PrefixCache, load_proposer

secrets = st.lists(feeds | generations, min_size=1, max_size=3)
HELPERS = ["scan", "qk", "drafter", "exact", "a proposer", "a proposer's trees"]


def context_with(helper, model, pool):
    if helper == "exact":
        return Context(model, proposer=load_proposer("pool", model), **pool)
    if "proposer" in helper:
        tree = 4 if "trees" in helper else None
        return Context(model, policy="lru", proposer=load_proposer(model, model), gate=None, tree=tree, **pool)
    return Context(model, policy=helper, drafter=model if helper == "drafter" else None, **pool)


def saved(context, folder):
    context.save(folder / "snapshot")
    return (folder / "snapshot").read_bytes()


@guarantee(50, least={"eviction": 0.5, "recall": 0.1}, helper=st.sampled_from(HELPERS), one=secrets, other=secrets)
def test_a_snapshot_does_not_depend_on_what_was_rewound(model, pool, script, witness, tmp_path, helper, one, other):
    length, after = script[0].count // (1 + script[0].seed % 2), script[1:2]
    files = []
    for secret in (one, other):
        context = witness.watching(context_with(helper, model, pool))
        context.feed(random_ids(length, seed=1000))
        mark = context.mark()
        play(context, secret)
        context.rewind(mark)
        play(context, after)
        files.append(saved(context, tmp_path))
    assert files[0] == files[1]


@pytest.mark.parametrize("helper", HELPERS[:3])
@pytest.mark.parametrize("count", [3, 8])
def test_a_snapshot_does_not_depend_on_a_question_that_was_interrupted(model, tmp_path, helper, count):
    def interrupt(length):
        raise KeyboardInterrupt

    files = []
    for seed in (1, 2):
        context = context_with(helper, model, EVENTFUL[0] | {"batch": 1})
        context.feed(random_ids(63))
        with pytest.raises(KeyboardInterrupt):
            context.feed([5, *random_ids(count - 1, seed)], lookahead=True, progress=interrupt)
        files.append(saved(context, tmp_path))
    assert files[0] == files[1]


def test_a_cache_entry_does_not_depend_on_the_text_before_a_reset(model, tmp_path):
    files = []
    for seed in (1, 2):
        context = Context(model, policy="scan", **EVENTFUL[0])
        play(context, [Feed(40 + 9 * seed, seed, lookahead=True), Generate(4)])
        context.reset()
        PrefixCache(folder := tmp_path / str(seed)).prefill(context, random_ids(21))
        files.append([saved(context, tmp_path), *(entry.read_bytes() for entry in folder.iterdir())])
    assert files[0] == files[1] and len(files[0]) == 2
