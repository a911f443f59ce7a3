"""Opens the chart of a run with an installed `det-lite`. .ci/check-package.sh runs it."""

import pathlib
import re
import sys
import tempfile

from tests.support.browser import chromium
from tests.support.processes import Job


def main(program, run):
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        with Job(pathlib.Path(folder), "ui", "--port", 0, command=[program]) as server:
            server.wait_for("Ctrl-C")
            page = browser.new_page()
            page.goto(re.search(r"http://127.0.0.1\S+", server.output)[0])
            page.get_by_role("link", name=run, exact=True).click()
            page.get_by_role("region", name="loss").locator("canvas").wait_for()


if __name__ == "__main__":
    main(*sys.argv[1:])
