"""What the lessons stand on: verdicts, the learner's ops in the real models, and the planted bugs."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refimpl import Context
from refimpl.course import family_exercises, model_exercises
from refimpl.course.exercises import check_policy
from refimpl.course.fixtures import load_fixture
from refimpl.course.grading.diagnosis import diagnose
from refimpl.course.line_by_line import step_through
from refimpl.course.model_exercises import check_attention
from refimpl.course.my_ops import LESSON_OF, compare, my_ops
from refimpl.course.plain_cache import attention
from refimpl.course.planted_bugs import BUGS
from refimpl.course.property_exercises import check_pooled_is_full_property, check_relocation_property
from refimpl.course.tiny_models import POOL, random_text, two_layer_models

MODELS = Path(__file__).parents[2] / "tutorials" / "models"


@pytest.mark.parametrize(
    ("line", "error"),
    [("return keys[9]", "IndexError"), ("return np.stack([q, keys])", "ValueError"), ("assert not scale", "Assertion")],
    ids=["its own", "inside a library", "its own assert"],
)
def test_an_exception_in_an_exercise_shows_the_learners_line(tmp_path, line, error):
    (tmp_path / "answer.py").write_text(f"import numpy as np\ndef mine(q, keys, values, scale):\n    {line}\n")
    verdict = check_attention(runpy.run_path(str(tmp_path / "answer.py"))["mine"])
    assert verdict.startswith(f"Not yet: {error}") and verdict.endswith(f"\n    in mine, line 3:\n        {line}")


def test_so_does_one_that_the_engine_has_wrapped():
    class Mine:
        def summarise(self, keys):
            return keys[0, :1]

        def scores(self, evidence):
            return evidence.keys

    assert check_policy(Mine()).endswith("return evidence.keys")


@pytest.mark.parametrize("solution", sorted(MODELS.glob("solutions/0[!6]*.py")), ids=lambda path: path.stem)
def test_each_usual_slip_is_told_from_all_the_others(solution, monkeypatch):
    """The first of a check's cases in which a slip shows must name that slip, and no other."""
    said = {}

    def trying_each_slip(_, reference, hints, otherwise):
        for slip, hint in hints.items():
            try:
                said.setdefault(hint, None)
                diagnose(np.array(reference([slip])), reference, hints, otherwise)
            except AssertionError as error:
                said[hint] = said[hint] or str(error)

    for module in (model_exercises, family_exercises):
        monkeypatch.setattr(module, "diagnose", trying_each_slip)
        monkeypatch.setattr(module, "matches_transformers", lambda fixture: None)
    runpy.run_path(str(solution))
    assert said and list(said) == list(said.values())


def test_an_op_that_is_right_only_on_the_small_cases_fails_in_the_model():
    def mine(q, keys, values, scale):
        return attention(q, keys[-16:], values[-16:], scale)

    assert "in Llama a logit is off" in check_attention(mine)


def test_a_comparison_with_transformers_fails_on_nan():
    assert not compare(load_fixture("llama"), {"attention": lambda q, *_: q * np.nan})


def test_ops_are_read_from_a_lesson_without_running_its_experiments(tmp_path, capsys):
    lessons = Path(shutil.copytree(MODELS, tmp_path / "models"))
    answer = "P = len(frequencies); pairs = turned(x[:, :P], x[:, P : 2 * P], position * frequencies)"
    answer += "; return np.hstack([*gain * pairs, x[:, 2 * P :]])"  # `turned` is the lesson's own
    answer += "\ntrial = rope(q, 5, frequencies, 1)"  # and so are these, but they are not run
    for name, op, code in [("02_rope.py", "rope", answer), ("05_experts.py", "route", "return [0, 1, 2], [1, 0, 0]")]:
        source = (lessons / name).read_text(encoding="utf-8")
        (lessons / name).write_text(source.replace(f'raise NotImplementedError("write {op}")', code), encoding="utf-8")
    assert list(my_ops(lessons)) == ["rope"]
    printed = capsys.readouterr().out
    assert printed.startswith("attention ") and "lesson 5's check says: Not yet: the numbers are wrong" in printed


@pytest.mark.slow
def test_ops_are_read_from_the_notebooks_beside_a_notebook(tmp_path, monkeypatch):
    solution = (MODELS / "solutions" / "05_experts.py").read_text(encoding="utf-8")
    cells = [("code", "%pip install matplotlib"), ("markdown", "## Exercise\nWrite it."), ("code", solution)]
    notebook = {"cells": [{"cell_type": kind, "source": text.splitlines(keepends=True)} for kind, text in cells]}
    (tmp_path / "05_experts.ipynb").write_text(json.dumps(notebook))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    assert list(my_ops()) == ["route"]


@pytest.mark.slow
def test_every_family_of_the_lessons_runs_on_the_solutions(capsys):
    ops = my_ops(MODELS / "solutions")
    for name in ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe", "gemma4_shared", "laguna", "laguna_per_element"]:
        assert compare(load_fixture(name), ops)
    printed = capsys.readouterr().out
    assert all(f"calls of your {name}" in printed for name in LESSON_OF)


def test_stepping_through_shows_the_shapes_of_that_very_layer_and_gives_back_the_tracer(capsys):
    gemma, tracer = load_fixture("gemma4_shared"), sys.gettrace()
    assert step_through(gemma, gemma.model.layers[0].mixer)["k"] == [1, 2, 16]
    assert "(not run)" not in capsys.readouterr().out
    assert step_through(gemma, gemma.model.layers[5].mixer) == {
        "x": [1, 40], "q": [1, 4, 32], "mixed": [1, 4, 32], "result": [1, 40]
    }  # fmt: skip
    assert capsys.readouterr().out.count("(not run)") == 2 and sys.gettrace() is tracer


@pytest.mark.slow
def test_a_property_that_compares_nothing_catches_no_planted_bug(capsys):
    """So no bug gives itself away by raising an error."""
    models = two_layer_models()

    @given(st.sampled_from(["f32", "q4_0"]), st.integers(1, 3), st.integers(0, 9))
    def runs_everything(kv, batch, seed):
        for model in models.values():
            context = Context(model, **POOL, kv=kv, batch=batch, placement_seed=seed)
            for length in (37, 3):
                context.feed(random_text(length), lookahead=True)

    for check in (check_relocation_property, check_pooled_is_full_property):
        assert check(runs_everything).startswith("Not yet: it catches 0 of")
    assert capsys.readouterr().out.count("MISSED") == len(BUGS)
