"""The judge accepts every legal trace, and names the first wrong line of any other."""

from itertools import takewhile

import pytest
from trace_tools import HEADER, SAMPLE, read, strangers_trace, write

from refimpl.conformance import BrokenRule, check_trace
from refimpl.conformance.pagers.rules import RULES


@pytest.fixture
def verdict(tmp_path):
    """The wrong line's number and the rule, or None."""

    def judge(lines):
        try:
            assert check_trace(write(tmp_path / "trace", lines)) == len(lines) - 1
        except BrokenRule as broken:
            return broken.line, broken.rule

    return judge


def test_any_placement_and_any_order_among_ties_is_accepted(verdict):
    assert {verdict(strangers_trace(seed)) for seed in range(200)} == {None}


def test_the_sample_of_version_1_is_valid(verdict):
    assert verdict(read(SAMPLE)) is None


def moves(lines):
    return [(number, line) for number, line in enumerate(lines, 1) if "block" in line]


def test_every_wrong_field_of_every_move_is_found_on_its_own_line(verdict):
    lines = read(SAMPLE)
    for number, line in moves(lines):
        for change in [{"chunk": 99}, {"block": -1}, {"block": 99}, {"position": line["position"] + 1}]:
            assert verdict([*lines[: number - 1], line | change, *lines[number:]])[0] == number, (line, change)


def test_every_missing_or_repeated_move_is_found_at_once(verdict):
    lines = read(SAMPLE)
    for number, line in moves(lines):
        alike = len([*takewhile(lambda other, line=line: other["event"] == line["event"], lines[number:])])
        assert number <= verdict(lines[: number - 1] + lines[number:])[0] <= number + alike, line  # any may come first
        assert verdict(lines[:number] + lines[number - 1 :])[0] == number + 1, line


def move(event, position, chunk, block, **more):
    return {"event": event, "position": position, "chunk": chunk, "block": block, **more}


def reselect(*scores, **more):
    return {"event": "reselect", "position": 30, "scores": list(scores), **more}


def at(position, event, **more):
    return {"event": event, "position": position, **more}


# Chunks 0 and 3 to 7 are resident, of which 3 and 4 are unprotected, and 1 and 2 are on the host.
START = [
    HEADER | {"tau": 2},
    *(move("open", 4 * chunk, chunk, chunk) for chunk in range(6)),
    move("page_out", 24, 1, 1, digest="one"),
    move("open", 24, 6, 1),
    move("page_out", 28, 2, 2),
    move("open", 28, 7, 2),
]
PIN, FOR_1_AND_4 = at(30, "pin", start=4, stop=5), reselect(0, 9, 1, 2, 8, 0, 0, 0)
LAST_LINE_BREAKS = [
    ("pool-size", [at(30, "pin", start=0, stop=2**50)]),
    ("pool-size", [at(30, "pin", start=16, stop=17), PIN]),
    ("position", [at(33, "generate")]),
    ("position", [move("page_out", 32, 3, 3), move("open", 32, 8, 3), at(31, "generate")]),
    ("block", [move("open", 32, 8, 3)]),
    ("block", [move("page_out", 32, 3, 3), move("open", 32, 8, 4)]),
    ("cause", [move("page_out", 30, 3, 3)]),
    ("cause", [move("page_out", 32, 3, 3)]),
    ("cause", [move("page_in", 30, 1, 3)]),
    ("protected", [move("page_out", 32, 0, 0)]),
    ("protected", [move("page_out", 32, 6, 1)]),
    ("protected", [at(30, "pin", start=12, stop=13), move("page_out", 32, 3, 3)]),
    ("victim", [move("page_out", 32, 4, 4)]),
    ("victim", [reselect(0, -9, -9, -1, -2, 0, 0, 0), move("page_out", 32, 5, 5)]),
    ("victim", [reselect(0, None, None, "-inf", None, 0, 0, 0), move("page_out", 32, 3, 3)]),
    ("victim", [PIN, move("page_out", 30, 4, 4)]),
    ("reselect", [reselect(1, 2, 3)]),
    ("reselect", [FOR_1_AND_4]),
    ("reselect", [FOR_1_AND_4, move("page_out", 30, 4, 4)]),
    ("reselect", [FOR_1_AND_4, move("page_in", 30, 1, 3)]),
    ("reselect", [FOR_1_AND_4, move("page_out", 30, 3, 3), move("page_in", 30, 2, 3)]),
    ("reselect", [reselect(0, 9, 1, 1, 1, 0, 0, 0), move("page_out", 30, 3, 3), move("page_in", 30, 2, 3)]),
    ("reselect", [FOR_1_AND_4, move("page_out", 32, 3, 3)]),
    ("reselect", [at(30, "restore", scored=[99], scores=[1])]),
    ("position", [at(30, "generate"), at(30, "generate")]),
    (
        "countdown",
        [at(29, "countdown", tokens=2), reselect(0, 0, 0, 1, 1, 0, 0, 0, lookahead=True), at(31, "generate")],
    ),
    ("pin", [PIN, move("page_out", 32, 3, 3)]),
    ("pin", [PIN, at(31, "generate")]),
    ("rewind", [at(27, "rewind")]),
    ("rewind", [at(30, "pin", start=0, stop=1), at(29, "rewind")]),
    ("countdown", [at(29, "countdown", tokens=1)]),
    ("countdown", [at(29, "countdown", tokens=2), at(30, "generate"), reselect(0, 0, 0, 1, 1, 0, 0, 0)]),
    ("countdown", [at(29, "countdown", tokens=2), *(at(position, "generate") for position in (30, 31, 32))]),
    ("round-trip", [PIN, move("page_out", 30, 3, 3), move("page_in", 30, 1, 3, digest="other")]),
]


