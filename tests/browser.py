"""Headless Chromium, for the tests that need a real browser."""

import os
import shutil
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from selenium import webdriver

QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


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
