"""Policies of the user's own: the one in the manual, ones from files, and ones that go wrong."""

import re
from pathlib import Path

import numpy as np
import pytest
from checkpoints import tiny_model
from scripts import Generate, assert_same_bits, ledger, play, random_ids

from refimpl import Context, KVFlashError

POOL = {"pool": 28, "chunk": 4, "tail": 2, "tau": 5}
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