@pytest.mark.parametrize(("rule", "lines"), LAST_LINE_BREAKS)
def test_each_rule_can_be_broken(verdict, rule, lines):
    assert verdict(START + lines) == (len(START + lines), rule)


@pytest.mark.parametrize(("rule", "lines"), LAST_LINE_BREAKS)
def test_a_free_choice_of_victim_waives_no_other_rule(verdict, rule, lines):
    lines = [START[0] | {"victim": "any"}, *START[1:], *lines]
    # Those that end in a page_out still owe its cause, and so go wrong once that is found missing.
    assert (verdict(lines)[1] == rule) == (rule != "victim")


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ([reselect(0, -9, -9, -1, -2, 0, 0, 0)], "chunk 5 (no score: it was protected at the last reselect)"),
        (
            [
                reselect(0, -9, -9, -1, -2, 0, 0, 0),
                *(
                    move(event, 4 * chunk, mover, block)
                    for chunk, leaver, block in [(8, 4, 4), (9, 3, 3), (10, 5, 5)]
                    for event, mover in [("page_out", leaver), ("open", chunk)]
                ),
            ],
            "chunk 8 (no score: it opened after the last reselect)",
        ),
    ],
)
def test_a_wrong_victim_without_a_score_is_told_why_it_has_none(tmp_path, before, words):
    wrong = move("page_out", 32, 5, 5) if len(before) == 1 else move("page_out", 44, 8, 4)
    with pytest.raises(BrokenRule) as broken:
        check_trace(write(tmp_path / "trace", [*START, *before, wrong]))
    assert broken.value.rule == "victim" and words in broken.value.found


def test_no_rule_is_left_untried():
    assert {rule for rule, _ in LAST_LINE_BREAKS} == set(RULES)


def test_a_header_or_a_restore_can_break_a_rule(verdict):
    assert verdict([HEADER | {"blocks": 4}]) == verdict([HEADER | {"tail": 0}]) == (1, "pool-size")
    without_the_sink = [move("page_in", 30, chunk, chunk - 2) for chunk in range(2, 8)]
    assert verdict([HEADER, at(30, "restore"), *without_the_sink]) == (2, "protected")


def test_the_command_names_the_line_the_rule_and_what_was_expected(kvflash, tmp_path):
    status, out, _ = kvflash("check", write(tmp_path / "trace", [*START, move("page_out", 32, 4, 4)]))
    assert status == 1 and out.startswith("line 12 breaks the rule `victim`")
    assert "expected: a page_out of chunk 3" in out
