"""The judge on traces of the original engine's own pager."""

from pathlib import Path

import pytest
from trace_tools import read, write

SAMPLES = Path(__file__).parent / "samples" / "original"

OWN_VICTIM = ["qk-hook-kept", "random-hook-cleared", "random-hook-kept"]
VALID = ["lru", "lru-shuffled-two-requests", "lru-smallest-pool", "lru-speculative", "qk-control", "ties-control"]
FAULTS = {"inf-scores": (57, "protected"), "nan-scores": (81, "reselect"), "lru-skipped-position": (54, "cause")}


@pytest.fixture
def check(kvflash, tmp_path):
    def run(name, **header):
        first, *events = read(SAMPLES / f"{name}.jsonl")
        status, out, err = kvflash("check", write(tmp_path / "trace", [first | header, *events]))
        return status, (out + err) * bool(status)

    return run


@pytest.mark.parametrize("name", VALID)
def test_runs_that_follow_our_order_are_valid_either_way(check, name):
    assert check(name) == check(name, victim="any") == (0, "")


@pytest.mark.parametrize("name", OWN_VICTIM)
def test_another_choice_of_victim_needs_the_header_key_and_is_told_so(check, name):
    status, out = check(name)
    assert status == 1 and out.startswith("line 80 breaks the rule `victim`") and '"victim": "any"' in out
    assert check(name, victim="ranked") == (status, out)
    assert check(name, victim="any") == (0, "")


@pytest.mark.parametrize("victim", ["ranked", "any"])
@pytest.mark.parametrize("name", FAULTS)
def test_true_faults_fail_either_way(check, name, victim):
    status, out = check(name, victim=victim)
    assert status == 1 and out.startswith("line {} breaks the rule `{}`".format(*FAULTS[name]))


@pytest.mark.parametrize("victim", ["lru", True, ["any"]])
def test_an_unknown_choice_of_victim_is_refused(check, victim):
    status, err = check("qk-hook-kept", victim=victim)
    assert status == 2 and '"victim" must be "ranked" or "any"' in err
