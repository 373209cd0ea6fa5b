"""The server's live page in a real browser, when it cannot get its figures."""

import signal

import pytest
from browser import chromium
from selenium.webdriver.common.by import By
from server_tools import serving, wait_until

pytestmark = pytest.mark.slow


def test_the_page_tells_a_wrong_key_from_a_server_that_hangs_or_stops(talking):
    with serving(talking, "--device", "cpu", "--api-key", "k3y") as server, chromium() as window:

        def says(what, figures):
            wait_until(lambda: window.find_element(By.ID, "what").text == what)
            faded = window.find_element(By.TAG_NAME, "main").value_of_css_property("opacity") != "1"
            assert faded == (figures != "live")
            assert ("These figures are old" in window.find_element(By.ID, "why").text) == (figures == "old")

        window.get(server.url)
        field = window.find_element(By.ID, "key")
        for key in ("key", "ключ"):  # the second has characters that no header can hold
            says("The server needs its API key", figures="none")
            field.send_keys(key)
            says("Wrong key", figures="none")
            field.clear()
        field.send_keys("k3y")
        says("Idle", figures="live")

        server.process.send_signal(signal.SIGSTOP)
        says("The server does not answer", figures="old")
        server.process.send_signal(signal.SIGCONT)
        says("Idle", figures="live")
        server.process.kill()
        says("The server does not answer", figures="old")
