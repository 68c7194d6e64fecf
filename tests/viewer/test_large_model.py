"""The outline, the grid of blocks and the pages of special layers, in a browser."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import gradsight as gs
from gradsight._store.reader import Reader
from gradsight._viewer import page as exporter
from tests.synthetic import write_stack

pytestmark = pytest.mark.slow

ODD = "model.h.17.attn.out"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_stack(tmp_path_factory.mktemp("run"), steps=10, blocks=24, odd=ODD)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return exporter.export(Reader(run), tmp_path_factory.mktemp("page") / "page.html")[0].as_uri()


@pytest.fixture(scope="module")
def served(run, serve):
    return serve(run)


def open_map(page, address):
    page.goto(address)
    expect(page.get_by_label("Findings")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".layers")).to_be_visible()
    return page.locator(".layers .name")


@pytest.mark.parametrize("address", ["served", "exported"])
def test_the_first_screen_fits_the_window_and_shows_the_odd_layer(page, address, request):
    names = open_map(page, request.getfixturevalue(address))
    blocks = [f"model.h.{block}" for block in range(24)]
    expect(names).to_have_text(["model.embed", *blocks[:18], "attn.out", *blocks[18:], "head"])
    expect(page.locator(".layers")).to_contain_text("168 of 171 are hidden")
    assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")

    cell = page.locator(f'.block-grid a[aria-label^="{ODD}"]')
    times = float(re.search(r"(\S+) times the median", cell.get_attribute("aria-label"))[1])
    assert times == pytest.approx(1000 * 2 ** (5.5 / 2), rel=0.01)
    cell.click()
    expect(page.locator(".layer-heading h2")).to_have_text(ODD)


def test_levels_order_search_by_type_and_clicks(page, served):
    names = open_map(page, served)
    page.get_by_label("Rows").select_option(label="level 1")
    expect(names).to_have_text(["model", "h.17.attn.out", "head"])
    page.get_by_label("Rows").select_option(label="every layer")
    expect(names).to_have_count(171)
    page.mouse.wheel(0, 900)
    page.wait_for_function("() => scrollY > 800")
    for always_seen in (".layers .legend", ".layers .read-at", ".layers .ticks"):
        expect(page.locator(always_seen)).to_be_in_viewport()

    page.get_by_label("Order", exact=True).select_option(label="largest first")
    expect(names.first).to_have_text(ODD)
    page.get_by_label("Order", exact=True).select_option(label="forward")
    page.get_by_label("Search layers").fill("layernorm")
    expect(names).to_have_text([f"model.h.{block}.norm" for block in range(24)])
    area = page.locator(".layers .plot")
    area.click(position={"x": 5, "y": 2.5 / 24 * area.bounding_box()["height"]})
    expect(page.locator(".layer-heading h2")).to_have_text("model.h.2.norm")


def test_the_norm_is_beside_the_loss_and_the_cursor_shows_numbers(page, served):
    open_map(page, f"{served}#step=3")
    readings = {
        x: page.get_by_role("figure", name=x, exact=True).locator(".reading .key")
        for x in ("loss", "grad_norm")
    }
    expect(readings["loss"]).to_have_text(["0.25"])
    expect(readings["grad_norm"]).to_have_text(["4", "2"])


def test_an_export_that_lacks_room_keeps_the_head_and_uses_what_it_has(
    run, tmp_path, page, monkeypatch
):
    monkeypatch.setattr(exporter, "MOST_BYTES", 1_200_000)
    (file,) = exporter.export(Reader(run), tmp_path / "page.html")
    assert file.stat().st_size > 0.9 * exporter.MOST_BYTES
    for layer in ("head", "model.embed", ODD):
        page.goto(f"{file.as_uri()}#layer={layer}")
        expect(page.locator(".layer-heading h2")).to_have_text(layer)
        expect(page.locator(".layer-page")).to_contain_text("layers have a page")
        expect(page.locator(".layer-histogram")).to_be_visible()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)
        self.router, self.experts = (
            nn.Linear(4, 3),
            nn.ModuleList(nn.Linear(4, 1) for _ in range(3)),
        )

    def forward(self, x):
        x = self.lstm(x)[0]
        x = self.attention(x, x, x, need_weights=False)[0].flatten(0, 1)
        gain, chosen = self.router(x).softmax(-1).topk(1)
        return gain * torch.cat([expert(x) for expert in self.experts], 1).gather(1, chosen)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, serve):
    torch.manual_seed(0)
    model, folder = Mixed(), tmp_path_factory.mktemp("mixed")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(gs.GradsightWarning, match="non-finite"), gs.watch(model, dir=folder):
        for step in range(6):
            x = torch.randn(5, 3, 4)
            x[2, 1, 0] = np.nan if step == 5 else 0
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return gs.load(folder), serve(folder)


def hovered(page, title, across, down):
    area = page.get_by_role("figure", name=title, exact=True).locator(".plot")
    area.hover(
        position={"x": across * (box := area.bounding_box())["width"], "y": down * box["height"]}
    )
    return page.get_by_role("tooltip").inner_text()


def test_heads_experts_and_gates_have_the_recorded_numbers(page, mixed):
    run, address = mixed
    page.goto(f"{address}#layer=attention")
    words, number = hovered(page, "entropy by head", 2.5 / 6, 0.75).rsplit(" ", 1)
    assert words == "head 1, step 2: nats"
    assert float(number) == pytest.approx(run.attention().query("step == 2").entropy.iloc[1], 1e-5)

    page.goto(f"{address}#layer=:output")
    loads = run.experts().query("step == 2").load
    share = hovered(page, "load by expert", 2.5 / 6, (loads.argmax() + 0.5) / 3).split()[-1]
    assert float(share[:-1]) == pytest.approx(100 * loads.max(), 1e-2)

    page.goto(f"{address}#layer=lstm&gatesOf=lstm.weight_hh_l0")
    forget = run.stats("lstm.weight_hh_l0:forget", "weight_grad").iloc[2]
    shown = re.search(
        r"forget: (\S+)", hovered(page, "weight_hh_l0 gradient by gate", 2.5 / 6, 0.5)
    )
    assert float(shown[1]) == pytest.approx(forget["norm"] / 4)


def test_an_incident_is_a_mark_that_opens_its_story(page, mixed):
    run, address = mixed
    open_map(page, address)
    page.get_by_label("Incident: non-finite at step 5").click()
    story = page.get_by_label("Incident", exact=True)
    expect(story).to_contain_text(run.incidents()[0].finding.message)
    story.get_by_role("button", name="Close").click()
    expect(story).to_have_count(0)
