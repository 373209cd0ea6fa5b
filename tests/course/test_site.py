"""A lesson's page on the site, in a real browser: its folds, its links, and the trace stepper in it."""

import json

import pytest
from browser import chromium
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from site_tools import lesson_page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return lesson_page("paging/02_*.py", tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as window:
        yield window


@pytest.fixture
def window(browser, page):
    browser.get(page.as_uri())
    yield browser
    browser.switch_to.default_content()
    assert browser.get_log("browser") == []


def texts(window, selector):
    return [element.text for element in window.find_elements(By.CSS_SELECTOR, selector)]


def test_an_answer_is_hidden_until_it_is_opened(window):
    giveaways = ["table.slot(24) == 4", "Event(kind='open', chunk=6, block=1)", "Chunk 1 leaves"]  # code, output, prose
    (lesson,) = texts(window, "article")
    assert "Which chunk leaves when position 24 arrives" in lesson and not any(each in lesson for each in giveaways)
    window.find_element(By.CSS_SELECTOR, "details.question > summary").click()
    assert all(each in texts(window, "article")[0] for each in giveaways)


def test_a_picture_is_shown_and_its_code_is_not(window):
    picture = window.find_element(By.CSS_SELECTOR, "article img")
    assert picture.is_displayed() and picture.get_property("naturalWidth") > 500
    assert "def in_block" not in texts(window, "article")[0]
    window.find_element(By.CSS_SELECTOR, "details.quote > summary").click()
    assert "def in_block" in texts(window, "article")[0]


@pytest.mark.parametrize(("link", "code"), [("pager.py", "class Pager:"), ("A solution", "def position_in")])
def test_a_link_to_source_leads_to_a_listing(window, link, code):
    window.get(window.find_element(By.LINK_TEXT, link).get_attribute("href"))
    assert code in texts(window, "article")[0]


def test_the_stepper_tells_the_lessons_story_and_leaves_the_page_still(window):
    assert window.execute_script("return scrollY") == 0
    frame = window.find_element(By.TAG_NAME, "iframe")
    window.execute_script("scrollBy(0, arguments[0].getBoundingClientRect().top - innerHeight + 250)", frame)
    place = window.execute_script("return scrollY")  # the buttons are in view, and the later chunks' rows are not

    window.switch_to.frame(frame)
    assert texts(window, "#pool button") == ["free"] * 6
    window.find_element(By.ID, "reselect").click()
    assert "Reselect, at position 40" in texts(window, "#what")[0]
    assert texts(window, "#pool button") == list("067895") and texts(window, ".score")[2] == "0.900"
    window.find_element(By.ID, "forward").click()
    window.find_element(By.ID, "forward").send_keys(Keys.RIGHT)
    assert "Chunk 2 comes back, into block 1" in texts(window, "#what")[0]
    window.find_element(By.ID, "last").click()
    assert texts(window, "#pool button") == ["0", "11", "12", "8", "9", "10"]

    window.switch_to.default_content()
    assert window.execute_script("return scrollY") == place


def test_the_notebook_has_the_stepper_and_the_folds_too(page):
    cells = json.loads(page.with_suffix(".ipynb").read_text(encoding="utf-8"))["cells"]
    assert sum("srcdoc=" in str(cell.get("outputs")) for cell in cells) == 1
    assert sum(cell["metadata"]["jupyter"]["outputs_hidden"] for cell in cells) == 4
