"""The benchmarks for long-context models run, on a tiny one."""

import json

import pytest
from tiny_checkpoints import tiny

from refimpl.bench.facts import story

pytestmark = pytest.mark.slow


def figures(kvflash, tmp_path, name, *flags):
    (tmp_path / "filler.txt").write_text("\n\n".join(story()))
    common = ["--filler", tmp_path / "filler.txt", "--pool", 448, "--device", "cpu", "--json"]
    status, out, err = kvflash("bench", name, tiny("smollm3"), *common, *flags)
    assert status == 0, err
    return json.loads(out)


def test_drafts_agree_with_the_full_cache_on_every_task(kvflash, tmp_path):
    tasks = figures(kvflash, tmp_path, "drafts", "--length", 500, "--new-tokens", 6)["tasks"]
    assert len(tasks) == 6 and all(0 < each["passes"] <= each["tokens"] for each in tasks.values())
    assert [each["other_tokens"] for each in tasks.values()] == [0] * 6


def test_the_tradeoff_has_every_arm_and_task(kvflash, tmp_path):
    rows = figures(kvflash, tmp_path, "tradeoff", "--lengths", 1000, "--facts", 2, "--seeds", 0, "--new-tokens", 3)[
        "rows"
    ]
    assert len(rows) == 7 and all(list(map(len, row["scores"].values())) == [2, 4, 1, 1] for row in rows.values())
    assert all(row["speeds"]["tokens a second"] > 0 for row in rows.values())
