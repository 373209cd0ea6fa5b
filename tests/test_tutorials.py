"""Every lesson runs, and its exercise tells a right answer from wrong ones."""

import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("ignore:.*non-interactive")

LESSONS = sorted((Path(__file__).parent.parent / "tutorials").glob("[0-9]*.py"))


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_it_runs_from_any_folder_and_its_exercise_is_unsolved(lesson, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(lesson))
    assert capsys.readouterr().out.splitlines()[-1].startswith("Not yet")


def test_the_page_table_exercise():
    def position_in(table, slot, mind_the_head=True):
        for chunk, block in table.block_of.items():
            if block == slot // table.chunk:
                position = chunk * table.chunk + slot % table.chunk
                return position if position < table.length or not mind_the_head else -1
        return -1

    check = runpy.run_path(str(LESSONS[0]))["check"]
    assert check(position_in) == "Right."
    assert check(lambda table, slot: position_in(table, slot, mind_the_head=False)) != "Right."


def test_the_attention_exercise():
    def attention(order):
        def attend(query, position, keys, values, held):
            slots = order(held, position)
            weights = np.exp(keys[slots] @ query * 32**-0.5) * (held[slots] <= position)
            return weights @ values[slots] / weights.sum()

        return attend

    check = runpy.run_path(str(LESSONS[1]))["check"]
    assert check(attention(lambda held, p: [slot for slot in np.argsort(held) if held[slot] <= p])) == "Right."
    assert "placement" in check(attention(lambda held, p: np.flatnonzero(held <= p)))
    assert "hidden slot" in check(attention(lambda held, p: np.argsort(held)))
