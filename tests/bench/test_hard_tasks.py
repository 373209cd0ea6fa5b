"""The workbench's harder tasks, its axes and a user's own questions; and `bench exact`."""

import json
import random
import shutil
from importlib import resources
from pathlib import Path

import pytest
from scripts import random_ids
from tiny_checkpoints import SMOLLM, tiny, tiny_model

from refimpl import Context
from refimpl.bench.tools.forcing import forced
from refimpl.bench.workbench import plots
from refimpl.bench.workbench.arms import Contender
from refimpl.bench.workbench.questions import exact_match, f1
from refimpl.bench.workbench.recall import TASKS
from refimpl.bench.workbench.results import Results
from refimpl.bench.workbench.texts import Planter, Recipe, Text, Trial
from refimpl.bench.workbench.trials import ask_all
from refimpl.paging import settings
from refimpl.policies.scan import Scan

pytestmark = pytest.mark.slow

STORY = resources.files("refimpl.bench") / "story.txt"
GOOD = {"context": "The gate is green. " * 30, "input": "What colour is the gate?", "answers": ["green"], "_id": 7}


@pytest.fixture
def bench(kvflash, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: None)
    return lambda flags, model=None: kvflash(
        "bench", "recall", model or tiny("llama"), "--out", tmp_path, *flags.split()
    )


@pytest.mark.parametrize("task", TASKS)
def test_each_answer_is_in_the_text_at_its_source_and_not_in_the_question(task):
    model = tiny_model("llama")
    decode = model.tokenizer.decode
    for text in TASKS[task](Planter(model, STORY.read_text(), Recipe(3, 0, 0, 0, None, 448)), 2000, random.Random(1)):
        for trial in text.trials:
            whole = text.ids + trial.prompt
            answers = [*trial.answers, *(decode(trial.expected[span.start : span.stop]) for span in trial.spans)]
            assert answers and max(trial.source) < 2000 - 448 and len(whole) > 2000
            if task == "recite":
                assert whole[trial.source[0] - 32 : trial.source[-1] + 1] == trial.prompt + trial.expected
                continue
            around = decode([whole[at] for at in sorted({at - back for at in trial.source for back in range(14)})])
            assert all(answer in around and answer not in decode(whole[2000:]) for answer in answers)


def test_a_forced_reply_meets_the_reselects_of_a_real_one_and_counts_whole_spans():
    real, context = (Context(tiny_model("llama"), 28, "scan", chunk=4, tail=2, tau=3) for _ in range(2))
    real.feed(random_ids(60))
    context.feed(random_ids(60))
    real.feed([1, 2], lookahead=True)
    truth = list(real.generate(12, stop=[]))
    wrong = [*truth[:-1], truth[-1] ^ 1]
    trial = Trial("short", [1, 2], wrong, spans=[range(4), range(4, 9), range(9, 12)])
    (outcome,) = ask_all(context, Text(context.tokens, [trial], []))
    assert (outcome.score, outcome.items) == (2 / 3, 3) and context.stats.reselects == real.stats.reselects == 4
    context.feed([1, 2], lookahead=True)
    assert list(forced(context, wrong)) == truth and context.tokens[-12:] == wrong


def test_the_axes_make_tables_of_their_own_and_exact_replies_as_the_full_cache(bench, tmp_path):
    flags = "--lengths 1000 --pools 448 --facts 1 --tasks multi-key --policies lru --exact --tail 2 --chunk 32 64"
    status, out, _ = bench(f"--filler {STORY} {flags} --tau 8")
    assert status == 0 and "f32, tau 8, chunk 32, tail 2 ==" in out and "f32, tau 8, tail 2 ==" in out
    (_, full), *pooled = Results.load(tmp_path / "results.json").outcomes.items()
    for arm, outcomes in pooled:
        assert len(outcomes[0].resident) == 448 // arm.chunk
        assert ([one.reply for one in outcomes] == [one.reply for one in full]) == arm.exact
    assert out.count("lru, exact") == 2


def test_results_of_version_1_gain_only_the_new_default_task(bench, tmp_path):
    sample = shutil.copy(Path(__file__).parent / "samples" / "results-v1.json", tmp_path / "results.json")
    old = Results.load(sample).outcomes
    flags = "--lengths 800 --pools 448 --facts 1 --decoys 0 --copies 1 --passages 1 --policies scan"
    status, out, err = bench(f"--filler {STORY} {flags}")
    assert status == 0 and "planted, 800 tokens, seed 0, f32; 0 to run" in err and "instructions follow" in out
    assert old.items() <= Results.load(sample).outcomes.items()


