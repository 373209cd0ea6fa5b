"""Every file that we write depends only on the tokens that it holds: not on a text that was taken back or reset."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scripts import EVENTFUL, FORMATS, Feed, Generate, feeds, generations, play, pools, random_ids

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


def with_helper(helper):
    """A secret that is long enough to be paged out, scored, drafted from and guessed at, against a short one."""
    return example(EVENTFUL[0], helper, 41, [Feed(30, 5, True), Generate(9)], [Feed(2, 6)], [])


@given(pools(FORMATS), st.sampled_from(HELPERS), st.integers(1, 60), secrets, secrets, st.lists(feeds, max_size=1))
@with_helper("drafter")
@with_helper("a proposer")
def test_a_snapshot_does_not_depend_on_what_was_rewound(model, tmp_path, pool, helper, length, one, other, after):
    files = []
    for secret in (one, other):
        context = context_with(helper, model, pool)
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
