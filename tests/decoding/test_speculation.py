"""Speculation changes neither the tokens nor what is resident, whatever is guessed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripts import (
    VOCAB,
    Arbitrary,
    Detour,
    Feed,
    Generate,
    assert_close,
    assert_same_bits,
    ledger,
    play,
    pools_and_scripts,
    random_ids,
    seeds,
)
from tiny_checkpoints import FIXTURES, suited_to, tiny_model

from refimpl import Context, KVFlashError, load_model, load_proposer
from refimpl.cache.recent import Taps
from refimpl.decoding.sampling import Sampler
from refimpl.decoding.speculation.ddtree import build_tree
from refimpl.decoding.speculation.token_tree import TokenTree

SMALL = {
    "pool": 48,
    "chunk": 8,
    "sinks": 1,
    "tail": 2,
    "tau": 13,
    "max_ctx": 256,
    "kv": "f32",
    "placement_seed": 3,
    "exact": False,
}


class Cheat:
    """Knows the text to come, and gets each token right with some chance. In a tree the truth may rank lower."""

    taps = Taps(layers=(1, 0), width=0, positions=6)

    def __init__(self, future, accuracy=1.0, model=None):
        self.future, self.accuracy = future, accuracy
        self.taps = model and self.taps._replace(width=model.width)

    def probabilities(self, context, seed, n):
        rng, truth = np.random.default_rng(len(context)), self.future[len(context) + 1 :][:n]
        rows = np.zeros((len(truth), VOCAB))
        for row, token in zip(rows, truth, strict=True):
            rivals = (token + np.arange(1, 9)) % VOCAB
            row[rivals] = [0.3, 0.1, *[0.01] * 6]
            row[token] = 0.5 if rng.random() < self.accuracy else 0.25 * bool(self.accuracy)
        return rows

    def propose(self, context, seed, n):
        return self.probabilities(context, seed, n).argmax(axis=1)


class Swerve(Cheat):
    """Its first choice is wrong, so in a tree the accepted path is not the first nodes."""

    def probabilities(self, context, seed, n):
        rows = super().probabilities(context, seed, n) ** 4
        for row in rows[:1]:
            row[np.argsort(row)[-2:]] = 0.6, 0.4
        return rows / rows.sum(axis=1, keepdims=True)


def plain_run(model, script, **settings):
    context = Context(model, **SMALL | settings)
    return context, play(context, script)


@pytest.mark.slow
@given(pools_and_scripts(kv=["f32"]), st.sampled_from([0.6, 1.0, 0.0]), st.sampled_from([7, None]), seeds)
def test_schedule_holds_for_any_proposer(model, case, accuracy, tree, seed):
    pool, script = case
    script = [*script, Generate(20, seed % 2 * 0.8, seed), Feed(5, seed, lookahead=True)]  # the next turn, too
    options = pool | {"policy": Arbitrary(), "tau": pool["tau"] + 2}
    plain = Context(model, **options, proposer=Cheat([], model=model))
    expected, ledgers = [], []
    for step in script:
        expected.append(play(plain, [step]))
        ledgers.append(ledger(plain))

    context = Context(model, **options, proposer=Cheat(plain.tokens, accuracy, model), gate=None, tree=tree)
    for step, logits, wanted in zip(script, expected, ledgers, strict=True):
        assert_close(play(context, [step]), logits)
        assert ledger(context) == wanted
    for read in (lambda c: c.sequence.latest_features(), lambda c: c.sequence.latest_queries(6)):
        assert_close(*(model.device.download(read(each)) for each in (context, plain)), tolerance=1e-3)
    stats = context.stats
    assert (stats.page_outs, stats.page_ins) == (plain.stats.page_outs, plain.stats.page_ins)
    # Guesses stop short of the next chunk, and the cheat does not know the text of a detour.
    if pool["chunk"] > 1 and not any(isinstance(step, Detour) for step in script):
        assert stats.rounds > 0 and (accuracy < 1 or stats.accepted > 0) and (accuracy > 0 or stats.accepted == 0)


@pytest.mark.parametrize("exact", [False, True])
def test_a_tree_rotates_its_rows_as_plain_decoding_does(hybrid, exact):
    """In tq3_0, where both keys and values are rotated. The bound is that of Pooled-is-full."""
    model, script = suited_to("tq3_0", hybrid), [Feed(60, 0), Generate(12)]
    options = {"kv": "tq3_0", "policy": Arbitrary(), "exact": exact}
    plain, expected = plain_run(model, script, **options, proposer=False)
    context = Context(model, **SMALL | options, proposer=Cheat(plain.tokens), gate=None, tree=7)
    errors = np.linalg.norm(play(context, script) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert context.stats.accepted > 6 and np.median(errors[60:]) < 0.05


@pytest.mark.slow
@given(pools_and_scripts(), st.sampled_from([7, None]), seeds)
def test_relocation_and_resume_keep_the_bits_with_a_proposer(model, tmp_path, case, tree, seed):
    pool, script = case
    script, options = [*script, Generate(12)], pool | {"policy": "scan", "tau": 6, "tree": tree, "gate": None}
    proposer = Cheat(plain_run(model, script, **options | {"tree": None})[0].tokens, 0.7)
    unbroken = Context(model, **options, proposer=proposer)
    expected = play(unbroken, script)

    moved = Context(model, **options | {"placement_seed": seed}, proposer=proposer)
    moved.sequence.pager.pool.memory.fill(0xFF)
    before = play(moved, script[:-1])
    moved.save(tmp_path / "snapshot")
    loaded = Context.load(tmp_path / "snapshot", model, proposer=proposer)
    assert_same_bits(np.concatenate([before, play(loaded, script[-1:])]), expected)


@pytest.mark.parametrize("policy", ["scan", "qk"])
@pytest.mark.parametrize("tree", [None, 9])
def test_accepted_tokens_reach_the_policy(hybrid, policy, tree):
    script = [Feed(90, 0, lookahead=True), Generate(45)]
    plain, expected = plain_run(hybrid, script, policy=policy)
    context = Context(hybrid, **SMALL, policy=policy, proposer=Cheat(plain.tokens, 0.7), gate=None, tree=tree)
    assert_close(play(context, script), expected)
    assert (
        context.resident_chunks() == plain.resident_chunks() and context.stats.reselects == plain.stats.reselects == 4
    )
    np.testing.assert_allclose(list(context.scores.values()), list(plain.scores.values()), rtol=1e-2, equal_nan=False)


@pytest.mark.parametrize("tree", [None, 12])
@pytest.mark.parametrize("taken", [2, 4])
def test_in_mid_block_the_context_holds_just_what_was_yielded(model, tmp_path, tree, taken):
    prompt, after = Feed(64, 0), [Feed(3, 1), Generate(4)]
    future = plain_run(model, [prompt, Generate(8)])[0].tokens
    proposer = Swerve(future) if tree else Cheat(future)
    saving, leaving = (Context(model, **SMALL, proposer=proposer, gate=None, tree=tree) for _ in range(2))
    runs = [context.generate(8, stop=[]) for context in (saving, leaving) if len(play(context, [prompt]))]
    for tokens in runs:
        assert [next(tokens) for _ in range(taken)] == future[64 : 64 + taken]
    assert saving.tokens == future[: 64 + taken] and saving.stats.rounds == 1
    saving.save(tmp_path / "snapshot")

    expected = plain_run(model, [prompt, Generate(taken), *after])[1][-7:]
    assert_close(play(leaving, after), expected)
    assert_close(play(Context.load(tmp_path / "snapshot", model, proposer=proposer), after), expected)
    assert list(runs[0]) == future[64 + taken :]  # the save did not disturb the run
    assert_close(play(saving, after), plain_run(model, [prompt, Generate(8), *after])[1][-7:])


def test_a_pin_in_mid_block_voids_the_guesses(hybrid):
    def run(context):
        context.feed(random_ids(64))
        rows = []
        for _ in context.generate(8, stop=[]):
            rows.append(context.logits)
            if len(rows) == 2:
                context.pin(8, 9)
        return np.array(rows)

    future = plain_run(hybrid, [Feed(64, 0), Generate(8)])[0].tokens
    assert_close(run(Context(hybrid, **SMALL, proposer=Cheat(future), gate=None)), run(Context(hybrid, **SMALL)))


@given(st.integers(1, 24), st.integers(0, 23), st.sampled_from([None, 9]), st.sampled_from([256, 70]))
def test_a_block_ends_at_a_stop_token_the_budget_or_max_ctx(hybrid, budget, stop_at, tree, max_ctx):
    future = plain_run(hybrid, [Feed(61, 0), Generate(24)])[0].tokens
    options = SMALL | {"max_ctx": max_ctx}
    contexts = Context(hybrid, **options), Context(hybrid, **options, proposer=Cheat(future), gate=None, tree=tree)
    results = []
    for context in contexts:
        context.feed(future[:61])
        results.append((list(context.generate(budget, stop=[future[61 + stop_at]])), context.stop_reason))
        assert context.tokens[61:] == results[-1][0]
    assert results[0] == results[1] and contexts[0].resident_chunks() == contexts[1].resident_chunks()


class Fixed:
    def __init__(self, guesses):
        self.propose = lambda context, seed, n: guesses
        self.probabilities = lambda context, seed, n: guesses


@pytest.mark.parametrize("guesses", [[], None, [VOCAB], [-1, 5], [5, 10**30], [1.5], ["a"], [7] * 999, np.arange(3)])
def test_bad_guesses_never_corrupt_the_context(hybrid, guesses):
    script = [Feed(60, 0), Generate(20)]
    context = Context(hybrid, **SMALL, proposer=Fixed(guesses), gate=None)
    assert_close(play(context, script), plain_run(hybrid, script)[1])


def test_probabilities_of_nan_are_no_guesses(hybrid):
    context = Context(hybrid, **SMALL, proposer=Fixed(np.full((3, VOCAB), np.nan)), gate=None, tree=5)
    assert_same_bits(play(context, [Feed(9, 0), Generate(5)]), plain_run(hybrid, [Feed(9, 0), Generate(5)])[1])


@pytest.mark.parametrize(("guesses", "tree", "words"), [(5, None, "not iterable"), (np.ones((2, 3)), 4, "shape")])
def test_a_failing_proposer_leaves_the_context_whole(hybrid, guesses, tree, words):
    context, twin = Context(hybrid, **SMALL, proposer=Fixed(guesses), gate=None, tree=tree), Context(hybrid, **SMALL)
    for each in (context, twin):
        each.feed(random_ids(56))
    with pytest.raises(KVFlashError, match=words):
        next(context.generate(5))
    assert_same_bits(play(context, [Feed(9, 1)]), play(twin, [Feed(9, 1)]))


@pytest.mark.parametrize("tree", [None, 6])
def test_a_pager_that_fails_ends_the_request_cleanly(hybrid, monkeypatch, tree):
    def refuse(size):
        raise MemoryError

    plain, expected = plain_run(hybrid, [Feed(43, 0), Generate(15)])
    context = Context(hybrid, **SMALL, proposer=Cheat(plain.tokens), gate=None, tree=tree)
    context.feed(plain.tokens[:43])
    with monkeypatch.context() as patch, pytest.raises(KVFlashError, match="on the host and"):
        patch.setattr(hybrid.device, "host_memory", refuse)
        list(context.generate(15, stop=[]))
    assert context.tokens == plain.tokens[:48]
    assert_close(play(context, [Generate(10)]), expected[48:])


def test_rejected_rows_are_never_read(hybrid):
    def run(spoil):
        context = Context(hybrid, **SMALL, proposer=Fixed([7] * 6), gate=None)
        context.feed(random_ids(56))
        next(context.generate(8))
        if spoil:
            pool, block = context.sequence.pager.pool, context.sequence.table.block_of[7]
            for rows in pool.keys + pool.values:
                rows.codes[block, :, 1:] = np.nan
        return play(context, [Generate(9)])

    assert_same_bits(run(spoil=True), run(spoil=False))


def test_statistics_have_one_definition(hybrid):
    future = plain_run(hybrid, [Feed(8, 0), Generate(9)])[0].tokens
    for tree, guesses in [(None, 7), (7, 7), (10, 10)]:  # a budget of one chain's length makes that chain
        context = Context(hybrid, **SMALL, proposer=Cheat(future), gate=None, tree=tree)
        play(context, [Feed(8, 0), Generate(8)])
        stats = context.stats
        assert (stats.rounds, stats.guesses, stats.tokens_per_round, stats.acceptance) == (1, guesses, 8, 7 / guesses)


@pytest.mark.parametrize(
    ("chain_first", "parents", "tokens"),
    [(True, [0, 1, 2, 0, 4, 2], [0, 0, 0, 1, 0, 1]), (False, [0, 1, 0, 3, 2, 2], [0, 0, 1, 0, 0, 1])],
)
def test_the_tree_takes_the_heaviest_nodes(chain_first, parents, tokens):
    tree = build_tree(9, np.array([[0.6, 0.3], [0.7, 0.2], [0.4, 0.35]]), 6, chain_first)
    assert tree == TokenTree([9, *tokens], [-1, *parents])
    assert tree.paths()[6, :5].tolist() == [0, 1, 2, 6, -1]


def chi_square(model, draw, runs=500):
    """Of the second sampled token, after the likeliest first one, against the target's own top 4."""
    sampler, counts = Sampler(1.0, top_k=4), np.zeros(VOCAB)
    plain = Context(model, **SMALL)
    first = int(plain.feed([1, 2, 3]).argmax())
    wanted = sampler.probabilities(plain.feed([first]))
    context = Context(model, **SMALL, proposer=Fixed([int(wanted.argmax())]), gate=None)
    for seed in range(runs):
        context.reset()
        context.feed([1, 2, 3])
        tokens = draw(context, seed)
        counts[tokens[1]] += tokens[0] == first
    assert counts.sum() > 100 and not counts[wanted == 0].any()
    expected = counts.sum() * wanted[wanted > 0]
    return ((counts[wanted > 0] - expected) ** 2 / expected).sum()