def test_a_users_own_questions(bench, tmp_path):
    other = {"document": "Short.", "question": "How many?", "answer": 3}
    (tmp_path / "q.jsonl").write_bytes(f"\ufeff{json.dumps(GOOD)}\r\n\r\n{json.dumps(other)}".encode())
    flags = f"--questions {tmp_path}/q.jsonl --pools 448 --policies scan --exact --max-tokens 6"
    status, out, err = bench(flags)
    assert status == 0 and "q.jsonl, line 3" in err and "2 questions" in out and "exact match" in out
    assert "2/2" in next(line for line in out.splitlines() if line.startswith("scan, exact"))
    (tmp_path / "q.jsonl").write_text(json.dumps(other))
    assert "differs in questions" in bench(flags)[2]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{oops", "is not JSON"),
        ("[1]", "must be a JSON object"),
        (json.dumps({"context": "a", "input": "b"}), "has no answers"),
        (json.dumps(GOOD | {"context": None}), "must be strings"),
        (json.dumps(GOOD | {"answers": []}), "at least one"),
        (json.dumps(GOOD | {"answers": [["a"]]}), "must be a string"),
        (json.dumps(GOOD | {"input": "\ud800"}), "not UTF-8"),
        (json.dumps(GOOD | {"context": "x" * 9000}), "this model reads 8,192"),
    ],
    ids=range(8),
)
def test_a_bad_question_is_refused_by_its_line_before_any_work(bench, tmp_path, monkeypatch, line, words):
    (tmp_path / "q.jsonl").write_text(f"{json.dumps(GOOD)}\n{line}\n")
    monkeypatch.delattr(Context, "feed")
    status, out, err = bench(f"--questions {tmp_path}/q.jsonl")
    assert (status, out) == (2, "") and "q.jsonl, line 2" in err and words in err and err.count("\n") == 1


def test_exact_match_and_f1_on_worked_examples():
    assert exact_match("The Blue  Carbuncle.", ["ruby", "blue carbuncle"]) and not exact_match("blue", ["blue stone"])
    assert f1("in the blue goose's crop", ["red", "a goose's crop"]) == pytest.approx(2 * (2 / 4) / (2 / 4 + 1))
    assert f1("", ["crop"]) == 0


def test_bench_exact_spoils_the_share_of_guesses_that_it_says(kvflash):
    flags = "--device cpu --pool 448 --prefill 600 --lengths 1200 --new-tokens 12 --json --right"
    points = [json.loads(kvflash("bench", "exact", tiny("llama"), *flags.split(), r)[1])["points"][0] for r in (0, 1)]
    assert points[0]["tokens_per_round"] == 1 and points[1]["tokens_per_round"] >= 4 and points[0]["absent_bytes"] > 0


@pytest.mark.real_model
def test_the_workbench_tells_a_wide_lookahead_from_one_of_32_tokens(bench, tmp_path, monkeypatch):
    found = []
    for window in (256, 32):
        monkeypatch.setattr(settings, "LOOKAHEAD", window)
        monkeypatch.setattr("refimpl.bench.workbench.recall.chosen_policies", only_scan)
        assert bench(f"--filler {STORY} --lengths 2000 --pools 512 --facts 2 --tasks instructed", SMOLLM)[0] == 0
        _, outcomes = Results.load(tmp_path / "results.json").outcomes.values()
        found.append(sum(outcome.recalled for outcome in outcomes if outcome.task.startswith("instructed")))
        (tmp_path / "results.json").unlink()
    assert found[0] == 4 > found[1]


def only_scan(args, drafter):
    return {"scan": Contender(Scan, "")}


def test_a_model_with_no_chat_template_is_asked_in_plain_text(monkeypatch, capsys):
    model = tiny_model("llama")
    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    planter = Planter(model, STORY.read_text(), Recipe(1, 0, 0, 0, None, 448))
    assert model.tokenizer.decode(planter.closing("Who?"), special=True) == "\n\nWho?\n"
    assert planter.opening == model.tokenizer.encode_raw("") and "no chat template" in capsys.readouterr().err
