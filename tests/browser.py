"""Headless Chromium, for the tests that need a real browser."""

import os
import shutil
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from selenium import webdriver

QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
PHONE = 375, 667


@contextmanager
def chromium():
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    driver = shutil.which("chromedriver")
    assert browser and driver, "these tests need Chromium and chromedriver on the PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # for whom Chromium has no sandbox
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["headless", "window-size=1280,860", f"user-data-dir={profile}", *QUIET.split()]
        for flag in flags + ["no-sandbox"] * as_root:
            options.add_argument(f"--{flag}")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as window:
            yield window


@contextmanager
def screen(window, width, height):
    """Chromium will not make a window as narrow as a phone, but it can act as one."""
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    window.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        yield
    finally:
        window.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@contextmanager
def dark_system(window):
    window.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    )
    try:
        yield
    finally:
        window.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def in_view(window, selector):
    """Is this element what one sees at its own middle?"""
    script = """const element = document.querySelector(arguments[0]), box = element.getBoundingClientRect();
        return document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2) === element"""
    return window.execute_script(script, selector)