@pytest.mark.slow
def test_sampling_has_the_targets_distribution_and_a_biased_sampler_is_caught():
    def fair(context, seed):
        return list(context.generate(2, 1.0, seed, stop=[], top_k=4))

    def biased(context, seed):
        """The classic mistake: a rejected guess gets a second draw, which favours the guess."""
        tokens = fair(context, seed)
        if not context.stats.accepted:
            context.reset()
            context.feed([1, 2, 3, tokens[0]])
            tokens[1] = next(context.generate(1, 1.0, seed + 10_000, top_k=4))
        return tokens

    threshold = 16.3  # of 3 degrees of freedom, exceeded once in 1,000 by chance
    assert chi_square(tiny_model("llama"), fair) < threshold < chi_square(tiny_model("llama"), biased)


@pytest.mark.parametrize(
    ("text", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], [4]),  # each further token that matches doubles the guesses
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 5, 6], [7, 8, 9, 0]),
        ([0, 1, 2, 3, 7, 7, 7, 7, 9, 1, 2, 3, 8, 0, 1, 2, 3], [7, 7]),  # the longest match, not the latest
        ([1, 2, 1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 3, 4, 2, 3], []),
        ([5, 5], []),
    ],
)
def test_ngram(text, guesses):
    model = tiny_model("llama")
    context = Context(model, **SMALL)
    context.feed(text[:-1])
    assert load_proposer("ngram", model).propose(context, text[-1], 4) == guesses


