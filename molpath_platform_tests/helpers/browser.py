"""Launch the system's Chromium for a test or a benchmark."""

import shutil
from contextlib import contextmanager

import pytest

_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def launch_chromium():
    """Yield a Playwright browser, or skip the test if Chromium is not installed."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE_FLAGS)
        yield browser
        browser.close()
