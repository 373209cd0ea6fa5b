"""The early rungs can be read alone, and a lesson's difference between two is true to their files."""

import re

import pytest

from refimpl.course.kernel_diffs import OPS, rung_code, rung_diff
from refimpl.support.errors import KVFlashError

RUNGS = [(ladder, n) for ladder, top in [("storing", 3), ("qk", 3), ("attention", 7)] for n in range(1, top + 1)]


@pytest.mark.parametrize(("ladder", "number"), RUNGS)
def test_an_early_rung_has_its_own_kernel_and_imports_no_other_rung(ladder, number):
    (path,) = (OPS / ladder).glob(f"rung{number}_*.py")
    source = path.read_text(encoding="utf-8")
    assert f"def {path.stem.partition('_')[2]}_kernel(" in source and "@cuda.jit" in source
    assert not re.search(r"^from .*(rung\d|absorb)", source, re.MULTILINE)


@pytest.mark.parametrize(("ladder", "number"), [rung for rung in RUNGS if rung[1] > 1])
def test_each_side_of_a_difference_is_text_of_its_rung(ladder, number):
    opening, *hunks = rung_diff(ladder, number).split("\n@@ ... @@\n")
    assert f"Rung {number}" in opening and hunks
    for hunk in hunks:
        for left_out, rung in [("+", number - 1), ("-", number)]:
            side = "\n".join(line[1:] for line in hunk.split("\n") if line[0] != left_out)
            assert side in rung_code(ladder, rung)


def test_a_missing_rung_is_named():
    with pytest.raises(KVFlashError, match="qk has no rung 4"):
        rung_diff("qk", 4)
