"""Headless Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

# Without these, Chromium contacts its makers at every start.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "chromium is not installed: run .ci/install-browser.sh"
    with sync_playwright() as playwright:
        with contextlib.closing(playwright.chromium.launch(executable_path=program, args=FLAGS)) as browser:
            yield browser
