"""The stepper over a kernel's threads, in its lessons' pages on the site, in a real browser."""

from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("selenium")

from browser import chromium  # noqa: E402
from selenium.webdriver import Keys  # noqa: E402
from selenium.webdriver.common.by import By  # noqa: E402


@pytest.fixture(scope="module")
def window():
    with chromium() as window:
        yield window


@contextmanager
def stepper(window, number):
    """Go into a page's stepper, and give a function that finds its elements."""
    window.switch_to.frame(window.find_elements(By.TAG_NAME, "iframe")[number])
    yield lambda selector: window.find_elements(By.CSS_SELECTOR, selector)
    window.switch_to.default_content()
    assert [entry for entry in window.get_log("browser") if "srcdoc" in entry["message"]] == []


def texts(elements):
    return [element.get_attribute("textContent").strip() for element in elements]


def test_a_tree_sum_barrier_by_barrier(window, site):
    window.get((site / "tutorials/kernels/04_qk_scores.html").as_uri())
    with stepper(window, 0) as find:
        sums = list(range(32))
        assert texts(find("#what")) == ["Step 1 of 6: from the start to barrier 1."]
        assert texts(find("[id^=before] text")) == ["?"] * 32 and not find("#back")[0].is_enabled()
        assert texts(find("#code .ran, #code .barrier")) == ["sums[thread] = x[thread]", "cuda.syncthreads()"]
        for half in (16, 8, 4, 2, 1):
            find("#forward")[0].click()
            assert texts(find("[id^=before] text")) == list(map(str, sums))
            sums[:half] = [sums[cell] + sums[cell + half] for cell in range(half)]
            assert texts(find("[id^=after] text")) == list(map(str, sums))
            assert [len(find(each)) for each in (".busy", "line.read", "g.write")] == [
                half,
                2 * half + (half == 1),
                half,
            ]
        assert texts(find("#log li"))[-1] == "writes out[0] = 496" and not find("#forward")[0].is_enabled()

        find("#back")[0].click()
        find("#thread-1")[0].click()
        assert texts(find("#log li")) == ["reads sums[1] = 120", "reads sums[3] = 136", "writes sums[1] = 256"]
        find("#back")[0].send_keys(Keys.ARROW_DOWN)
        assert texts(find("#chosen")) == ["Thread 2 touches no memory"]
        find("#back")[0].send_keys(Keys.ARROW_LEFT)
        assert texts(find("#what"))[0].startswith("Step 4 of 6") and not find(".race")


def test_a_race_is_shown_inside_a_folded_answer(window, site):
    window.get((site / "tutorials/kernels/02_cooperation.html").as_uri())
    with stepper(window, 0) as find:
        assert texts(find("#name")) == ["reverse"] and not find(".race")
    window.find_element(By.XPATH, "//details[.//iframe]/summary").click()
    with stepper(window, 1) as find:
        assert "A race on 8 cells" in find("#story")[0].text and len(find("[id^=after].race")) == 8
        assert "writes out[0] = ?" in texts(find("#log li"))
