"""How soon the viewer shows a run from large_run.py: python benchmarks/viewer_start.py FOLDER

Times count from when it has printed its address. Chromium is running by then, on the same cores.
"""

import re
import shutil
import subprocess
import sys
import time

from playwright.sync_api import sync_playwright

STARTS = 5
SHOWN = {"map": ".layers canvas", "findings": '[aria-label="Findings"][aria-busy="false"]'}
WAIT_FOR_EACH = """(selectors) => Promise.all(selectors.map((selector) => new Promise((resolve) => {
    const look = () =>
        document.querySelector(selector) ? resolve(Date.now() / 1000) : setTimeout(look, 20);
    look();
})))"""

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for _ in range(STARTS):
        page = browser.new_page()
        command = [sys.executable, "-m", "gradsight", "view", "--port", "0", sys.argv[1]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            address, start = re.search(r"http\S+", server.stdout.readline())[0], time.time()
            page.goto(address)
            times = page.evaluate(WAIT_FOR_EACH, list(SHOWN.values()))
            print(
                ", ".join(f"{x} {end - start:.1f} s" for x, end in zip(SHOWN, times, strict=True))
            )
            page.close()
            server.terminate()
