"""Reading traces: however they were saved, however long, and whatever is in them."""

import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trace_tools import HEADER, SAMPLE, read, write

from refimpl import KVFlashError
from refimpl.conformance import BrokenRule, check_trace
from refimpl.conformance.pagers.trace_format import EVENTS, LONGEST_LINE
from refimpl.conformance.pagers.trace_page import write_page

TEXT, LINES = SAMPLE.read_text(encoding="utf-8"), read(SAMPLE)
SAVED = {
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n")).encode(),
    "no last newline": TEXT.strip().encode(),
    "extra keys": "".join(json.dumps(line | {"ms": [1], "line": "x", "why": 2}) + "\n" for line in LINES).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_it_reads_like_a_clean_one(kvflash, tmp_path, way):
    (tmp_path / "trace").write_bytes(SAVED[way])
    assert kvflash("check", tmp_path / "trace") == kvflash("check", "-", stdin=SAVED[way]) == kvflash("check", SAMPLE)
    assert kvflash("check", SAMPLE)[0] == 0


def test_blank_lines_count_in_a_lines_number(kvflash):
    trace = f'\n{json.dumps(HEADER)}\n\n{{"event": "generate", "position": 1}}\n'
    assert kvflash("check", "-", stdin=trace.encode())[1].startswith("line 4 ")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([], "it is empty"),
        (['{"event": "open"}'], "line 1 is not a header"),
        ([HEADER | {"version": 2}], "version is 2"),
        ([HEADER | {"blocks": 2**40}], '"blocks" must be'),
        ([HEADER, '{"event": "open", "posi'], "line 2 is not JSON"),
        ([HEADER, "[" * 100_000], "nested too deeply"),
        ([HEADER, "9" * 5000], "too long"),
        ([HEADER, "[]"], "not a JSON object"),
        ([HEADER, {"event": "pageout"}], "must be one of open, page_out"),
        ([HEADER, {"event": "open", "position": 0, "chunk": 0}], 'open needs "block"'),
        ([HEADER, {"event": "open", "position": 0, "chunk": True, "block": 0}], '"chunk" must be a whole number'),
        ([HEADER, {"event": "reselect", "position": 0, "scores": ["high"]}], '"scores" must be'),
    ],
)
def test_an_unreadable_trace_gives_one_line_and_status_2(kvflash, lines, words):
    trace = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    status, out, err = kvflash("check", "-", stdin=trace.encode())
    assert (status, out, err.count("\n")) == (2, "", 1) and words in err


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "trace").write_text(json.dumps(HEADER).ljust(LONGEST_LINE) + "\n")
    assert check_trace(tmp_path / "trace") == 0
    (tmp_path / "trace").write_text(json.dumps(HEADER).ljust(LONGEST_LINE + 1) + "\n")
    with pytest.raises(KVFlashError, match="line 1 is longer than"):
        check_trace(tmp_path / "trace")


values = st.recursive(
    st.integers(-2, 60)
    | st.integers()
    | st.none()
    | st.booleans()
    | st.floats()
    | st.text()
    | st.sampled_from([*EVENTS]),
    lambda inner: st.lists(inner, max_size=14),
    max_leaves=14,
)
places = st.integers(0, len(LINES) - 1)


def survives(path):
    for use in (check_trace, lambda trace: write_page(trace, path.with_name("page"))):
        with suppress(BrokenRule, KVFlashError):
            use(path)


@pytest.mark.slow
@settings(max_examples=30 * settings.default.max_examples)
@given(st.data())
def test_spoiled_values_give_a_verdict_or_a_clear_error(tmp_path, data):
    lines = list(LINES)
    for place in data.draw(st.lists(st.just(0) | places, min_size=1, max_size=3)):
        if data.draw(st.booleans()):
            lines[place] = lines[place] | {data.draw(st.sampled_from([*lines[place]])): data.draw(values)}
        else:
            lines.insert(place + 1, LINES[data.draw(places)])
    survives(write(tmp_path / "trace", lines))


@settings(max_examples=10 * settings.default.max_examples)
@given(st.integers(0, len(TEXT)), st.integers(0, 40), st.binary(max_size=8))
def test_spoiled_bytes_give_a_verdict_or_a_clear_error(tmp_path, place, cut, junk):
    (tmp_path / "trace").write_bytes(TEXT.encode()[:place] + junk + TEXT.encode()[place + cut :])
    survives(tmp_path / "trace")


def write_long_trace(path, events, blocks):
    line = '{{"event": "{}", "position": {}, "chunk": {}, "block": {}, "padding": "' + "." * 100 + '"}}\n'
    with path.open("w") as file:
        print(json.dumps(HEADER | {"blocks": blocks, "sinks": 0}), file=file)
        for chunk in range((events + blocks) // 2):
            if chunk >= blocks:
                file.write(line.format("page_out", 4 * chunk, chunk - blocks, chunk % blocks))
            file.write(line.format("open", 4 * chunk, chunk, chunk % blocks))
    return path


@pytest.mark.slow
def test_checking_streams(tmp_path):
    path = write_long_trace(tmp_path / "trace", 20_000, blocks=64)
    tracemalloc.start()
    assert check_trace(path) == 20_000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


@pytest.mark.slow
def test_a_million_events_in_a_vast_pool(tmp_path):
    """A search of the pool at each eviction would take hours."""
    assert check_trace(write_long_trace(tmp_path / "trace", 1_000_000, blocks=100_000)) == 1_000_000
