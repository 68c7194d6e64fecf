"""What the page must not suggest, and what it must not disturb, in Chromium."""

import math
import os
import re
import time
import warnings

import numpy as np
import pytest
from playwright.sync_api import expect

from gradsight._store.reader import Reader
from gradsight._viewer import page as exporter
from tests.synthetic import Recording, states, write_run
from .test_layer_page import hover, plot, point

pytestmark = pytest.mark.slow


def tensors(step):
    random = np.random.default_rng(step)
    output = random.random((4, 256)) + 1
    output[:, :120:2] *= step < 104 + 8 * (np.arange(60) % 2)
    return {
        ("hidden", "activation"): output,
        ("hidden", "activation_grad"): np.full((4, 256), math.nan if step >= 333 else 1e-3),
        ("hidden2", "activation"): 1 + 1e-9 * step + np.zeros(3),
        ("hidden2", "activation_grad"): np.zeros(3),
        ("rnn", "activation"): [1.0],
        ("rnn", "state_grad"): states([step + 1, 2 * step + 2]),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`failed` has tensors at every 8th step and NaN from 333 on. `healthy` has them at each."""
    folder = tmp_path_factory.mktemp("runs")
    with warnings.catch_warnings(action="ignore"), Recording(folder / "failed") as recording:
        for step in range(504):
            scalars = {"loss": math.nan if step >= 333 else 1 / (step + 1)}
            scalars |= {} if step % 100 else {"val_loss": step / 100}
            recording.step(None if step % 8 else tensors(step), **scalars)
    with Recording(folder / "healthy") as recording:
        for step in range(504):
            names = ("hidden2", "hidden", "out")
            sizes = np.array([1.0, 2.0]) * (step + 1)
            recording.step({(x, "activation"): sizes for x in names}, loss=1 / (step + 1))
    write_run(folder / "short")
    write_run(folder / "short2")
    return folder


@pytest.fixture(scope="module")
def url(serve, folder):
    return serve(folder)


def settle(page, address):
    page.goto(address)
    page.locator(".plot").first.wait_for()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def test_a_step_that_was_not_recorded_is_blank(page, url):
    settle(page, f"{url}#run_name=failed&from=320&to=339&step=333")
    area = page.locator(".layers .plot")
    script = """(canvas, across) => canvas.getContext("2d")
        .getImageData(across * canvas.width, 2, 1, 1).data[3]"""
    assert hover(area, 13.5 / 20, 0.1) == "step 333: no record"
    opacity = {
        x: area.locator("canvas").evaluate(script, (x - 319.5) / 20) for x in (328, 333, 336)
    }
    assert opacity == {328: 255, 333: opacity[333], 336: 255} and opacity[333] < 64
    expect(page.locator(".layers .read-at")).to_have_text("step 333: no record")


@pytest.mark.parametrize("zoom", ["", "&from=400&to=500", "&from=0&to=50"])
def test_the_first_nan_and_each_death_are_the_same_at_any_zoom(page, url, zoom):
    settle(page, f"{url}#run_name=failed&layer=hidden{zoom}")
    expect(page.locator("#layer-statistics .layer-alarm")).to_have_text(
        "First seen: 1,024 NaNs at step 336"
    )
    expect(page.locator("#layer-neurons")).to_contain_text("60 of 256 neurons are dead")
    lists = {104: range(0, 120, 4), 112: range(2, 120, 4)}
    expect(page.locator(".deaths li")).to_have_text(
        [f"from step {step}: {', '.join(map(str, x))}" for step, x in lists.items()]
    )


def test_a_layer_that_no_gradient_reaches_says_so(page, url):
    settle(page, f"{url}#run_name=failed&layer=hidden2")
    expect(page.locator(".layer-page")).to_contain_text("No gradient reaches this layer")
    expect(page.locator(".layer-page")).not_to_contain_text("No neuron is dead")


def test_each_run_has_its_own_verdict_and_only_the_chosen_are_drawn(page, url):
    settle(page, f"{url}#run_name=short")
    card = page.get_by_label("Findings")
    expect(card).to_contain_text("No verdict on short yet: 5 steps are too few")
    expect(card).not_to_have_class(re.compile("clear"))
    expect(page.locator(".layers")).to_have_count(1)
    expect(page.locator(".layers .ticks span").last).to_have_text("4")

    page.get_by_label("Run", exact=True).select_option("healthy")
    expect(card).to_have_class(re.compile("clear"))
    page.get_by_text("Compare with").click()
    page.get_by_role("checkbox", name="failed").check()
    expect(card.locator("h2")).to_have_text("No problems found in healthy")
    expect(card.locator(".verdict")).to_contain_text("failed: error, non-finite")
    expect(card).not_to_have_class(re.compile("clear"))
    expect(page.locator(".layers h3")).to_have_text(["Layers of healthy", "Layers of failed"])


def test_a_search_stays_in_its_run_prefers_the_exact_name_and_frees_the_keys(page, url):
    settle(page, f"{url}#run_name=healthy&compared=failed")
    page.get_by_label("Search layers").fill("out")
    expect(page.locator(".layers")).to_have_count(1)
    page.get_by_label("Search layers").fill("hidden")
    page.keyboard.press("Enter")
    expect(page).to_have_title("hidden · healthy · gradsight")
    page.keyboard.press("+")
    expect(page).to_have_url(re.compile(r"from=\d+.*search=hidden(&|$)"))
    page.go_back()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_hidden()
    expect(page).to_have_title("hidden · healthy · gradsight")


def test_a_scalar_outlasts_a_zoom_between_its_points(page, url):
    settle(page, f"{url}#run_name=failed&scalar=val_loss&from=120&to=150")
    assert hover(plot(page, "val_loss"), 0.5).split() == ["step", "100", "val_loss:", "1"]


@pytest.mark.parametrize(("is_served", "step"), [(True, 41), (True, 40), (False, 41)])
def test_a_histogram_is_of_the_cursors_step(page, url, folder, tmp_path, is_served, step):
    file = is_served or exporter.export(Reader(folder / "healthy"), tmp_path / "page.html")[0]
    settle(page, f"{url if is_served else file.as_uri()}#run_name=healthy&layer=out&step={step}")
    expect(page.locator(".layer-histogram h3")).to_have_text(f"output at step {step}")
    assert re.fullmatch(
        rf"1 value (at|from) {step + 1}\b.*", hover(page.locator(".layer-bar").first, 0.3)
    )


def test_a_histogram_says_when_it_stands_in_for_another_step(page, url):
    settle(page, f"{url}#run_name=failed&layer=hidden&step=41")
    expect(page.locator(".layer-histogram h3")).to_have_text(
        "output at step 40 (41 was not recorded)"
    )


def test_two_steps_curves_through_time_are_laid_over_each_other(page, url):
    settle(page, f"{url}#run_name=failed&layer=rnn&step=8")
    page.get_by_role("button", name="Keep this step").click()
    area = plot(page, "state gradient over training")
    area.click(position=point(area, 80.5 / 504))
    curves = page.get_by_role("figure", name="state gradient at step 80")
    expect(curves.locator(".legend .key")).to_have_text(["step 80", "step 8"])
    assert hover(curves.locator(".plot"), 0.9).split()[2:] == [
        "step",
        "80:",
        "162",
        "step",
        "8:",
        "18",
    ]


@pytest.mark.parametrize(
    "view", ["hidden2", "hidden2&statistic=mean", "hidden&from=7&to=13", "rnn&from=96&to=104"]
)
def test_every_axis_has_several_labels_that_differ(page, url, view):
    settle(page, f"{url}#run_name=failed&layer={view}")
    axes = page.locator(".lines").evaluate_all(
        "(charts) => charts.map((each) => each.ariaDescription)"
    )
    for labels in (axis.partition(": ")[2].split() for chart in axes for axis in chart.split("; ")):
        assert len(set(labels)) == len(labels) >= 2


def test_the_page_stays_put_and_arrows_go_to_a_chart_in_view(page, url):
    settle(page, f"{url}#run_name=failed&layer=hidden")
    plot(page, "output").focus()
    page.set_viewport_size({"width": 1280, "height": 400})
    area = plot(page, "output over training")
    area.scroll_into_view_if_needed()
    top = area.bounding_box()["y"]
    page.keyboard.press("ArrowRight")
    expect(page.locator(".plot:focus")).to_be_in_viewport()
    area.click(position=point(area, 0.5))
    area.drag_to(area, source_position=point(area, 0.1), target_position=point(area, 0.4))
    expect(page).to_have_url(re.compile("from="))
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    assert area.bounding_box()["y"] == pytest.approx(top, abs=1)


def test_a_drag_outlasts_an_answer(page, url):
    settle(page, f"{url}#run_name=healthy&layer=out")
    held = []
    page.route("**/api/layer*", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/layer*"):
        page.keyboard.press("+")
    box = plot(page, "output").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 20)
    page.mouse.down()
    with page.expect_response("**/api/layer*") as answer:
        held[0].continue_()
    answer.value.finished()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20, steps=10)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"from=1(88|89|90)&to=25\d"))


def test_an_address_and_an_open_page_outlast_new_runs_and_a_restart(page, serve, tmp_path):
    page.goto(address := serve(tmp_path))
    expect(page.locator("main")).to_contain_text("There is no run here yet")
    write_run(tmp_path / "m", steps=3)
    expect(page).to_have_url(re.compile("run_name=m"), timeout=15_000)
    serve.latest.terminate()
    serve.latest.wait()
    page.keyboard.press("+")
    expect(page.locator("#problem")).to_contain_text("does not answer", timeout=15_000)

    write_run(tmp_path / "a")
    serve(tmp_path, port=re.search(r":(\d+)/", address)[1])
    expect(page.locator("#problem")).to_be_hidden(timeout=15_000)
    expect(page.locator(".layers h3")).to_have_text(["Layers of m", "Layers of a"])
    page.reload()
    expect(page).to_have_title("m · gradsight")
    page.goto(f"{address}#run=0")
    expect(page).to_have_title("a · gradsight")


def test_a_run_that_was_never_closed_says_when_it_last_wrote(page, serve, tmp_path):
    with Recording(tmp_path) as recording:
        address = serve(tmp_path)
        recording.step(tensors(0), loss=1.0)
        recording.recorder.flush()
        page.goto(address)
        expect(page.locator("#runs .live")).to_be_visible()
        for file in tmp_path.rglob("attempt-*"):
            os.utime(file, (time.time() - 7300,) * 2)
        expect(page.locator("#runs")).to_contain_text("last wrote 2 hours ago", timeout=15_000)
