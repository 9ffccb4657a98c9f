import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """Chromium, headless, with no errands of its own on the network."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium; run `make system-packages`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
