"""The page and an export in a stock Firefox, which Playwright cannot drive. WebDriver BiDi can."""

import json
import os
import re
import shutil
import subprocess
from itertools import count

import pytest
from websockets.sync.client import connect

from gradsight._store.reader import Reader
from gradsight._viewer import page as exporter
from tests.synthetic import write_stack

pytestmark = pytest.mark.slow

VISIT = """(async () => {
    const found = async (selector) => {
        while (!document.querySelector(selector)) await new Promise((go) => setTimeout(go, 50));
        await new Promise((go) => setTimeout(go, 100));
        return document.querySelector(selector);
    };
    await found('[aria-label="Findings"][aria-busy="false"]');
    const { width } = await found(".layers canvas");
    const pixel = (await found(".layers canvas")).getContext("2d").getImageData(width / 2, 2, 1, 1);
    const seen = [document.querySelectorAll(".layers .name").length, pixel.data[3]];
    (await found(".block-grid a")).click();
    seen.push((await found(".layer-histogram h3")).textContent);
    return JSON.stringify([...seen, document.getElementById("problem").textContent]);
})()"""


@pytest.fixture
def firefox(tmp_path):
    """Sends it a command, and gives the result. An error in the page fails the test."""
    if not (path := shutil.which("firefox") or shutil.which("firefox-esr")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no firefox on the PATH")
    (profile := tmp_path / "profile").mkdir()
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')
    command = [path, "--headless", "--remote-debugging-port=0", "--profile", profile]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(filter(None, (re.search(r"ws://\S+", x) for x in process.stderr)))[0]
            with connect(f"{address}/session", proxy=None) as socket:
                numbers = count()

                def send(method, **params):
                    socket.send(
                        json.dumps({"id": next(numbers), "method": method, "params": params})
                    )
                    while (answer := json.loads(socket.recv(60)))["type"] == "event":
                        assert answer["params"]["level"] != "error", answer["params"]["text"]
                    return answer["result"]

                send("session.new", capabilities={})
                send("session.subscribe", events=["log.entryAdded"])
                yield send
        finally:
            process.terminate()


def test_the_page_and_an_export_are_drawn(firefox, serve, tmp_path):
    run = write_stack(tmp_path / "run")
    (file,) = exporter.export(Reader(run), tmp_path / "page.html")
    for address in (serve(run), file.as_uri()):
        tab = firefox("browsingContext.create", type="tab")
        firefox("browsingContext.navigate", **tab, url=address, wait="complete")
        seen = firefox("script.evaluate", expression=VISIT, target=tab, awaitPromise=True)
        assert json.loads(seen["result"]["value"]) == [14, 255, "output at step 2", ""]
