"""Replay shows a policy what the engine would, and scores it by attention that is really the model's."""

import json
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from oracles import DenseCache
from scripts import assert_close, random_ids
from tiny_checkpoints import tiny, tiny_model

from refimpl import Context, KVFlashError, Policy
from refimpl.app.cli.main import main
from refimpl.bench.workbench import recording as recording_format
from refimpl.bench.workbench.record import record
from refimpl.bench.workbench.recording import Moment, Recording
from refimpl.bench.workbench.replay import replay
from refimpl.bench.workbench.texts import Text, Trial
from refimpl.cache_spec import Heads, Paged
from refimpl.policies.policy import Evidence
from refimpl.policies.registry import make_policy

STORY = str(resources.files("refimpl.bench") / "story.txt")
SAMPLE = Path(__file__).parent / "samples" / "recording-v1.safetensors"
TEXT = Text(random_ids(650), [Trial("copy", random_ids(20, 1), random_ids(5, 2), range(130, 135))], [])


class Spy(Policy):
    def __init__(self, policy):
        self.policy, self.seen = policy, []

    def scores(self, evidence):
        self.seen.append((evidence, self.policy.scores(evidence)))
        return self.seen[-1][1]


@pytest.mark.parametrize("name", ["qk", "scan", "drafter"])
def test_a_policy_scores_a_recording_as_it_scores_the_same_keys_live(name):
    hybrid = tiny_model("qwen3_5")
    replayed, live = (make_policy(name, hybrid if name == "drafter" else None) for _ in range(2))
    spy = Spy(replayed)
    replay(record(hybrid, TEXT, []), spy, 448)

    context, question = Context(hybrid, 448 if name == "drafter" else None, "lru", max_ctx=700), TEXT.trials[0].prompt
    context.feed(TEXT.ids)
    evidence = Evidence(context.sequence, context.sequence.probe(question), question)
    ((recorded, scores),) = spy.seen
    scale, candidates = np.log if name == "scan" else np.array, evidence.candidates
    assert recorded.candidates == candidates and recorded.tokens == evidence.tokens
    assert {name for name in dir(evidence) if name[0] != "_"} - set(dir(recorded)) == {"model"}
    assert_close(scale(scores[candidates]), scale(live.scores(evidence)[candidates]), 1e-5)


class MassByChunk(DenseCache):
    """Attends once more, with each value replaced by a one-hot of its chunk: the output is then each chunk's mass."""

    def __init__(self, layout, length):
        super().__init__(layout, np.ones((length, length), bool), "f32")
        self.masses = []

    def attend(self, layer, q):
        out, (k, v) = super().attend(layer, q), self.kept[layer]
        self.kept[layer] = k, np.broadcast_to(np.eye(v.shape[-1])[self.positions // 64, None], v.shape)
        self.masses.append(super().attend(layer, q))
        return out


def test_the_recorded_mass_is_the_attention_that_produces_the_expected_tokens():
    model, (trial,) = tiny_model("qwen3_5"), TEXT.trials
    cases = [(TEXT.ids[:531], 32), (TEXT.ids + trial.prompt + trial.expected[:-1], len(trial.expected))]
    for moment, (ids, expected) in zip(record(model, TEXT, [500]).moments, cases, strict=True):
        cache, complete = MassByChunk(model.layout, len(ids)), moment.length // 64
        model.forward(np.array(ids, np.int32), cache)
        mass = np.array(cache.masses)[:, -expected:].mean(axis=(0, 1, 2))
        assert_close(moment.mass[:complete], mass[:complete], 1e-6)
        assert 0 < moment.mass[complete] < mass[complete]  # the head's later tokens are not there to choose


def test_a_worked_example():
    """Ten chunks and seven blocks: the sink, the last five, and one to choose from chunks 1 to 4."""
    mass = np.array([0.3, 0.02, 0.2, 0.03, 0.05, 0, 0, 0, 0, 0.3])
    moment = Moment("fact", 640, [], [2], np.zeros((1, 1, 1, 2), np.float32), mass)
    recording = Recording(
        "none",
        1,
        Paged(Heads(1, 1, 2, 1.0), (1.0,)),
        [0] * 640,
        np.zeros((1, 10, 64, 1, 2)),
        [moment],
        np.ones((1, 1), np.float32),
    )
    (best,), (lru,) = replay(recording, None, 448), replay(recording, make_policy("lru"), 448)
    assert (best.mass, best.of_best, best.recalled) == (pytest.approx(0.9), 1, True)
    assert (lru.mass, lru.of_best, lru.recalled) == (pytest.approx(0.75), pytest.approx(0.25), False)
    with pytest.raises(KVFlashError, match="nothing to choose"):
        replay(recording, None, 640)


def test_the_commands_rank_policies_under_the_best_possible(tmp_path, capsys):
    path, flags = str(tmp_path / "run"), "--length 1000 --pool 448 --facts 1 --decoys 1 --copies 1 --passages 2"
    command = ["bench", "record", tiny("gemma4_shared"), "--filler", STORY, *flags.split()]
    assert main([*command, "--out", f"{path}/absent/run"]) == 2
    assert main([*command, "--out", path]) == 0
    assert main(["bench", "replay", path, "--pool", "448", "--drafter", tiny("llama"), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert list(results) == ["best possible", "lru", "random", "qk", "scan", "drafter"]
    for moments in results.values():
        assert len(moments) == 5 and all(0 < kept["of_best"] <= 1 for kept in moments)


def test_a_recording_of_version_1_is_replayed(capsys):
    assert main(["bench", "replay", str(SAMPLE), "--pool", "448"]) == 0
    out = capsys.readouterr().out
    assert "copy probes (1)" in out and "plain prose (1)" in out and "eviction changes later keys" in out


def test_other_files_and_versions_are_refused(tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-9])
    for path, words in [(tmp_path / "absent", "cannot read"), (tmp_path / "cut", "cut off"), (Path(STORY), "header")]:
        with pytest.raises(KVFlashError, match=words):
            Recording.load(path)
    monkeypatch.setattr(recording_format, "VERSION", 2)
    with pytest.raises(KVFlashError, match="format version 1"):
        Recording.load(SAMPLE)
