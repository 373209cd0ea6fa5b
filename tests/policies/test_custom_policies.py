"""Policies of the user's own: the one in the manual, ones from files, and ones that go wrong."""

import re
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from oracles import as_stored
from scripts import Feed, Generate, assert_close, assert_same_bits, ledger, play, random_ids
from tiny_checkpoints import suited_to, tiny_model

from refimpl import Context, KVFlashError
from refimpl.bench.workbench.arms import chosen_policies
from refimpl.policies.policy import Evidence
from refimpl.policies.qk import QK
from refimpl.policies.registry import make_policy

POOL = {"pool": 28, "chunk": 4, "tail": 2, "tau": 5, "exact": False}
MANUAL = Path(__file__).parents[2] / "docs" / "policies.md"


@pytest.mark.parametrize("kv", ["f32", "q4_0"])
def test_the_example_in_the_manual_runs_and_recalls(hybrid, tmp_path, kv):
    (source,) = re.findall(r"```python\n(# best_match.py.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "best_match.py").write_text(source)
    context = Context(hybrid, policy=f"{tmp_path}/best_match.py:BestMatch", kv=kv, **POOL)
    context.feed(random_ids(90), lookahead=True)
    assert len(source.splitlines()) <= 20 and context.policy_name == "BestMatch"
    assert context.stats.page_ins and np.isfinite(list(context.scores.values())).all()


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        ("", "absent.py:A", "no policy file"),
        ("", "mine.py:", "named as file.py:Class"),
        ("", "mine.txt:A", "named as file.py:Class"),
        ("", "mine.py", "or file.py:Class"),
        ("from refimpl import Policy\nclass B: pass", "mine.py:A", "no class A; it defines B$"),
        ("\n1 / 0", "mine.py:A", r"ZeroDivisionError.*mine\.py, line 2"),
        ("def broken(:", "mine.py:A", "SyntaxError.*line 1"),
        ("class A:\n def __init__(self, size): pass", "mine.py:A", r"A\(\) raised TypeError"),
        ("class A: pass", "mine.py:A", r"scores\(evidence\)"),
    ],
)
def test_a_bad_policy_file_is_refused_by_its_fault(tmp_path, source, name, words):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(KVFlashError, match=words):
        Context(tiny_model("llama"), policy=f"{tmp_path}/{name}")


def test_a_dataclass_with_state_is_saved_and_loaded(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from __future__ import annotations\nimport dataclasses, numpy as np\n"
        "@dataclasses.dataclass\nclass Rotating:\n"
        "    turn: int = 0\n"
        "    def scores(self, evidence):\n"
        "        self.turn += 1\n"
        "        return np.arange(evidence.chunks) * self.turn % 7\n"
        "    def state(self): return {'turn': np.array(self.turn)}\n"
        "    def restore(self, state): self.turn = int(state['turn'])\n"
    )
    model, policy = tiny_model("llama"), f"{tmp_path}/mine.py:Rotating"
    context = Context(model, policy=policy, **POOL)
    context.feed(random_ids(60), lookahead=True)
    context.save(tmp_path / "snapshot")
    loaded = Context.load(tmp_path / "snapshot", model, policy)
    assert_same_bits(play(loaded, [Generate(12)]), play(context, [Generate(12)]))
    assert ledger(loaded) == ledger(context)


class Flaky:
    def __init__(self, mistake=None):
        self.mistake = mistake

    def scores(self, evidence):
        mistake, self.mistake = self.mistake, None
        return mistake(evidence) if mistake else -np.arange(evidence.chunks)


