"""The guarantees of docs/design.md, for every family, format, policy and device."""

import itertools

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from oracles import Rules, dense_logits
from scripts import (
    NARROW_FORMATS,
    Arbitrary,
    Detour,
    Feed,
    Generate,
    Pin,
    Witness,
    assert_close,
    assert_same_bits,
    detours,
    every_policy,
    ledger,
    play,
    policies,
    random_ids,
    seeds,
    under,
)
from searching import guarantee
from tiny_checkpoints import on_cpu, suited_to, tiny_model
from unreliable import late_copies

from refimpl import Context, Policy, load_proposer
from refimpl.cache.footprint import footprint
from refimpl.decoding.sampling import Penalties, Sampler
from refimpl.decoding.speculation.proposers import pool_draft
from refimpl.paging import host_store, staging
from refimpl.policies import host_rows
from refimpl.policies.registry import make_policy


def mode(exact, policy, model):
    """In exact mode, "scan" stands for what a GPU does by default: the pool drafts, and follows the attention."""
    if exact and policy == "scan":
        return {"proposer": load_proposer("pool", model)}
    return under(policy, model) | {"exact": exact}


NO_REWINDS = {"rewind": 0}


@guarantee(40, least=NO_REWINDS, seed=seeds)
def test_round_trip(model, pool, witness, seed):
    """Each chunk's bytes are noted as it fills, and compared, in the pool, whenever it is there again."""
    context, noted = witness.watching(Context(model, policy=Arbitrary(), **pool | {"tau": 1})), {}
    pager, chunk_size = context.sequence.pager, pool["chunk"]
    while len(context) < pool["pool"] + 5 * chunk_size:
        play(context, [Feed(chunk_size, seed + len(context)), Generate(2)])
        for chunk, block in pager.table.block_of.items():
            if (chunk + 1) * chunk_size <= len(context):
                stored = model.device.download(pager.pool.memory[block]).tobytes()
                assert noted.setdefault(chunk, stored) == stored, f"chunk {chunk} changed"


@guarantee(
    500, least={"default sizes": 0.006}, policy=every_policy, seed=seeds, exact=st.sampled_from([False, False, True])
)
def test_relocation(model, pool, script, witness, policy, seed, exact):
    options, unshuffled = pool | mode(exact, policy, model), Witness()
    plain = unshuffled.watching(Context(model, **options | {"placement_seed": None}))
    tries = (Context(model, **options | {"placement_seed": seed + more}) for more in range(20))
    shuffled = next((context for context in tries if context.sequence.table.free[0] != 0), None)
    assert shuffled, "no seed changes the placement"
    witness.watching(shuffled)
    cache = shuffled.sequence.cache
    for each in [cache.pager.pool, *(ring.pool for ring in cache.rings), *(cache.streamer.halves if exact else [])]:
        each.memory.fill(0xFF)  # NaN in every format, in every slot that is not yet written
    assert_same_bits(play(shuffled, script), play(plain, script))
    assert ledger(shuffled) == ledger(plain)
    assert [move[:2] for move in witness.moves] == [move[:2] for move in unshuffled.moves]
    assert [move.block for move in witness.moves] != [move.block for move in unshuffled.moves]


