"""Every lesson runs as a learner would run it, every solution passes, and wrong answers get their hints."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import SMOLLM

from refimpl import load_model

TUTORIALS = Path(__file__).parent.parent / "tutorials"
LESSONS = sorted(TUTORIALS.glob("[0-9]*.py"))
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)


def printed_by(script, folder, **variables):
    environment = os.environ | {"MPLBACKEND": "Agg", "TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"} | variables
    run = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "Warning" not in run.stderr, run.stderr
    return run.stdout


@each_lesson
def test_a_lesson_has_its_parts_and_its_line_in_the_index(lesson):
    source = lesson.read_text(encoding="utf-8")
    assert all(part in source for part in ["?**", "**Predict.**", "show()", "## Break it", "## Exercise"])
    assert f"({lesson.name})" in (TUTORIALS / "README.md").read_text(encoding="utf-8")


@pytest.mark.slow
@each_lesson
def test_a_lesson_runs_from_any_folder_with_no_gpu_and_no_download(lesson, tmp_path):
    empty = str(tmp_path / "no-models")
    printed = printed_by(lesson, tmp_path, HF_HOME=empty, HF_HUB_CACHE=empty, CUDA_VISIBLE_DEVICES="")
    source = lesson.read_text(encoding="utf-8")
    assert printed.count("Skipped") == source.count("real_model()") + source.count("run_on_a_gpu(")
    assert printed.splitlines()[-1].startswith(("Not yet: write ", "Not yet: the kernel does nothing"))
    assert list(tmp_path.glob("kvflash-pictures-*/*.png"))


@pytest.mark.real_model
@pytest.mark.parametrize("lesson", [path for path in LESSONS if "real_model()" in path.read_text(encoding="utf-8")])
def test_the_cells_for_the_real_model(lesson, tmp_path):
    load_model(SMOLLM)
    assert "Skipped" not in printed_by(lesson, tmp_path)


@pytest.mark.gpu
def test_the_cell_for_a_gpu(tmp_path):
    pytest.importorskip("torch")
    assert "microseconds a layer" in printed_by(LESSONS[-1], tmp_path)


@pytest.mark.slow
@each_lesson
def test_its_solution_is_right(lesson, tmp_path):
    assert printed_by(TUTORIALS / "solutions" / lesson.name, tmp_path).splitlines()[-1] == "Right."


@pytest.mark.parametrize(
    ("lesson", "right", "wrong", "hint"),
    [
        (1, "32 + 2", "32", "q8_0"),
        (2, " and position < table.length", "", "should give -1"),
        (3, "(held >= 0) & ", "", "slot of -1"),
        (3, " - scores.max()", "", "-110"),
        (3, "weights @ values[slots]", "np.bincount(slots, weights, 24) @ values", "NaN"),
        (4, "np.argsort(held[slots])", ":", "In what order"),
        (5, "np.sign(steps) * np.floor(np.abs(steps) + 0.5)", "np.round(steps)", "q8_0-"),
        (6, "kv_heads", "query_heads", "tiny llama"),
        (7, "**8", "", "outvote"),
        (8, " * scales", "", "should answer 90%"),
        (8, "np.packbits(keys > 0, axis=1)", "keys", "48 at most"),
        (11, "(0, 0) if", "(1, -math.inf) if", "the last call breaks"),
        (9, "prompt[:-window]", "prompt", "lookahead"),
        (10, ", countdown) - 1", ", 99) - 1", "the engine asks for"),
        (11, "self.chunks - 1 - self.tail", "self.chunks - self.tail", "rule `"),
    ],
)
def test_a_mistake_gets_its_hint(tmp_path, capsys, lesson, right, wrong, hint):
    source = (TUTORIALS / "solutions" / LESSONS[lesson - 1].name).read_text(encoding="utf-8")
    assert right in source
    (tmp_path / "answer.py").write_text(source.replace(right, wrong), encoding="utf-8")
    runpy.run_path(str(tmp_path / "answer.py"))
    printed = capsys.readouterr().out
    assert printed.startswith("Not yet") and hint in printed
