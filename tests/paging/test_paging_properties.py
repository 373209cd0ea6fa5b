"""Properties of each part of the pager, with no model: what the guarantees cannot see, such as refusals and costs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripts import pools, seeds
from unreliable import Unreliable

from refimpl import KVFlashError
from refimpl.cache_spec import Heads
from refimpl.device import CpuDevice
from refimpl.paging import host_store, staging, streaming
from refimpl.paging.host_store import HostStore
from refimpl.paging.page_table import PageTable
from refimpl.paging.pager import Pager
from refimpl.paging.pager_state import chunk_bytes, pager_state, restore_pager
from refimpl.paging.settings import WIDEST_BATCH, Settings
from refimpl.paging.wide_batch import WideBatch
from refimpl.support.memory import format_bytes

HEADS, LAYERS = Heads(2, 1, 32, 1.0), 2
LEAST = {"max_ctx": 1, "chunk": 1, "sinks": 0, "tail": 1, "tau": 1, "batch": 1, "placement_seed": 0}
many = settings(max_examples=60)


def filled(pool, chunks, device=None):
    """A pager in which every byte of chunk `c` is c + 1."""
    pager = Pager(device or CpuDevice(), LAYERS, HEADS, Settings(**pool))
    for chunk in range(chunks):
        pager.append(pool["chunk"])
        pager.pool.memory[pager.table.block_of[chunk]] = chunk + 1
    return pager


@settings(max_examples=200)
@given(pools(), st.sampled_from(list(LEAST)), st.integers(-2, 1))
def test_a_setting_is_refused_by_name_just_below_its_least(pool, name, offset):
    changed = pool | {"pool": None, name: LEAST[name] + offset}
    if offset < 0:
        with pytest.raises(KVFlashError, match=f"^{name} must be a whole number of at least {LEAST[name]},"):
            Settings(**changed)
    else:
        assert type(getattr(Settings(**changed | {name: np.int64(changed[name])}), name)) is int


@many
@given(st.integers(1, 3), st.integers(-1, 1), st.integers(-1, 99), st.sampled_from([0, 1, None, "yes"]))
def test_the_other_settings_are_refused_just_beyond_their_limits(batch, offset, lookahead, exact):
    options = {"pool": None, "max_ctx": 99, "kv": "f32", "batch": batch, "chunk": WIDEST_BATCH // batch + offset}
    if batch > 1 and offset > 0:
        with pytest.raises(KVFlashError, match=f"^batch must be at most {WIDEST_BATCH:,}"):
            Settings(**options)
    elif lookahead < 0:
        with pytest.raises(KVFlashError, match=r"^lookahead, if not True or False, must"):
            Settings(**options).probed(lookahead)
    else:
        assert Settings(**options).probed(lookahead) == min(lookahead, Settings(**options).max_lookahead)
    with pytest.raises(KVFlashError, match=r"^exact must be True or False"):
        Settings(pool=None, max_ctx=99, kv="f32", exact=exact)


@many
@given(st.integers(1, 5), st.integers(0, 20), st.integers(1, 6), st.integers(0, 20), st.integers(1, 9))
def test_chunks_open_and_are_unpinned_by_the_positions_in_them(size, length, count, start, span):
    table = PageTable(99, size, 1, 1)
    table.append(length)
    table.pin(0, 30)
    table.unpin(start, start + span)
    assert table.pinned == {p // size for p in range(30)} - {p // size for p in range(start, start + span)}
    assert table.opens_chunk(count) == any(p % size == 0 for p in range(length, length + count))


@many
@given(pools(), st.integers(0, 20), st.integers(1, 8))
def test_an_abandoned_wide_batch_leaves_the_table_as_it_was(pool, chunks, width):
    pager = filled(pool | {"batch": 1 + width}, chunks)
    table, shown = pager.table, pager.resident.table.blocks.tolist()
    batch = WideBatch(pager, width * pool["chunk"])
    batch.begin()
    batch.abandon()
    assert pager.table is table and pager.resident.table.blocks.tolist() == shown


@many
@given(pools(), st.integers(0, 9), st.integers(0, 63))
def test_a_wide_batch_pages_out_the_chunk_that_it_began_in_only_once_that_is_written(pool, chunks, rows):
    width = 2 * pool["pool"] // pool["chunk"]
    pager = filled(pool | {"batch": width + 1}, chunks + pool["sinks"])
    began_in = pager.table.chunks
    pager.append(rows % pool["chunk"])
    batch = WideBatch(pager, width * pool["chunk"])
    batch.begin()
    pager.pool.memory[batch.block_of[began_in]] = 200
    batch.finish()
    assert began_in not in pager.table.block_of and (pager.host[began_in] == 200).all()


@many
@given(pools(), st.data())
def test_blanking_zeroes_the_slots_named_and_no_others(pool, data):
    pool = filled(pool, 0).pool
    slots = np.random.default_rng(data.draw(seeds)).random(pool.keys[0].codes[:, 0, :, 0].shape) < 0.5
    pool.memory[:] = 0xFF
    pool.blank(pool.memory, slots.ravel())
    for rows in [*pool.keys, *pool.values]:
        for part in (rows.codes, rows.scales):
            assert (part.copy().view(np.uint8) == np.where(slots, 0, 0xFF)[:, None, :, None]).all()


@many
@given(pools(), st.integers(-3, 3), st.integers(0, 3))
def test_a_pool_works_if_it_has_whole_blocks_and_one_to_evict(pool, slots, pinned):
    chunk, protected = pool["chunk"], pool["sinks"] + pool["tail"] + 1
    size = (protected + 1) * chunk + slots
    if slots < 0 or slots % chunk:
        with pytest.raises(
            KVFlashError, match=f"at least {size - slots}$|at least 0|multiple of the chunk size, {chunk}"
        ):
            Settings(**pool | {"pool": size})
    else:
        assert Settings(**pool | {"pool": size}).blocks * chunk == size
    table = PageTable(protected + 1, chunk, pool["sinks"], pool["tail"])
    if pinned:
        words = f"^a pool of {size - slots} slots .* chunk, {pinned} pinned and .* {size - slots + pinned * chunk}$"
        with pytest.raises(KVFlashError, match=words):
            table.pin(0, pinned * chunk)
    with pytest.raises(KVFlashError, match="newest chunk and one to evict"):
        PageTable(protected, chunk, pool["sinks"], pool["tail"])


@many
@given(pools(), st.integers(1, 40), st.integers(0, 3))
def test_slots_and_the_printed_table_agree_with_the_blocks(pool, chunks, free):
    size, table = pool["chunk"], filled(pool | {"batch": 1 + free}, chunks).table
    printed = repr(table).partition("[")[2].removesuffix("]>").split()
    assert len(printed) == table.blocks + (1 + free) * bool(free) and f"{table.length} positions" in repr(table)
    assert {int(chunk): block for block, chunk in enumerate(printed) if chunk != "-"} == table.block_of
    for position in range(0, table.length, 1 + size // 3):
        if position // size in table.block_of:
            assert divmod(table.slot(position), size) == (table.block_of[position // size], position % size)
        else:
            with pytest.raises(KVFlashError, match=f"chunk {position // size} is not resident"):
                table.slot(position)
    with pytest.raises(KVFlashError, match=f"each of {chunks} chunks"):
        table.reselect([0.0] * (chunks + 1))


@many
@given(st.integers(1, 9), st.integers(1, 30), st.integers(0, 30), st.data())
def test_the_host_store_takes_whole_slabs_and_joins_neighbours(monkeypatch, block_bytes, slab_bytes, chunks, data):
    monkeypatch.setattr(host_store, "SLAB_BYTES", slab_bytes)
    monkeypatch.setattr(host_store, "SLAB_CHUNKS", 4)
    store, per_slab = HostStore(CpuDevice(), block_bytes), min(max(slab_bytes // block_bytes, 1), 4)
    store.reserve(chunks)
    assert store.reserved_bytes == -(-chunks // per_slab) * per_slab * block_bytes
    with monkeypatch.context() as patch:  # only the bytes still missing must be free
        more, missing = store.reserved_bytes // block_bytes + 3, 3 * block_bytes
        patch.setattr(host_store, "available_host_memory", lambda: missing - 1)
        with pytest.raises(KVFlashError, match="of memory is free"):
            store.reserve(more)
        patch.setattr(host_store, "available_host_memory", lambda: missing)
        store.reserve(more)
    for chunk in range(chunks):
        store[chunk][:] = chunk
    wanted = sorted(data.draw(st.sets(st.integers(0, chunks - 1)))) if chunks else []
    runs = [run[:, 0].tolist() for run in store.copy(chunks).runs(wanted)]
    assert [chunk for run in runs for chunk in run] == wanted
    assert [run[0] for run in runs] == [c for c in wanted if c - 1 not in wanted or c % per_slab == 0]


@many
@given(pools(), st.booleans(), st.integers(0, 20), st.integers(0, 300), st.integers(-1, 1))
def test_a_text_is_refused_just_when_the_host_lacks_its_bytes(monkeypatch, pool, full, held, more, slack):
    with monkeypatch.context() as patch:
        patch.setattr(host_store, "SLAB_CHUNKS", 1)
        pool = pool | {"max_ctx": 400 * pool["chunk"]} | ({"pool": None} if full else {})
        pager, chunks = filled(pool, held), held + more
        size, stored = pager.pool.block_bytes, max(pager.host.held, default=-1) + 1
        missing = more if full else chunks - stored if chunks > pager.table.blocks else 0
        patch.setattr(host_store, "available_host_memory", lambda: missing * size + slack)
        if not missing or slack >= 0:
            return pager.check_room(chunks * pool["chunk"])
        words = f"need {format_bytes(chunks * size)} on the host and only {format_bytes(missing * size - 1)} .* format$"
        with pytest.raises(KVFlashError, match=words):
            pager.check_room(chunks * pool["chunk"])
        patch.setattr(host_store, "available_host_memory", lambda: 0)
        with pytest.raises(KVFlashError, match="on the host"):  # and so is one that grows to that
            pager.append((more + pager.table.blocks * (not full)) * pool["chunk"])
        assert pager.table.chunks == held


@many
@given(pools(), st.integers(0, 20), st.lists(seeds, max_size=3))
def test_a_chunk_goes_to_the_host_once_and_comes_back_whole(pool, more, rounds):
    pager = filled(pool, pool["pool"] // pool["chunk"] + more, device := Unreliable(CpuDevice()))
    for seed in rounds:
        pager.reselect(np.random.default_rng(seed).random(pager.table.chunks).tolist(), lookahead=False)
    assert device.outs == len(pager.host.held) == pager.host.nbytes // pager.pool.block_bytes >= more
    assert all((chunk_bytes(pager, chunk) == chunk + 1).all() for chunk in range(pager.table.chunks))
    assert len(pager.host._slabs) == bool(more)


@many
@given(pools(), st.integers(1, 40), st.integers(0, 9), st.data())
def test_a_policy_is_shown_any_chunks_keys_in_full_groups(monkeypatch, pool, chunks, fitting, data):
    pager = filled(pool, chunks, Unreliable(CpuDevice()))
    monkeypatch.setattr(staging, "GROUP_CHUNKS", 7)
    for name, applies in [("NARROW_COPY_BYTES", pool["batch"] == 1), ("GROUP_BYTES", pool["batch"] > 1)]:
        monkeypatch.setattr(staging, name, fitting * pager.pool.key_bytes + 1 if applies else 1 << 30)
    wanted, size, shown = sorted(data.draw(st.sets(st.integers(0, chunks - 1)))), min(max(fitting, 1), 7), []
    for group, starts, keys in staging.Staging(pager, HEADS).keys_of(wanted):
        assert starts.dtype == np.int32 and (starts // pool["chunk"]).tolist() == group and keys.format == pool["kv"]
        assert [set(codes.view(np.uint8).ravel()) for codes in keys.codes] == [{chunk + 1} for chunk in group]
        shown.append(group)
    assert shown == [wanted[first : first + size] for first in range(0, len(wanted), size)]


class Recording(Unreliable):
    """Notes how many copies had not landed at each attention, and how many were made in all."""

    def __init__(self):
        super().__init__(CpuDevice())
        self.ops, self.seen, self.gathers = self, [], 0

    def gatherer(self, runs):
        gather = super().gatherer(runs)
        return lambda *arguments: (gather(*arguments), setattr(self, "gathers", self.gathers + 1))

    def attend_more(self, so_far, q, keys, values, table, *_):
        assert table.blocks.dtype == table.starts.dtype == np.int32 and self.queue, "the next piece is not on its way"
        assert table.starts.tolist() == [block * keys.codes.shape[2] for block in table.blocks]
        self.seen.append([int(keys.codes[block].view(np.uint8).flat[0]) - 1 for block in table.blocks])


@many
@given(pools(), st.integers(1, 25), st.integers(0, 30), st.integers(1, 3))
def test_streaming_sends_each_piece_once_and_ahead_of_its_use(monkeypatch, pool, absent, fitting, passes):
    blocks = pool["pool"] // pool["chunk"]
    pager = filled(pool, blocks + absent, device := Recording())
    for name, applies in [("NARROW_COPY_BYTES", pool["batch"] == 1), ("PIECE_BYTES", pool["batch"] > 1)]:
        monkeypatch.setattr(streaming, name, fitting * pager.pool.block_bytes // LAYERS + 1 if applies else 1 << 30)
    order, size = [0, 1, 0], max(min(fitting, LAYERS * blocks), 1)
    streamer, q = streaming.Streamer(pager, HEADS, order, lambda *_: None), np.zeros((1, 2, 32), np.float32)
    for turn in [0, 1, 2] * passes:
        streamer.attend(turn, q, np.int32([pager.table.length]))
    gone = sorted(pager.host.held)
    pieces = [gone[first : first + size] for first in range(0, absent, size)] * 3 * passes
    assert device.seen == pieces and device.gathers == (len(pieces) + 1) * (2 if "q" in pool["kv"] else 1)


DAMAGE = {
    "a protected chunk is absent": lambda s, last: {"resident": s["resident"][:-1]},
    "another takes its place": lambda s, last: {"resident": np.append(s["resident"][:-1], s["absent"][:1])},
    "a chunk beyond the text": lambda s, last: {"resident": np.append(s["resident"], last + 1)},
    "one too many": lambda s, last: {"resident": np.append(s["resident"], s["absent"][:1])},
    "a negative pin": lambda s, last: {"pinned": [-1]},
    "too many pins": lambda s, last: {"pinned": np.arange(20) + last},
    "a score beyond the text": lambda s, last: {"scored": [last + 1], "scores": np.zeros(1)},
    "a score too many": lambda s, last: {"scores": np.zeros(len(s["scores"]) + 1)},
    "another type": lambda s, last: {"scores": s["scores"].astype(np.float32)},
    "a chunk too few": lambda s, last: {"chunks": type(s["chunks"])(last, s["chunks"].row_bytes, None)},
}


@pytest.mark.parametrize("damage", [None, *DAMAGE])
@settings(max_examples=15)
@given(pools(), st.integers(1, 9), st.booleans())
def test_a_saved_pager_comes_back_whole_or_is_refused(damage, pool, more, pin):
    pool = pool | {"pool": pool["pool"] + pool["chunk"]}
    pager = filled(pool, pool["pool"] // pool["chunk"] + more)
    pager.pin(0, int(pin))
    pager.reselect(list(range(pager.table.chunks, 0, -1)), lookahead=False)
    table, state, empty = pager.table, pager_state(pager), filled(pool, 0)
    if damage:
        absent = sorted(set(range(table.chunks)) - table.block_of.keys())
        spoiled = DAMAGE[damage](state | {"absent": absent}, table.newest)
        state |= {k: v if k in ("scores", "chunks") else np.int32(v) for k, v in spoiled.items()}
        with pytest.raises(KVFlashError, match=r"^(its|it|a pool) [a-z0-9]"):
            restore_pager(empty, state, table.length)
        assert not empty.table.length and not empty.host.held
    else:
        restore_pager(empty, state, table.length)
        assert (empty.table.resident(), empty.table.pinned, empty.table.scores) == (
            table.resident(),
            table.pinned,
            table.scores,
        )
        assert all((chunk_bytes(empty, chunk) == chunk + 1).all() for chunk in range(table.chunks))