@pytest.mark.parametrize("tree", [None, 9])
def test_a_model_is_its_own_perfect_proposer_even_while_evicting(model, tmp_path, tree):
    script, proposer = [Feed(70, 0), Generate(20)], load_proposer(model, model)
    context = Context(model, **SMALL, policy="lru", proposer=proposer, gate=None, tree=tree)
    assert_close(play(context, script), plain_run(model, script, policy="lru")[1])
    assert context.stats.tokens_per_round > 3 and (tree or context.stats.acceptance == 1)

    context.save(tmp_path / "snapshot")
    with pytest.raises(KVFlashError, match="proposer SmallModel"):
        Context.load(tmp_path / "snapshot", model)
    loaded = Context.load(tmp_path / "snapshot", model, proposer=proposer)
    assert_same_bits(proposer.probabilities(loaded, 5, 3), proposer.probabilities(context, 5, 3))
    assert_same_bits(play(loaded, script), play(context, script))


def test_acceptance_on_a_pool_that_never_evicts_is_the_full_caches(llama, hybrid):
    counts = []
    for pool in (None, 96):
        context = Context(llama, **SMALL | {"pool": pool}, proposer=load_proposer(hybrid, llama), gate=None, tree=40)
        play(context, [Feed(20, 0), Generate(60)])
        counts.append((context.stats.rounds, context.stats.guesses, context.stats.accepted, context.tokens))
    assert counts[0] == counts[1]


def test_what_cannot_work_is_refused_by_name(llama):
    with pytest.raises(KVFlashError, match="vocabulary of 256"):
        load_proposer(load_model(FIXTURES / "dflash" / "target"), llama)
    with pytest.raises(KVFlashError, match="probabilities"):
        Context(llama, proposer=load_proposer("ngram", llama), tree=8)
    with pytest.raises(KVFlashError, match="load_proposer"):
        Context(llama, proposer="ngram")
    with pytest.raises(KVFlashError, match="unknown gate"):
        Context(llama, gate="always")
