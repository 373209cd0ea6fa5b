"""The page that steps through a trace, in a real browser."""

import pytest
from browser import PHONE, chromium, in_view, screen
from selenium.webdriver import ActionChains, Keys
from trace_tools import SAMPLE, read, write

from refimpl.conformance.pagers.judge import Judge
from refimpl.conformance.pagers.trace_format import open_trace
from refimpl.conformance.pagers.trace_page import write_page
from refimpl.paging.page_table import PageTable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def window():
    with chromium() as window:
        yield window


@pytest.fixture
def show(window, tmp_path):
    def show(lines):
        write_page(write(tmp_path / "trace", lines), tmp_path / "page.html")
        window.get((tmp_path / "page.html").as_uri())

    yield show
    assert window.get_log("browser") == []
    assert window.execute_script("return performance.getEntriesByType('resource').length") == 0


def texts(window, selector):
    return window.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def opening(table, chunks):
    """The trace of a text of so many chunks, with no reselect."""
    sizes = {name: getattr(table, name) for name in ("blocks", "chunk", "sinks", "tail")}
    lines = [{"format": "kvflash-trace", "version": 1, **sizes}]
    for position in range(0, chunks * table.chunk, table.chunk):
        events = table.append(table.chunk)
        lines += [
            {"event": kind, "position": position, "chunk": chunk, "block": block} for kind, chunk, block in events
        ]
    return lines


def press(window, key):
    ActionChains(window, duration=0).send_keys(key).perform()


def test_each_step_shows_the_judges_state_forwards_and_backwards(window, show):
    with open_trace(SAMPLE) as (header, lines):
        judge, states = Judge(header), []
        for _, why in judge.follow(lines):
            pool = [str(judge.ledger.chunk_in.get(block, "free")) for block in range(header.blocks)]
            states += [(why, pool, len(judge.ledger.scores))] if why else []

    def shown():
        return texts(window, "#why")[0], texts(window, "#pool button"), len([*filter(None, texts(window, ".score"))])

    show(read(SAMPLE))
    for state in states:
        press(window, Keys.RIGHT)
        assert shown() == state
    for state in reversed(states):
        assert shown() == state
        press(window, Keys.LEFT)
    assert set(texts(window, "#pool button")) == {"free"}


def test_the_slider_the_buttons_and_the_other_keys(window, show):
    def step():
        return int(texts(window, "#what")[0].split()[0])

    show(read(SAMPLE))
    slider = window.find_element("id", "slider")
    last = int(slider.get_attribute("max"))
    slider.click()
    middle = step()
    assert abs(middle - last / 2) <= 1
    press(window, Keys.RIGHT)
    assert step() == int(slider.get_attribute("value")) == middle + 1
    press(window, Keys.END)
    assert step() == last
    window.find_element("id", "first").click()
    press(window, Keys.PAGE_DOWN)
    assert "Reselect" in texts(window, "#what")[0] and texts(window, "#host button")


def test_the_users_text_stays_text(window, show):
    markup = "</script><!--<script>document.title='run'</script><img src=x onerror=alert(1)>&amp; TRACE_AS_JSON \u2028é"
    header, *lines = read(SAMPLE)
    show([header | {"title": markup}, *lines, {"event": "text", "chunk": 2, "text": markup}])
    window.find_elements("css selector", "#chunks tr")[2].click()
    assert texts(window, "#text") == texts(window, "#title") == [markup]
    assert window.title == "A kvflash trace" and not window.find_elements("tag name", "img")


def test_a_chunk_with_no_score_shows_a_dash(window, show):
    table = PageTable(blocks=6, chunk=4, sinks=1, tail=2)
    lines = opening(table, chunks=8)
    show([*lines, {"event": "reselect", "position": 32, "scores": [0, None, 1, 2, 3, 0, 0, 0]}])
    press(window, Keys.END)
    assert texts(window, ".score")[1:5] == ["\N{EN DASH}", "1.00", "2.00", "3.00"]


@pytest.mark.parametrize("size", [(1280, 860), PHONE], ids=["desktop", "phone"])
def test_a_click_shows_the_text_however_long_the_trace(window, show, size):
    lines = opening(PageTable(blocks=100, chunk=4, sinks=1, tail=2), chunks=400)
    with screen(window, *size):
        show([*lines, *({"event": "text", "chunk": chunk, "text": f"words of {chunk}"} for chunk in range(400))])
        press(window, Keys.END)
        for selector, number, chunk in [("#host button", 199, 200), ("#pool button", 0, 0), ("#chunks tr", 390, 390)]:
            window.find_elements("css selector", selector)[number].click()
            assert texts(window, "#text") == [f"words of {chunk}"] and in_view(window, "#text"), selector


def test_a_wrong_trace_opens_at_its_wrong_line(window, show):
    lines = read(SAMPLE)
    number = next(number for number, line in enumerate(lines) if line.get("event") == "page_out")
    show([*lines[:number], lines[number] | {"chunk": 0, "block": 0}, *lines[number + 1 :]])
    assert f"line {number + 1} breaks the rule `protected`" in texts(window, "#why")[0]
