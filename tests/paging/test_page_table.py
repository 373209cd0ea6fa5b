"""The paging rules, on integers alone."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Rules
from scripts import Arbitrary, pins, pools

from refimpl import KVFlashError
from refimpl.conformance import check_pager
from refimpl.paging.page_table import Event, PageTable

NAN = math.nan


def small_table(length=0, blocks=6):
    table = PageTable(blocks, chunk=4, sinks=1, tail=2)
    table.append(length)
    return table


def leavers(table, count):
    return [event.chunk for event in table.append(count * table.chunk) if event.kind == "page_out"]


@settings(max_examples=300)
@given(pools(), st.lists(st.integers(1, 40) | pins | st.just("reselect"), max_size=25))
def test_the_table_follows_the_rules_and_its_events_tell_the_story(pool, actions):
    rules, holder = Rules(**pool, scoring=True), {}
    table = PageTable(rules.blocks, rules.chunk, rules.sinks, rules.tail, pool["placement_seed"])
    for action in actions:
        if isinstance(action, int):
            events = table.append(action)
            for _ in range(action):
                rules.write()
        elif action == "reselect":
            events = table.reselect(Arbitrary.at(table.length, table.chunks))
            assert [event.kind for event in events] == sorted((event.kind for event in events), reverse=True)
            rules.reselect()
        else:
            rules.pin(*action)
            try:
                events = table.pin(*action)
            except KVFlashError:
                events = []
        for kind, chunk, block in events:
            assert holder.pop(block) == chunk if kind == "page_out" else holder.setdefault(block, chunk) == chunk
        assert table.block_of == {chunk: block for block, chunk in holder.items()}
        assert (table.resident(), table.pinned) == (sorted(rules.resident), rules.pinned)


@pytest.mark.hypothesis
def test_the_table_passes_the_check_that_other_pagers_get():
    check_pager(PageTable)
    check_pager(lambda **pool: PageTable(**pool, placement_seed=5), examples=30)


def test_a_chunk_opens_with_its_first_token_and_the_oldest_unprotected_one_leaves():
    table = small_table(24)
    assert table.all_resident
    assert table.append(1) == [Event("page_out", 1, 1), Event("open", 6, 1)]
    assert table.slot(24) == 4


def test_nan_leaves_first_then_low_scores_then_the_unscored():
    table = small_table(36, blocks=8)
    table.reselect([0, NAN, -1, NAN, -5, -1, 0, 0, 0])
    assert table.resident() == [0, 2, 3, 4, 5, 6, 7, 8]  # of the two NaNs, the newer is kept
    assert leavers(table, 6) == [3, 4, 2, 5, 6, 7]


def test_scores_that_tie_only_in_16_bits_are_told_apart():
    table = small_table(40)
    table.reselect([0, 1 + 2e-6, 1 + 1e-6, 1, 1, 1, 1, 0, 0, 0])
    assert table.resident() == [0, 1, 2, 7, 8, 9]


def test_a_reselect_is_skipped_while_every_chunk_is_resident():
    table = small_table(24)
    assert table.reselect([0, 9, 1, 0, 0, 0]) == []
    assert leavers(table, 1) == [1]


def test_a_pin_recalls_a_written_chunk_and_holds_a_future_one():
    table = small_table(40, blocks=7)
    assert [event[:2] for event in table.pin(4, 8)] == [("page_out", 4), ("page_in", 1)]
    assert table.pin(44, 45) == []
    table.append(100)
    assert {1, 11} <= set(table.resident())


def test_a_pool_with_nothing_to_evict_is_refused_with_the_size_that_works():
    with pytest.raises(KVFlashError, match="at least 20"):
        small_table(blocks=4)
    table = small_table(40)
    with pytest.raises(KVFlashError, match="at least 28"):
        table.pin(4, 9)
    assert not table.pinned


def test_an_absent_position_has_no_slot():
    with pytest.raises(KVFlashError, match="not resident"):
        small_table(40).slot(4)


def test_a_placement_seed_changes_the_blocks():
    shuffled = PageTable(6, chunk=4, sinks=1, tail=2, placement_seed=1)
    shuffled.append(24)
    assert shuffled.block_of != small_table(24).block_of
