"""A layer's page in Chromium, against the numbers that were written."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import expect

from gradsight._core.errors import GradsightWarning
from gradsight._store.reader import Reader
from gradsight._viewer import page as exporter
from tests.synthetic import Recording, states

pytestmark = pytest.mark.slow

STEPS = 20
DEAD = [1, 4]
SIZES = np.array([3.0, 1.0, 5.0, 2.0, 6.0, 4.0])  # of each neuron's output
WIDE = np.outer([-1, 1], np.logspace(-10, 0, 50)).ravel()
NARROW = np.linspace(0.99, 1.01, 100)
HOSTILE = "<img src=x>"
BLACK = [0, 0, 0, 255]


def tensors(step, scale):
    output = np.tile(SIZES * scale, (4, 1))
    output[:, DEAD] *= step < 10
    broken = np.ones((2, 3))
    broken[0, :2] = np.nan if step >= 12 else 1
    return {
        ("hidden", "activation"): output,
        ("hidden", "activation_grad"): np.ones((4, 6)),
        ("hidden/kernel", "weight"): NARROW + step / 1024,
        ("hidden/kernel", "weight_grad"): WIDE,
        ("rnn", "activation"): np.ones((1, 1)),
        ("rnn", "state_grad"): states((step + 1) * 0.25 ** np.arange(7, -1, -1)),
        (HOSTILE, "activation"): broken,
    }


def begin(dir, scale=1, **options):
    recording = Recording(dir, **options)
    recording.recorder.describe("hidden/kernel", layer="hidden")
    with pytest.warns(GradsightWarning, match="non-finite"):
        for step in range(STEPS):
            recording.step(tensors(step, scale), loss=1 / (step + 1) if step < 12 else np.nan)
    return recording


@pytest.fixture(scope="module")
def url(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with begin(folder / "before", elements="hidden/kernel[0]"), begin(folder / "after", scale=2):
        pass
    return serve(folder / "before", folder / "after")


def plot(page, title):
    return page.get_by_role("figure", name=title, exact=True).locator(".plot")


def point(area, across, down=0.5):
    box = area.bounding_box()
    return {"x": across * box["width"], "y": down * box["height"]}


def hover(area, across, down=0.5):
    area.hover(position=point(area, across, down))
    return area.page.get_by_role("tooltip").inner_text()


def at(step):
    return (step + 0.5) / STEPS


def numbers(pattern, text):
    return [float(number) for number in re.search(pattern, text).groups()]


def colours(area, across, rows):
    """The pixel in the middle of each row of a heat map."""
    area.hover()  # waits until it is laid out and painted
    return area.locator("canvas").evaluate(
        """(canvas, [across, rows]) => Array.from({ length: rows }, (_, row) => [
            ...canvas.getContext("2d")
                .getImageData(across * canvas.width, (row + 0.5) / rows * canvas.height, 1, 1).data
        ])""",
        [across, rows],
    )


def row_labels(page, section):
    return page.locator(f"#layer-{section} .row-labels > div")


def test_statistics_and_elements_give_the_written_numbers_of_both_runs(page, url):
    page.goto(f"{url}#layer=hidden")
    text = hover(plot(page, "output"), at(3))
    rms = np.sqrt(np.mean(SIZES**2))
    assert numbers(r"before: (\S+)\s+\S*after: (\S+)", text) == pytest.approx([rms, 2 * rms])

    text = hover(page.locator("#layer-elements .plot").first, at(8))
    assert numbers(r"\[0\] \S*before: (\S+)", text) == pytest.approx([0.99 + 8 / 1024])

    page.get_by_role("button", name="share of zeros").press("Enter")
    text = hover(plot(page, "output"), at(15))
    assert numbers(r"before: (\S+)", text) == pytest.approx([2 / 6])
    expect(page.get_by_role("button", name="share of zeros")).to_be_focused()

    page.goto(f"{url}#layer=hidden&run=1")
    expect(page.locator("#layer-elements")).to_contain_text('elements="hidden/kernel[0]"')


def test_dead_neurons_come_first_and_are_counted_drawn_and_sorted(page, url):
    page.goto(f"{url}#layer=hidden")
    first = page.locator(".layer-section").first
    expect(first).to_contain_text("2 of 6 neurons are dead (33.3%): 1, 4.")
    expect(row_labels(page, "neurons")).to_have_text(list("142503"))
    area = plot(page, "output by neuron")
    assert BLACK not in colours(area, at(9), 6)
    assert [pixel == BLACK for pixel in colours(area, at(10), 6)] == [True] * 2 + [False] * 4
    assert (
        hover(area, at(9), 1.5 / 6)
        == "neuron 4 (dead from step 10), step 9: RMS 6, mean 6, 0% zeros"
    )

    page.get_by_role("button", name="index").click()
    assert [row for row, pixel in enumerate(colours(area, at(10), 6)) if pixel == BLACK] == DEAD
    expect(page.locator(".layer-dead")).to_have_count(2)
    page.get_by_role("button", name="size").click()
    expect(page).to_have_url(re.compile("sort=size"))
    page.reload()
    expect(row_labels(page, "neurons")).to_have_text(list("250431"))


@pytest.mark.parametrize(("kind", "values"), [("weight", NARROW), ("weight_grad", WIDE)])
def test_the_value_axis_spreads_narrow_and_wide_values_alike(page, url, kind, values):
    page.goto(f"{url}#layer=hidden&step=0&histogramOf=hidden/kernel&histogramKind={kind}")
    readings = page.locator(".layer-bars").evaluate(
        """(bars) => [...bars.querySelectorAll(".layer-bar")].map(() => {
            bars.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" }));
            return document.querySelector(".tooltip").textContent;
        })"""
    )
    filled = [re.sub(r"at (\S+)", r"from \1 to \1", text) for text in readings]
    assert len(filled) >= 20
    for text in filled:
        count, low, high = numbers(r"(\d+) values? from (\S+) to (\S+)", text)
        slack = 1e-8 * np.abs(values)  # the page shows nine digits
        assert count == np.sum((values >= low - slack) & (values <= high + slack)) <= 10
    ranges = [numbers(r"(\d+) values? from (\S+) to (\S+)", text) for text in filled]
    assert sum(count for count, _, _ in ranges) == len(values)
    assert all(one[2] <= other[1] for one, other in pairwise(ranges))
    assert numbers(r"from (\S+)", filled[0]) == [values.min()]
    assert numbers(r"to (\S+)", filled[-1]) == [values.max()]


def test_exact_zeros_have_a_bar_of_their_own_that_follows_the_cursor(page, url):
    page.goto(f"{url}#layer=hidden")
    area = plot(page, "output")
    for step, words in {15: "8 values at 0", 2: "no values at 0"}.items():
        area.click(position=point(area, at(step)))
        expect(page.locator(".layer-histogram h3")).to_have_text(f"output at step {step}")
        assert hover(page.locator(".at-zero"), 0.5) == words


def test_a_recurrent_layer_opens_on_its_gradient_through_time(page, url):
    page.goto(f"{url}#layer=rnn")
    expect(page.locator(".layer-section").first).to_have_id("layer-time")
    area = plot(page, "state gradient over training")
    greens = [green for _, green, _, _ in colours(area, at(5), 8)]
    assert greens == sorted(set(greens), reverse=True)
    assert hover(area, at(5), 2.5 / 8) == "time 5, step 5: norm 0.375"
    area.click(position=point(area, at(3)))
    assert "step 3: 0.25" in hover(plot(page, "state gradient at step 3"), 5.5 / 8)


def test_nans_are_named_and_a_name_stays_text(page, url):
    page.goto(f"{url}#layer={HOSTILE}")
    expect(page.locator(".layer-heading h2")).to_have_text(HOSTILE)
    expect(page.locator(".layer-page .finding").first).to_contain_text("non-finite")
    expect(page.locator("#layer-statistics")).to_contain_text("2 NaNs at step 12")
    assert "before: NaN" in hover(plot(page, "output"), at(12))
    assert page.locator("img").count() == 0


def test_an_exported_page_says_what_it_lacks(page, tmp_path):
    with begin(tmp_path / "run"):
        pass
    text = exporter.page(Reader(tmp_path / "run"))
    whole = re.search(r'id="gradsight-data">(.*?)</script>', text, re.DOTALL)[1]
    data = json.loads(whole)
    data["runs"][0]["thinned"] = "Thinned to fit."
    del data["answers"]["layer/0/adam/rnn"]
    for tensor in data["answers"]["layer/0/adam/hidden"]["tensors"]:
        tensor.update(histograms=None, neurons=None)
    (path := tmp_path / "page.html").write_text(text.replace(whole, json.dumps(data)), "utf-8")

    page.goto(f"{path.as_uri()}#layer=hidden")
    expect(page.locator("#layer-histograms")).to_contain_text("thinned, and holds no histograms")
    expect(page.locator("#layer-neurons")).to_contain_text("thinned, and holds no values by neuron")
    page.goto(f"{path.as_uri()}#layer=rnn")
    expect(page.locator(".layer-page")).to_contain_text("thinned, and holds no numbers")


def test_the_page_follows_a_live_run_and_a_zoom(page, serve, tmp_path):
    with begin(tmp_path / "live") as recording:
        recording.recorder.flush()
        page.goto(f"{serve(tmp_path / 'live')}#layer=hidden")
        heading = page.locator(".layer-histogram h3")
        expect(heading).to_have_text("output at step 19")
        recording.step(tensors(STEPS, 1), loss=0.01)
    expect(heading).to_have_text("output at step 20", timeout=15_000)

    area = plot(page, "output")
    area.drag_to(area, source_position=point(area, 0.1), target_position=point(area, 0.4))
    expect(heading).to_have_text("output at step 8")
    expect(page.locator("#layer-neurons")).to_contain_text("2 of 6 neurons are dead")
    expect(page.locator(".deaths li")).to_have_text(["from step 10: 1, 4"])
