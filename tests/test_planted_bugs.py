"""Our tests can fail: each planted bug is caught, by the test that docs/testing.md says."""

import subprocess
import sys
from pathlib import Path

import pytest
from planted_bugs import BUGS

TESTS = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_it_is_caught(name):
    options = ["-x", "--tb=short", "-p", "no:cacheprovider", "--hypothesis-profile", "unshrunk", "--plant", name]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", BUGS[name].caught_by, *options], cwd=TESTS, capture_output=True, text=True
    )
    errors = "\n".join(line for line in run.stdout.splitlines() if line.startswith("E "))
    assert run.returncode == pytest.ExitCode.TESTS_FAILED and BUGS[name].symptom in errors, run.stdout + run.stderr


def test_the_manual_tables_each_bug_against_its_test():
    rows = (TESTS.parent / "docs" / "testing.md").read_text(encoding="utf-8").splitlines()
    for name, bug in BUGS.items():
        (row,) = [row for row in rows if row.startswith(f"| `{name}` |")]
        assert bug.caught_by.partition("::")[2] in row
