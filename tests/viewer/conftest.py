import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

OFFLINE = ["background-networking", "component-update", "sync", "quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in OFFLINE]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """Fails the test on any error in the console, but for a server's being away."""
    errors = []
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    yield page
    seen = [
        each for each in errors if "ERR_CONNECTION" not in each
    ]  # closing cuts off the requests under way
    page.close()
    assert seen == []


@pytest.fixture(scope="module")
def serve():
    """Starts `gradsight view` on some runs, and gives its address."""
    with ExitStack() as servers:

        def start(*dirs, port=0):
            command = [sys.executable, "-m", "gradsight", "view", "--port", port, *dirs]
            server = start.latest = subprocess.Popen(
                list(map(str, command)), stdout=subprocess.PIPE, text=True
            )
            servers.enter_context(server)
            servers.callback(server.terminate)
            return next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout)))[0]

        yield start
