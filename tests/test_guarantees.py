"""The guarantees of docs/design.md, for every family, format, policy and device."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from oracles import Rules, dense_logits
from scripts import (
    EVENTFUL,
    EVERY_FORMAT,
    NARROW_FORMATS,
    Arbitrary,
    Feed,
    Generate,
    Pin,
    Unpin,
    Witness,
    assert_close,
    assert_same_bits,
    ledger,
    play,
    policies,
    pools,
    pools_and_scripts,
    random_ids,
    seeds,
    steps,
)
from tiny_checkpoints import on_cpu, suited_to, tiny_model

from refimpl import Context, Policy
from refimpl.cache.footprint import footprint
from refimpl.paging import staging
from refimpl.policies import host_rows
from refimpl.policies.registry import make_policy


def in_every_format(test):
    """The formats share the profile's examples between them."""
    return pytest.mark.parametrize("kv", EVERY_FORMAT)(settings(max_examples=settings().max_examples // 4 + 1)(test))


@in_every_format
@given(pools(), seeds)
def test_round_trip(model, kv, pool, seed):
    """Each chunk's bytes are noted as it fills, and compared, in the pool, whenever it is there again."""
    model = suited_to(kv, model)
    context, noted = Context(model, policy=Arbitrary(), **pool | {"tau": 1, "kv": kv}), {}
    pager = context.sequence.pager
    context.feed([seed % model.vocab_size])
    for _ in context.generate(pool["pool"] + 5 * pool["chunk"], temperature=1.0, seed=seed, stop=[]):
        for chunk, block in pager.table.block_of.items():
            if (chunk + 1) * pool["chunk"] <= len(context):
                stored = model.device.download(pager.pool.memory[block]).tobytes()
                assert noted.setdefault(chunk, stored) == stored, f"chunk {chunk} changed"
    assert context.stats.page_ins > 0


@in_every_format
@given(pools_and_scripts(), policies, seeds)
@example(EVENTFUL, "scan", 0)
def test_relocation(model, kv, witness, case, policy, seed):
    model = suited_to(kv, model)
    pool, script, unshuffled = case[0] | {"kv": kv}, case[1], Witness()
    plain = unshuffled.watching(Context(model, policy=policy, **pool | {"placement_seed": None}))
    tries = (Context(model, policy=policy, **pool | {"placement_seed": seed + more}) for more in range(20))
    shuffled = next((context for context in tries if context.sequence.table.free[0] != 0), None)
    assert shuffled, "no seed changes the placement"
    witness.watching(shuffled)
    shuffled.sequence.pager.pool.memory.fill(0xFF)  # NaN in every format, in every slot that is not yet written
    for ring in shuffled.sequence.cache.rings:
        ring.pool.memory.fill(0xFF)
    assert_same_bits(play(shuffled, script), play(plain, script))
    assert ledger(shuffled) == ledger(plain)
    assert [move[:2] for move in witness.moves] == [move[:2] for move in unshuffled.moves]
    assert [move.block for move in witness.moves] != [move.block for move in unshuffled.moves]


@in_every_format
@given(pools_and_scripts(), policies)
def test_pooled_has_the_bits_of_full_until_the_first_eviction(model, kv, case, policy):
    model = suited_to(kv, model)
    pool, script = case[0] | {"kv": kv}, case[1]
    script = [Feed(pool["pool"] // 2, 1, lookahead=True), Generate(pool["pool"] // 4), *script[1:], Feed(99, 2)]
    pooled, full = (play(Context(model, policy=policy, **pool | {"pool": n}), script) for n in (pool["pool"], None))
    assert_same_bits(pooled[: pool["pool"]], full[: pool["pool"]])
    assert not np.array_equal(pooled[-1], full[-1])


@given(pools_and_scripts(kv=["f32"]), st.booleans())
@example(EVENTFUL, True)
def test_pooled_is_full_with_the_absent_chunks_masked(model, witness, case, scoring):
    pool, script = case
    context = witness.watching(Context(model, policy=Arbitrary() if scoring else "lru", **pool))
    logits, rules = play(context, script), Rules(**pool, scoring=scoring).play(script)
    assert context.resident_chunks() == sorted(rules.resident) and not rules.mask()[-1].all()
    assert_close(logits, dense_logits(on_cpu(model), context.tokens, rules.mask()))


@pytest.mark.parametrize(("kv", "tolerance"), NARROW_FORMATS)
def test_narrow_formats_stay_near_the_masked_float64_answer(model, kv, tolerance):
    """The oracle rounds its rows too, but a last bit can flip a code. The bound is on the median relative error."""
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


@in_every_format
@given(pools(), policies, st.integers(1, 12))
def test_bound(model, kv, monkeypatch, pool, policy, more_chunks):
    """Once the fixed buffers have been filled, a longer text allocates nothing new and handles no larger array."""
    model = suited_to(kv, model)
    with monkeypatch.context() as patch:
        sizes = {}
        patch.setattr(host_rows, "ROWS_AT_ONCE", 16)  # so that a short text fills these buffers too
        patch.setattr(staging, "GROUP_CHUNKS", 16)
        patch.setattr(model, "device", Meter(model.device, {"zeros", "upload"}, sizes))
        context = Context(model, policy=policy, **pool | {"kv": kv})
        cache, cost = context.sequence.cache, footprint(model.layout, context.settings)
        assert context.stats.pool_bytes == pool["pool"] * cost.per_token
        buffers = [*cache.fixed_buffers().values(), cache.recurrent.buffer]
        buffers += [each.memory for each in (cache.pager.pool, *cache.staging.halves)]
        assert sum(buffer.nbytes for buffer in buffers) == context.stats.pool_bytes + cost.fixed

        sizes.clear()
        play(context, [Feed(26 * pool["chunk"], 0, lookahead=True), Generate(pool["tau"] + 2)])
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


@given(pools_and_scripts(kv=["f32"]), policies, st.lists(st.integers(1, 7), min_size=1, max_size=5))
@example(EVENTFUL, Arbitrary(), [3, 1])
def test_schedule(model, witness, case, policy, sizes):
    pool, script = case
    watch, sizes = TieWatch(policy), itertools.cycle(sizes)
    whole, cut = Context(model, policy=watch, **pool), Context(model, policy=TieWatch(policy), **pool | {"batch": 1})
    witness.watching(cut)
    for step in script:
        expected, rows = play(whole, [step]), []
        assume(not watch.near_tie)
        if isinstance(step, Feed):
            window = step.ids[-whole.settings.max_lookahead :] if step.lookahead else []
            body = step.ids[: step.count - len(window)]
            while body:
                size = next(sizes)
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


@in_every_format
@given(pools_and_scripts(), policies, st.booleans(), st.integers(1, 9), st.integers(0, 7))
@example(EVENTFUL, "scan", False, 3, 5)
def test_resume(model, kv, witness, tmp_path, case, policy, full_cache, first, stop):
    model = suited_to(kv, model)
    pool, script = case[0] | {"kv": kv}, [Pin(5, 6), Feed(first, 3), *case[1]]
    stop %= len(script)
    pool |= {"pool": None} if full_cache and stop % 2 else {}
    unbroken, saved = (Context(model, policy=policy, **pool) for _ in range(2))
    play(unbroken, script[:stop])
    play(saved, script[:stop])
    saved.save(tmp_path / "snapshot")
    loaded = Context.load(tmp_path / "snapshot", model, policy=None if isinstance(policy, str) else policy)

    assert ledger(witness.watching(loaded)) == ledger(unbroken)
    if len(unbroken):
        assert_same_bits(loaded.logits, unbroken.logits)
    assert_same_bits(play(loaded, script[stop:]), play(unbroken, script[stop:]))
    assert ledger(loaded) == ledger(unbroken)


@given(pools_and_scripts(), policies, steps)
@example(EVENTFUL, "scan", [Generate(7)])
def test_a_rewind_leaves_no_trace(model, witness, case, policy, detour):
    """However far it goes: past the window, past the tail, and past reselects."""
    pool, (prompt, *script) = case
    prompt, next_prompt = prompt._replace(lookahead=False), Feed(7, 1, lookahead=True)
    direct, returned = (Context(model, policy=policy, **pool) for _ in range(2))
    play(direct, [prompt])
    play(returned, [prompt])
    mark = witness.watching(returned).mark()
    play(returned, [Feed(50, 9, lookahead=True), *(step for step in detour if not isinstance(step, Pin | Unpin))])
    assert returned.resident_chunks() != direct.resident_chunks()
    returned.rewind(mark)
    assert ledger(returned) == ledger(direct)
    assert_same_bits(play(returned, [next_prompt, *script]), play(direct, [next_prompt, *script]))


@given(pools_and_scripts(), policies)
def test_a_reset_context_is_a_new_one(model, case, policy):
    pool, script = case
    used = Context(model, policy=policy, **pool)
    play(used, [Pin(9, 10), Feed(70, 5, lookahead=True), Generate(3)])
    assert used.stats.page_outs
    used.reset()
    assert_same_bits(play(used, script), play(Context(model, policy=policy, **pool), script))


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