@guarantee(60, least={"recall": 0, "rewind": 0}, policy=every_policy, exact=st.booleans())
def test_pooled_has_the_bits_of_full_until_the_first_eviction(model, pool, witness, policy, exact):
    size, options = pool["pool"], pool | under(policy, model) | {"exact": exact}
    script = [Feed(size // 2, 1, lookahead=True), Generate(min(size // 4, 9)), Feed(size + 9, 2)]
    pooled, full = (play(witness.watching(Context(model, **options | {"pool": n})), script) for n in (size, None))
    fits = size - size % (pool["batch"] * pool["chunk"]) if exact else size  # a streamed pass rounds all its rows
    assert_same_bits(pooled[:fits], full[:fits])
    assert exact or not np.array_equal(pooled[-1], full[-1])


def assert_near_the_dense_answer(logits, context, mask):
    """In a narrow format the oracle rounds its rows too, but a last bit can flip a code. So the median error counts."""
    kv, size = context.settings.kv, context.settings.pool
    expected = dense_logits(on_cpu(context.model), context.tokens, mask, kv)
    if kv == "f32":
        return assert_close(logits, expected)
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.isfinite(errors).all() and np.median(errors[size:]) < dict(NARROW_FORMATS)[kv]


MOSTLY_F32 = ["f32", "f32", "f32", "f16", "q8_0", "q4_0", "tq3_0"]  # whose bound is the tightest


@guarantee(250, MOSTLY_F32, scoring=st.sampled_from([True, True, True, False]), late=st.booleans())
def test_pooled_is_full_with_the_absent_chunks_masked(model, pool, script, witness, monkeypatch, scoring, late):
    with late_copies(model, monkeypatch, late):
        context, played = witness.watching(Context(model, policy=Arbitrary() if scoring else "lru", **pool)), []
        logits, rules = play(context, script, played), Rules(**pool, scoring=scoring).play(played)
    assert context.resident_chunks() == sorted(rules.resident) and not rules.mask()[-1].all()
    assert_near_the_dense_answer(logits, context, rules.mask())


def assert_sampled_from_these_logits(tokens, logits, played):
    """So a guess was kept only if the sampler chose it. Comparing with another run's tokens would trip on near ties."""
    position = 0
    for step in played:
        if isinstance(step, Generate):
            options = dict(step.options)
            sampler = Sampler(step.temperature, options.get("top_k"), options.get("top_p", 1.0), step.seed)
            names = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
            penalties = Penalties(*(options.get(name, default) for name, default in names.items()))
            for at in range(position, position + step.count):
                assert tokens[at] == sampler.choose(penalties.apply(logits[at - 1], tokens[:at]), at)
        position += step.count if isinstance(step, Feed | Generate) else 0


GUESSING = st.sampled_from(["the pool", "nobody", "the pool", "a model", "a model's trees"])


@guarantee(
    250,
    MOSTLY_F32,
    {"verified": 0.25},
    policy=st.just("attention") | every_policy,
    guessing=GUESSING,
    stop=st.integers(0, 6),
    late=st.booleans(),
)
def test_exact_is_the_full_cache(model, pool, script, witness, tmp_path, monkeypatch, policy, guessing, stop, late):
    """Through eviction, late copies, speculation, sampling, pins, rewinds and a snapshot."""
    monkeypatch.setattr(host_store, "SLAB_CHUNKS", 5)  # so that a streamed piece is gathered from several slabs
    monkeypatch.setattr(pool_draft, "LINK_SLOWDOWN", 10**6)  # so that drafting pays, however few chunks are absent
    with late_copies(model, monkeypatch, late):
        proposer = guessing != "nobody" and load_proposer("pool" if guessing == "the pool" else model, model)
        objects, played = under(policy, model) | {"proposer": proposer}, []
        tree = 4 if "trees" in guessing else None
        first = witness.watching(Context(model, exact=True, gate=None, tree=tree, **pool, **objects))
        before = play(first, script[:stop], played)
        first.save(tmp_path / "snapshot")
        context = witness.watching(Context.load(tmp_path / "snapshot", model, **objects))
        logits = np.concatenate([before, play(context, script[stop:], played)])
    witness.seen["verified"] = first.stats.rounds + context.stats.rounds

    assert len(context.resident_chunks()) < context.settings.chunks_in(len(context))
    assert_near_the_dense_answer(logits, context, np.ones((len(context),) * 2, bool))
    assert_sampled_from_these_logits(context.tokens, logits, played)


@pytest.mark.parametrize(("kv", "tolerance"), NARROW_FORMATS)
def test_narrow_formats_stay_near_the_masked_float64_answer(model, kv, tolerance):
    """On every checkpoint in every format, which draws cannot promise."""
    model = suited_to(kv, model)
    pool = {"pool": 24, "chunk": 4, "sinks": 1, "tail": 2, "tau": 3, "kv": kv}
    script = [Feed(60, 0, lookahead=True), Generate(10)]
    context = Context(model, policy=Arbitrary(), **pool)
    logits = play(context, script)
    expected = dense_logits(on_cpu(model), context.tokens, Rules(**pool, scoring=True).play(script).mask(), kv)
    assert 0 < np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < tolerance


class Meter:
    """Stands in for a device or its ops, and notes the largest array that goes into or comes out of a call."""

    def __init__(self, inner, names, sizes):
        self.inner, self.names, self.sizes = inner, names, sizes

    def __getattr__(self, name):
        if name == "ops":
            return Meter(self.inner.ops, None, self.sizes)
        if self.names is not None and name not in self.names:
            return getattr(self.inner, name)

        def measured(*arguments, **options):
            result = getattr(self.inner, name)(*arguments, **options)
            parts = [part for x in (*arguments, result) for part in (x if isinstance(x, tuple) else [x])]
            self.sizes[name] = max([self.sizes.get(name, 0), *(x.nbytes for x in parts if hasattr(x, "__dlpack__"))])
            return result

        return measured


@guarantee(30, policy=policies, more_chunks=st.integers(1, 12), exact=st.booleans())
def test_bound(model, pool, witness, monkeypatch, policy, more_chunks, exact):
    """Once the fixed buffers have been filled, a longer text allocates nothing new and handles no larger array."""
    pool = pool | {"tau": min(pool["tau"], 9), "max_ctx": 4096, "exact": exact, "proposer": False}
    with monkeypatch.context() as patch:
        sizes = {}
        patch.setattr(host_rows, "ROWS_AT_ONCE", 16)  # so that a short text fills these buffers too
        patch.setattr(staging, "GROUP_CHUNKS", 16)
        patch.setattr(model, "device", Meter(model.device, {"zeros", "upload"}, sizes))
        context = witness.watching(Context(model, policy=policy, **pool))
        cache, cost = context.sequence.cache, footprint(model.layout, context.settings)
        assert context.stats.pool_bytes == pool["pool"] * cost.per_token
        buffers = [*cache.fixed_buffers().values(), cache.recurrent.buffer]
        buffers += [each.memory for each in (cache.pager.pool, *cache.staging.halves)]
        buffers += [*(half.memory for half in cache.streamer.halves), *cache.meter.buffers] if exact else []
        assert cost.streaming <= 2 * context.stats.pool_bytes
        assert sum(buffer.nbytes for buffer in buffers) == context.stats.pool_bytes + cost.fixed

        sizes.clear()
        play(context, [Feed(36 * pool["chunk"], 0, lookahead=True), Generate(pool["tau"] + 2)])
        short = dict(sizes)
        play(context, [Feed(more_chunks * pool["chunk"], 1, lookahead=True), Generate(pool["tau"] + 2)])
        assert sizes == short and "attend" in sizes and "zeros" not in sizes
        assert context.stats.page_outs > more_chunks


class TieWatch(Policy):
    """A built-in policy, noting whether two scores were ever so near that rounding could swap them."""

    def __init__(self, policy):
        self.policy, self.near_tie = make_policy(policy), False

    def scores(self, evidence):
        scores = self.policy.scores(evidence)
        if scores is not None and not isinstance(self.policy.inner, Arbitrary):
            ranked = np.sort(scores[evidence.candidates])
            self.near_tie |= bool((np.diff(ranked) < 1e-4 * np.abs(ranked[1:])).any())
        return scores


@guarantee(50, ["f32"], policy=policies, sizes=st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_schedule(model, pool, script, witness, policy, sizes):
    """In `f32` alone, as a narrow format's rounding could change a reselect or a token."""
    watch, sizes = TieWatch(policy), itertools.cycle(sizes)
    whole, cut = Context(model, policy=watch, **pool), Context(model, policy=TieWatch(policy), **pool | {"batch": 1})
    witness.watching(cut)
    for step in script:
        if isinstance(step, Generate):  # these three start afresh at each call
            apart = ("presence_penalty", "frequency_penalty", "stop")
            step = step._replace(options=tuple(pair for pair in step.options if pair[0] not in apart))
        expected, rows = play(whole, [step]), []
        assume(not watch.near_tie)
        if isinstance(step, Feed):
            window = step.ids[-whole.settings.probed(step.lookahead) :] if step.lookahead else []
            body = step.ids[: step.count - len(window)]
            while body:
                size = next(sizes) * (1 + pool["chunk"] // 8)
                rows += list(cut.feed(body[:size], all_logits=True))
                body = body[size:]
            rows += list(cut.feed(window, lookahead=True, all_logits=True)) if window else []
        elif isinstance(step, Generate):
            while len(rows) < step.count:
                rows += list(play(cut, [step._replace(count=min(next(sizes), step.count - len(rows)))]))
        else:
            play(cut, [step])
        assert (cut.tokens, cut.resident_chunks()) == (whole.tokens, whole.resident_chunks())
        assert_close(np.reshape(rows, expected.shape), expected)


@guarantee(60, policy=every_policy, exact=st.booleans(), first=st.integers(1, 9), stop=st.integers(0, 9))
def test_resume(model, pool, script, witness, tmp_path, monkeypatch, policy, exact, first, stop):
    script = [Pin(5, 6), Feed(first, 3), *script]
    stop %= len(script)
    with late_copies(model, monkeypatch):
        unbroken, saved = (Context(model, **mode(exact, policy, model), **pool) for _ in range(2))
        play(witness.watching(unbroken), script[:stop])
        play(saved, script[:stop])
        saved.save(tmp_path / "snapshot")
        given = under(policy, model) | ({"policy": None} if isinstance(policy, str) else {})
        loaded = Context.load(tmp_path / "snapshot", model, **given)

        assert ledger(loaded) == ledger(unbroken)
        if len(unbroken):
            assert_same_bits(loaded.logits, unbroken.logits)
        assert_same_bits(play(loaded, script[stop:]), play(unbroken, script[stop:]))
        assert ledger(loaded) == ledger(unbroken)


@guarantee(40, policy=every_policy, exact=st.booleans(), detour=detours, parked=st.booleans())
def test_a_rewind_leaves_no_trace(model, pool, script, witness, policy, exact, detour, parked):
    """However far it goes: past the window, past the tail, and past reselects. Nor does setting the text aside."""
    prompt, rest = script[0]._replace(lookahead=False), [Feed(7, 1, lookahead=True), *script[1:]]
    direct, returned = (Context(model, **mode(exact, policy, model), **pool) for _ in range(2))
    play(direct, [prompt])
    play(witness.watching(returned), [prompt])
    mark, far = returned.mark(), [Feed(pool["pool"] + 9, 9, lookahead=True), *detour.steps]
    if parked:
        play(returned, far)
        text = returned.park()
        play(returned, far)
        returned.reset()
        returned.resume(text.up_to(mark), [])
    else:
        play(returned, [Detour(far)])
    assert ledger(returned) == ledger(direct)
    assert_same_bits(play(returned, rest), play(direct, rest))


@guarantee(20, policy=every_policy, exact=st.booleans())
def test_a_reset_context_is_a_new_one(model, pool, script, witness, policy, exact):
    used, new = (Context(model, **mode(exact, policy, model), **pool) for _ in range(2))
    play(used, [Pin(9, 10), Feed(pool["pool"] + 30, 5, lookahead=True), Generate(3)])
    assert used.stats.page_outs
    used.reset()
    assert_same_bits(play(used, script), play(witness.watching(new), script))
    assert (used.stats.page_outs, used.stats.host_bytes) == (new.stats.page_outs, new.stats.host_bytes)


@pytest.mark.parametrize(("chunk", "batch"), [(4, 1), (16, 1), (64, 1), (4, 20)])
def test_batches_shorter_and_longer_than_the_window_match_one_pass(model, chunk, batch):
    ids = random_ids(150)
    logits = Context(model, None, kv="f32", chunk=chunk, max_ctx=150, batch=batch).feed(ids, all_logits=True)
    assert_close(logits, dense_logits(on_cpu(model), ids, np.ones((150, 150), bool)))


@pytest.mark.parametrize("length", [40, 41, 43])
def test_a_probe_overwrites_no_row_of_a_sliding_window(device, length):
    model, pool = tiny_model("laguna", device), {"pool": 32, "chunk": 4, "sinks": 1, "tail": 4, "tau": 9, "kv": "f32"}
    context, script = Context(model, policy=Arbitrary(), **pool), [Feed(length + 16, 0, lookahead=True)]
    logits = play(context, script)
    assert_close(logits, dense_logits(on_cpu(model), context.tokens, Rules(**pool, scoring=True).play(script).mask()))
