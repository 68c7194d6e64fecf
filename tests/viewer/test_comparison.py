"""Two runs that are laid over each other show where they part."""

import httpx
import pytest
from playwright.sync_api import expect

import gradsight as gs
from tests.compare.test_runs import epsilon, train


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    return train(folder / "a"), train(folder / "b", change=epsilon, at=12)


@pytest.fixture(scope="module")
def address(runs, serve):
    return serve(*runs)


def test_the_map_has_each_layers_largest_error(runs, address):
    answer = httpx.get(
        f"{address.rstrip('/')}/api/comparison?run_name=a&other=b&from=10&to=12"
    ).json()
    heat = dict(answer["heat"])
    assert answer["first"] == answer["last"] == [10, 11, 12]
    assert heat[":input"] == [0, 0, 0]
    own, other = (
        gs.load(x).stats("1", "activation").query("step == 12")["norm"].item() for x in runs
    )
    assert heat["1"][:2] == [0, 0]
    assert heat["1"][2] >= 0.99 * abs(own - other) / own > 0.01


def test_the_parting_is_marked_and_colours_the_map(page, address):
    page.goto(address)
    expect(page.get_by_label("Comparison")).to_contain_text("They part at step 12, in the forward")
    page.get_by_label("Parts from b at step 12, at 1").click()
    page.get_by_role("button", name="Difference").click()
    chart = page.get_by_role("figure", name="Layers against b")
    expect(chart.locator(".read-at")).to_have_text("step 12")
    expect(chart.locator(".layer-name.warning a")).to_have_text("1")
    expect(chart.locator(".readings > div").first).to_have_text("0")
    page.get_by_role("link", name="Open the layer").click()
    expect(page).to_have_title("1 · a · gradsight")
