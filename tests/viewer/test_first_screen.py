"""The first screen in Chromium, live and exported."""

import math
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from gradsight._cli import main
from tests.synthetic import Recording

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)></script> é"
LAYERS = ["block/first", "block/second", HOSTILE]
STEPS, SPIKE, NAN = 900, 333, 800
BRIGHTEST, RED = (253, 231, 37), (232, 32, 42)


def take_step(recording, step):
    """Each layer's gradient is a tenth of the next one's, but for one spike and one NaN."""
    sizes = [1e-3, 1e3 if step == SPIKE else 1e-2, math.nan if step == NAN else 1e-1]
    tensors = {
        (name, "activation_grad"): np.full((2, 2), x) for name, x in zip(LAYERS, sizes, strict=True)
    }
    recording.step(tensors, loss=math.nan if step == NAN else 1 / (step + 1))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with warnings.catch_warnings(action="ignore"), Recording(folder) as recording:
        for step in range(STEPS):
            take_step(recording, step)
    return folder


@pytest.fixture(scope="module", params=["live", "exported"])
def address(request, run, serve, tmp_path_factory):
    if request.param == "live":
        return serve(run)
    file = tmp_path_factory.mktemp("page") / "page.html"
    assert (
        CliRunner().invoke(main, ["export", str(run), "--to", "html", "-o", str(file)]).exit_code
        == 0
    )
    return file.as_uri()


def heat(page):
    expect(page.locator(".finding").first).to_be_visible()  # the last answer to come
    return page.locator(".heat .plot")


def colours_along(page, row):
    """The distinct colours of one row of the heat map."""
    script = """(canvas, down) => [...canvas.getContext("2d")
        .getImageData(0, down * canvas.height, canvas.width, 1).data]"""
    pixels = heat(page).locator("canvas").evaluate(script, (row + 0.5) / len(LAYERS))
    return {tuple(pixel) for pixel in np.reshape(pixels, (-1, 4))[:, :3].tolist()}


def test_names_are_whole_text_in_forward_order(page, address):
    page.goto(address)
    expect(page.locator("[data-layer]")).to_have_text(LAYERS)
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("zoom", ["", "#from=300&to=899", "#from=330&to=810"])
def test_a_one_step_spike_and_a_nan_show_at_every_zoom(page, address, zoom):
    page.goto(address + zoom)
    assert BRIGHTEST in colours_along(page, 1)
    assert RED in colours_along(page, 2)
    assert {BRIGHTEST, RED}.isdisjoint(colours_along(page, 0))


def test_hovering_gives_the_value_and_dragging_zooms_into_the_url(page, address):
    page.goto(address)
    box = heat(page).bounding_box()
    x, y = box["x"] + box["width"] / 10, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    expect(page.locator(".tooltip")).to_contain_text(["block/second"])
    assert float(page.locator(".tooltip").inner_text().split()[-1]) == pytest.approx(1e-2)
    page.mouse.down()
    page.mouse.move(x + box["width"] / 10, y)
    page.mouse.up()
    page.wait_for_url(lambda url: "from=" in url)
    view = dict(pair.split("=") for pair in page.url.partition("#")[2].split("&"))
    assert (int(view["from"]), int(view["to"])) == pytest.approx((90, 180), abs=4)


def test_searching_folding_and_the_keyboard(page, address):
    page.goto(address)
    heat(page)
    page.get_by_label("Fold block").click()
    expect(page.locator("[data-layer]")).to_have_text([HOSTILE])
    page.get_by_label("Unfold block").click()
    page.keyboard.press("/")
    page.keyboard.type("second")
    expect(page.locator("[data-layer]")).to_have_text(["block/second"])
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: "layer=block%2Fsecond" in url)


def test_a_finding_leads_to_its_layer_and_step(page, address):
    page.goto(address)
    expect(page.locator(".finding").first).to_contain_text("non-finite")
    page.locator(".finding a").first.click()
    page.wait_for_url(lambda url: f"step={NAN}" in url)


def test_an_empty_run_says_so_and_then_fills_by_itself(page, serve, run, tmp_path):
    with Recording(tmp_path) as recording:
        page.goto(serve(tmp_path, run))
        expect(page.locator("main")).to_contain_text("step", ignore_case=True)
        assert page.locator("canvas").count() == 0
        for step in range(3):
            take_step(recording, step)
        recording.recorder.flush()
        # Its own layers, and under them those of the run that it is compared with.
        expect(page.locator("[data-layer]")).to_have_text(LAYERS * 2, timeout=20_000)
