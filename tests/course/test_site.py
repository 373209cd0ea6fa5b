"""The site in a real browser, opened from its folder: a lesson's page, its notebook, search, phones and the dark."""

import io
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from browser import PHONE, chromium, dark_system, in_view, screen
from matplotlib.image import imread
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(site):
    return site / "tutorials/paging/02_page_table.html"


@pytest.fixture(scope="module")
def browser():
    with chromium() as window:
        yield window


@pytest.fixture
def tab(browser):
    yield browser
    browser.switch_to.default_content()
    assert browser.get_log("browser") == []


@pytest.fixture
def window(tab, page):
    tab.get(page.as_uri())
    return tab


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
    assert "Which chunk each block holds" in picture.get_attribute("alt")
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


def links_in(notebook):
    prose = [cell["source"] for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == "markdown"]
    return re.findall(r"\]\((?!http)([^)#]+\.\w+)", "".join(map("".join, prose)))


def test_a_notebooks_links_lead_to_notebooks_and_pages(site):
    links = {(book.parent / link).resolve() for book in site.rglob("*.ipynb") for link in links_in(book)}
    not_built = {link for link in links if link.suffix == ".ipynb" and not link.exists()}  # this site has few lessons
    assert [link for link in links - not_built if not link.exists()] == [] and len(links - not_built) > 5
    scripts = [Path(__file__).parents[2] / link.relative_to(site).with_suffix(".py") for link in not_built]
    assert scripts and all(script.exists() for script in scripts)


def test_the_notebook_is_downloaded_and_its_links_lead_back_to_the_site(window, page, tmp_path):
    window.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    window.find_element(By.LINK_TEXT, "This lesson as a notebook").click()
    saved = tmp_path / "02_page_table.ipynb"
    WebDriverWait(window, 60, 0.05).until(lambda _: saved.exists() and saved.stat().st_size)
    assert window.current_url == page.as_uri()
    built = links_in(page.with_suffix(".ipynb"))
    assert [Path(urlsplit(link).path) for link in links_in(saved)] == [
        (page.parent / link).resolve().with_suffix(".html") for link in built
    ]


def test_search_finds_a_lesson_with_no_server(window):
    window.find_element(By.CSS_SELECTOR, ".md-search__input").send_keys("page table")
    found = WebDriverWait(window, 60, 0.1).until(lambda _: texts(window, ".md-search-result__link h1"))
    assert "2. The page table" in found[:3]


def test_the_home_page_opens_with_the_course(tab, site):
    with screen(tab, *PHONE):
        tab.get((site / "index.html").as_uri())
        assert in_view(tab, ".md-button--primary")
    first = min((Path(__file__).parents[2] / "tutorials/start").glob("[0-9]*.py"))
    link = tab.find_element(By.LINK_TEXT, "Begin the course").get_attribute("href")
    assert link == (site / "tutorials/start" / first.with_suffix(".html").name).as_uri()


def test_formulas_are_typeset_and_no_page_loads_from_the_network(tab, site):
    tab.get((site / "tutorials/kernels/04_qk_scores.html").as_uri())
    formula = tab.find_element(By.CSS_SELECTOR, "math[display=block]")
    assert formula.size["height"] > 10 and "cos" in formula.text
    assert not re.search(r"\\frac|\$", texts(tab, "article")[0])
    loads = re.compile(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//')
    assert [page for page in site.rglob("*.html") if loads.search(page.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("lesson", ["paging/02_page_table", "kernels/02_cooperation"])
def test_on_a_phone_nothing_is_shrunk_past_reading(tab, site, lesson):
    fits = "return document.documentElement.scrollWidth <= innerWidth"
    with screen(tab, *PHONE):
        tab.get((site / f"tutorials/{lesson}.html").as_uri())
        picture = tab.find_element(By.CSS_SELECTOR, "article img")
        assert picture.size["width"] > 0.75 * picture.get_property("naturalWidth") and tab.execute_script(fits)
        assert picture.find_element(By.XPATH, "..").get_attribute("href") == picture.get_attribute("src")
        tab.switch_to.frame(tab.find_element(By.TAG_NAME, "iframe"))
        parts = tab.find_elements(By.CSS_SELECTOR, "main section, #ledger")
        assert tab.execute_script(fits) and min(part.size["width"] for part in parts) > 2 / 3 * PHONE[0]


def test_a_dark_system_darkens_the_page_its_pictures_and_its_steppers(tab, page, site):
    def drawn(selector):
        """Its pixels inside any border, once it shows something. A frame is not painted until it is in view."""
        shot = tab.find_element(By.CSS_SELECTOR, f"article {selector}").screenshot_as_png
        pixels = imread(io.BytesIO(shot))[3:-3, 3:-3, :3]
        return [pixels] if np.ptp(pixels) > 0.2 else None

    def brightness():
        shots = []
        for address, selectors in [(page, ["h1", "img", "iframe"]), (kernels, ["iframe"])]:
            tab.get(address.as_uri())
            for selector in selectors:
                shots += WebDriverWait(tab, 60, 0.1).until(lambda _, selector=selector: drawn(selector))
        return [np.median(shot) for shot in shots]

    kernels = site / "tutorials/kernels/02_cooperation.html"
    assert min(brightness()) > 0.7
    with dark_system(tab):
        assert max(brightness()) < 0.3