@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda evidence: np.zeros(len(evidence.candidates)), "one per chunk"),
        (lambda evidence: np.zeros((evidence.chunks, 1)), "one per chunk"),
        (lambda evidence: 1.0, "one per chunk"),
        (lambda evidence: ["high"] * evidence.chunks, "must return numbers"),
        (lambda evidence: {}[3], r"scores\(\) of policy Flaky raised KeyError.*test_custom_policies.py, line"),
        (lambda evidence: evidence.plain_keys([evidence.chunks]), "are complete"),
        (lambda evidence: evidence.plain_keys([-1]), "are complete"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_context_whole(mistake, words, lookahead):
    context, unharmed = (Context(tiny_model("qwen3_5"), policy=Flaky(one), **POOL) for one in (mistake, None))

    def go_on(one):
        return one.feed(random_ids(8, 1), lookahead=True) if lookahead else play(one, [Generate(3)])

    for one in (context, unharmed):
        one.feed(random_ids(42))
        play(one, [Generate(POOL["tau"])])
    with pytest.raises(KVFlashError, match=words):
        go_on(context)
    assert ledger(context) == ledger(unharmed)
    assert_same_bits(go_on(context), go_on(unharmed))
    assert ledger(context) == ledger(unharmed) and 1 in context.resident_chunks()


ECHO = "class A:\n def __init__(self, *given, **named): self.given = given, named\n def scores(self, evidence): pass\n"


def test_a_policy_in_a_file_takes_literal_arguments_and_runs_none(tmp_path):
    (tmp_path / "mine.py").write_text(ECHO)
    made = make_policy(f"{tmp_path}/mine.py:A(3, window=-4, by='a:b', heads=[1, 2])").inner
    assert made.given == ((3,), {"window": -4, "by": "a:b", "heads": [1, 2]})
    for brackets in ["(window=four)", "(print(1))", "(1)(2)", "(window=)"]:
        with pytest.raises(KVFlashError, match="must be literals"):
            make_policy(f"{tmp_path}/mine.py:A{brackets}")


def test_a_policy_file_imports_its_neighbours_as_they_are_now(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    origins = set()
    for folder, size in [("one", 1), ("one", 2), ("other", 3)]:
        (tmp_path / folder / "parts").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "parts" / "sizes.py").write_text(f"SIZE = {size}")
        (tmp_path / folder / "helping.py").write_text("from parts.sizes import SIZE")
        (tmp_path / folder / "mine.py").write_text(f"import helping\n{ECHO} size = helping.SIZE")
        (contender,) = chosen_policies(Namespace(policies=[f"{tmp_path / folder}/mine.py:A"]), None, ()).values()
        assert contender.make().size == size
        origins.add(contender.origin)
    assert len(origins) == 3


def test_one_policy_object_serves_two_live_contexts(hybrid):
    shared = QK()
    pairs = [[Context(hybrid, policy=policy, **POOL) for policy in (shared, QK())] for _ in range(2)]
    for turn in range(6):
        script = [Feed(40, turn, lookahead=True), Generate(7)]
        sharing, alone = pairs[turn % 2]
        assert_same_bits(play(sharing, script), play(alone, script))
        assert ledger(sharing) == ledger(alone) and sharing.stats.reselects


@pytest.mark.parametrize("kv", ["f32", "q8_0", "tq3_0"])
def test_plain_values_are_those_that_the_model_stored(hybrid, kv):
    class Reading:
        def scores(self, evidence):
            self.values = evidence.plain_values([12, 0, 3])  # in the tail, a sink, and on the host

    policy, stored = Reading(), {}
    context = Context(suited_to(kv, hybrid), policy=policy, kv=kv, batch=4, **POOL)
    store = context.sequence.cache.store
    context.sequence.cache.store = lambda layer, k, v: (
        stored.setdefault(layer, []).append(v.copy()),
        store(layer, k, v),
    )
    context.feed(random_ids(60), lookahead=2)
    values = np.array([np.concatenate([hybrid.device.download(v) for v in rows])[:56] for rows in stored.values()])
    expected = as_stored(values, kv, keys=False).reshape(len(values), 14, 4, *values.shape[2:])
    same = assert_close if kv == "tq3_0" else assert_same_bits  # the oracle turns them back by a matrix product
    same(policy.values, expected[:, [12, 0, 3]])


def test_the_manuals_quest_and_snapkv_match_their_definitions(tmp_path):
    (source,) = re.findall(r"```python\n(# published.py.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "published.py").write_text(source)
    context = Context(tiny_model("llama"), **POOL)
    context.feed(random_ids(60))
    evidence = Evidence(context.sequence, context.sequence.latest_queries(8), [])
    q, k, chunks = evidence.plain_queries(), evidence.plain_keys(evidence.candidates), evidence.candidates
    bounds, best, votes = np.zeros(len(chunks)), np.zeros(len(chunks)), np.zeros(4 * len(chunks))
    for layer, head in np.ndindex(len(q), q.shape[2]):
        keys, last = k[layer, :, :, head * k.shape[3] // q.shape[2]].astype(float), q[layer, -1, head]
        bounds += (keys * last).max(axis=1).sum(axis=1) / (len(q) * q.shape[2])
        best += (keys @ last).max(axis=1) / (len(q) * q.shape[2])
        for query in q[layer, -3:, head]:
            weights = np.exp(keys @ query * evidence.paged.heads.scale).ravel()
            votes += weights / weights.sum()
    pooled = np.array([votes[max(at - 1, 0) : at + 2].max() for at in range(len(votes))]).reshape(-1, 4).sum(axis=1)
    quest, snap = (make_policy(f"{tmp_path}/published.py:{name}") for name in ("Quest", "SnapKV(3, kernel=3)"))
    assert_close(quest.scores(evidence)[chunks], bounds)
    assert_close(snap.scores(evidence)[chunks], pooled)
    assert (bounds >= best).all()
