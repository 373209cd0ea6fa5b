"""`kvflash bench recall` and `bench rescoring`, on tiny models: the plumbing, since they know no facts."""

import importlib.util
import json
import math
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from tiny_checkpoints import SMOLLM, tiny, tiny_model

from refimpl import Context
from refimpl.app.cli.main import main
from refimpl.bench.workbench import recall, trials
from refimpl.bench.workbench.intervals import bootstrap, wilson
from refimpl.bench.workbench.report import report
from refimpl.bench.workbench.results import Results
from refimpl.bench.workbench.texts import Planter, Recipe, Text, Trial

pytestmark = pytest.mark.slow

STORY = resources.files("refimpl.bench") / "story.txt"
SAMPLE = Path(__file__).parent / "samples" / "results-v1.json"
SMALL = "--lengths 800 --pools 448 --facts 1 --decoys 0 --copies 1 --passages 1 --policies scan --tasks planted"


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs the command as if matplotlib were missing: (status, standard output, standard error)."""
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "matplotlib" else find_spec(name))

    def run(flags="", model="llama"):
        fixed = ["bench", "recall", tiny(model), "--filler", str(STORY), "--out", str(tmp_path)]
        return main([*fixed, *SMALL.split(), *flags.split()]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("seed", range(4))
def test_a_text_has_its_length_and_each_answer_lies_where_it_says(seed):
    model = tiny_model("llama")
    text = Planter(model, STORY.read_text(), Recipe(5, 2, 2, 2, None, 448)).text(2000, seed)
    assert len(text.ids) == 2000 and len(text.passages) == 2
    assert sorted(trial.task for trial in text.trials) == ["copy"] * 2 + ["decoy"] * 2 + ["fact"] * 5
    assert model.tokenizer.decode(text.ids).count("locker is") == 4
    for trial in text.trials:
        assert [text.ids[position] for position in trial.source] == trial.expected
        assert 64 <= trial.source.start < trial.source.stop <= 2000 - 448
        if trial.fact:
            assert model.tokenizer.decode(trial.expected).strip() == trial.fact.answer
            assert not trial.fact.found_in(model.tokenizer.decode(trial.prompt))
        else:
            assert text.ids[trial.source.start - 32 : trial.source.start] == trial.prompt and len(trial.source) == 16


def test_a_shared_prefill_and_rewinds_change_no_outcome():
    model = tiny_model("qwen3_5")
    text = Planter(model, STORY.read_text(), Recipe(2, 0, 1, 0, None, 448)).text(900, 0)
    with trials.shared_prefill(model, text.ids, 448, None, 1100) as context_with:
        shared = trials.ask_all(context_with("scan"), text)
    for trial, outcome in zip(text.trials, shared, strict=True):
        context = Context(model, 448, "scan")
        context.feed(text.ids)
        (alone,) = trials.ask_all(context, text._replace(trials=[trial]))
        assert vars(alone) | {"rescoring_seconds": 0} == vars(outcome) | {"rescoring_seconds": 0}


def test_a_copy_probe_counts_the_tokens_that_the_model_predicts():
    context = Context(tiny_model("llama"), None)
    context.feed([1, 2, 3])
    mark = context.mark()
    context.feed([4, 5])
    right = list(context.generate(16, stop=[]))
    context.rewind(mark)
    probes = [Trial("copy", [4, 5], expected) for expected in (right, [*right[:-1], right[-1] ^ 1])]
    assert [outcome.score for outcome in trials.ask_all(context, Text([1, 2, 3], probes, []))] == [1, 15 / 16]


def test_the_statistics_match_worked_examples():
    assert wilson([1] * 8 + [0] * 2) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert wilson([0] * 48) == pytest.approx((0, 0, 0.0741), abs=1e-4)
    assert bootstrap([0, 1] * 200) == pytest.approx((0.5, 0.451, 0.549), abs=4e-3)
    assert bootstrap([0.25]).show(".2f") == "0.25"
    half, skewed = np.log([[0.5, 0.5]]) + 3, np.log([[0.9, 0.1]])
    assert trials.divergence(half, skewed) == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1))


def test_every_table_has_the_controls_and_confirms_eviction(bench, tmp_path):
    status, out, err = bench("--pools 448 512 --kv f32 q4_0 --copies 0")
    assert status == 0 and err.index("no plots") < err.index("text 1 of 2")
    assert [sum(line.startswith(name) for line in out.splitlines()) for name in ("full", "lru", "random")] == [8] * 3
    for arm, (fact, prose) in Results.load(tmp_path / "results.json").outcomes.items():
        assert fact.evicted == bool(arm.pool) and (prose.divergence > 0) == bool(arm.pool)
        assert len(fact.resident) == arm.pool // 64 if arm.pool else fact.recalled and prose.score == 1


def test_the_workbench_takes_tq3_0(bench):
    status, out, _ = bench("--kv tq3_0 --copies 0", model="llama-wide")
    assert status == 0 and "pool 448, tq3_0" in out


def test_coarser_formats_diverge_more_from_f32(kvflash):
    flags = ["--filler", STORY, "--length", 80, "--scored", 40, "--texts", 1]
    status, out, _ = kvflash("bench", "formats", tiny("llama-wide"), *flags, "--json")
    f16, q8_0, q4_0, tq3_0 = (own["divergence"][0] for own in json.loads(out)["formats"].values())
    assert status == 0 and 0 < f16 < q8_0 < q4_0 < tq3_0
    status, out, _ = kvflash("bench", "formats", tiny("llama"), *flags)
    assert status == 0 and "q4_0" in out and "tq3_0" not in out
    for more, words in [("--kv tq3_0", "multiple of 128"), ("--texts 999", "too short"), ("--scored 80", "--length")]:
        status, _, err = kvflash("bench", "formats", tiny("llama"), *flags, *more.split())
        assert status == 2 and words in err


def test_an_interrupted_run_goes_on_and_an_edited_policy_runs_again(bench, tmp_path, monkeypatch):
    policy, asked, ask_all = tmp_path / "mine.py", [], recall.ask_all
    policy.write_text("class Mine:\n def scores(self, evidence): return range(evidence.chunks)\n")

    def interrupted_once(context, text):
        asked.append(context.policy_name if context.settings.pool else "full")
        if asked == ["full", "lru", "Random"]:
            raise KeyboardInterrupt
        return ask_all(context, text)

    monkeypatch.setattr(recall, "ask_all", interrupted_once)
    flags = f"--policies {policy}:Mine"
    assert bench(flags)[0] == 130
    status, out, _ = bench(flags)
    assert status == 0 and bench(flags)[1] == out and asked[3:] == ["Random", "Mine"]
    policy.write_text(policy.read_text().replace("range(evidence.chunks)", "None"))
    assert bench(flags)[0] == 0 and asked[5:] == ["Mine"]
    assert "differs in facts" in bench("--facts 2")[2] and "differs in model" in bench(model="qwen3_5")[2]


def test_a_run_that_goes_on_elsewhere_names_both_machines(bench, monkeypatch):
    headings = []
    for machine in ["a laptop", "a server", "a laptop"]:
        monkeypatch.setattr(recall, "processor", lambda machine=machine: machine)
        headings.append(bench("--passages 0")[1].splitlines()[0].partition(", on ")[2])
    assert headings == ["a laptop", "a laptop and on a server", "a laptop and on a server"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--filler {tmp}/absent.txt", "cannot read"),
        ("--filler {tmp}/short.txt", "the filler is 11 tokens long"),
        ("--lengths 800 8192", "beyond this model's limit of 8,192"),
        ("--lengths 9000", "beyond this model's limit of 8,192"),
        ("--lengths 500", "raise the length"),
        ("--lengths 0", "--lengths must be"),
        ("--pools 100", "too small"),
        ("--depths 0.1 0.9", "nothing to recall"),
        ("--depths nan 0.2", "--depths must rise"),
        ("--facts 99", "at most"),
        ("--facts 0 --copies 0 --passages 0", "nothing to measure"),
        ("--policies best", "unknown policy"),
        ("--policies drafter", "needs a drafter"),
        ("--out {tmp}/short.txt", "cannot write"),
    ],
)
def test_bad_input_is_refused_before_any_work(bench, tmp_path, monkeypatch, flags, words):
    (tmp_path / "short.txt").write_text("Too little.")
    monkeypatch.delattr(Context, "feed")
    status, out, err = bench(flags.format(tmp=tmp_path))
    assert (status, out) == (2, "") and words in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("contents", "words"),
    [("[1]", "damaged"), ('{"form', "damaged"), ('{"format": "kvflash-recall", "version": 3}', "format version 3")],
)
def test_a_file_that_is_not_ours_is_left_alone(bench, tmp_path, contents, words):
    (tmp_path / "results.json").write_text(contents)
    assert words in bench()[2] and (tmp_path / "results.json").read_text() == contents


@pytest.mark.parametrize("about", [{}, {"machine": None}])
def test_results_that_name_no_machine_are_called_damaged(bench, tmp_path, about):
    (tmp_path / "results.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"about": about}))
    status, _, err = bench()
    assert status == 2 and "is damaged" in err


def test_results_of_version_1_are_read():
    results = Results.load(SAMPLE)
    assert len(results.outcomes) == 4 and "== 800 tokens, pool 448, f32 ==" in report(results)


def test_the_plots_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from refimpl.bench.workbench.plots import draw

    draw(Results.load(SAMPLE), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["depth-800-448-f32.png", "residency-800-448-f32.png"]


def test_rescoring_is_timed_over_whole_intervals(capsys):
    command = ["bench", "rescoring", tiny("llama"), "--filler", str(STORY), "--drafter", tiny("qwen3"), "--json"]
    assert main([*command, "--length", "600", "--pool", "448", "--reselects", "1"]) == 0
    timings = json.loads(capsys.readouterr().out)["policies"]
    assert list(timings) == ["qk", "scan", "drafter"]
    for timing in timings.values():
        assert (timing["tokens"], timing["reselects"]) == (65, 1)
        assert 0 < timing["rescoring_seconds"] < timing["decoding_seconds"]
    assert main([*command, "--length", "8190"]) == 2 and "beyond the limit" in capsys.readouterr().err


@pytest.mark.real_model
def test_scan_and_the_drafter_recall_what_lru_has_lost(tmp_path):
    flags = "--lengths 1800 --facts 4 --decoys 0 --copies 0 --passages 0 --policies scan drafter --tasks planted"
    command = ["bench", "recall", SMOLLM, "--drafter", SMOLLM, "--filler", str(STORY), "--out", str(tmp_path)]
    assert main([*command, *flags.split()]) == 0
    outcomes = Results.load(tmp_path / "results.json").outcomes
    found = {arm.policy: sum(outcome.score for outcome in facts) for arm, facts in outcomes.items()}
    assert found["lru"] == 0 and min(found["full cache"], found["scan"], found["drafter"]) >= 3
