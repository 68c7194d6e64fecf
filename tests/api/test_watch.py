"""The arguments of `watch`, and the `Watcher`."""

import keras
import numpy as np
import pytest

import gradsight as gs
from gradsight._recording.schedule import Schedule

X, Y = np.ones((4, 200), "f4"), np.ones((4, 2), "f4")


@pytest.fixture
def model():
    layers = [keras.layers.Dense(60, name="hidden"), keras.layers.Dense(2, name="out")]
    model = keras.Sequential([keras.Input((200,)), *layers])
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "from 1 up"),
        ({"every": 2.5}, "from 1 up"),
        ({"start_step": -1}, "from 0 up"),
        ({"include": 3}, "include= takes a name"),
        ({"optimizer": "adam"}, "optimizer objects"),
        ({"tensorboard": 3}, "folder's path"),
        ({"elements": "out/kernl"}, "nearest names are 'out/kernel'"),
        ({"elements": "out/kernel[2; 0]"}, "cannot be read"),
        ({"elements": "out/kernel[::0]"}, "cannot be read"),
        ({"elements": "out/kernel[60, 0]"}, r"shape \(60, 2\)"),
        ({"elements": "*"}, r"12,182 curves.*'hidden/kernel\[:3, :3\]'"),
    ],
)
def test_a_wrong_argument_raises_at_the_call_and_leaves_nothing(
    model, options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    call = keras.Layer.__call__
    with pytest.raises(gs.GradsightError, match=message):
        gs.watch(model, **options)
    assert keras.Layer.__call__ is call
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", [[], "model", np.ones(3)])
def test_a_wrong_target_raises(target, tmp_path):
    with pytest.raises(gs.GradsightError, match="Cannot watch"):
        gs.watch(target, dir=tmp_path)


def test_elements_are_curves_of_value_gradient_and_update(model, tmp_path):
    values = [model.get_weights()[2][2, 0]]
    with gs.watch(model, dir=tmp_path, elements=["out/kernel[2, 0]", "*/bias[:2]"]):
        for _ in range(3):
            model.train_on_batch(X, Y)
            values.append(model.get_weights()[2][2, 0])
    run = gs.load(tmp_path)
    curve = {kind: run.elements("out/kernel", kind) for kind in ("weight", "weight_grad", "update")}
    assert list(curve["weight"].element) == ["[2, 0]"] * 3
    assert list(curve["weight"].value) == values[:3]
    assert list(curve["update"].value) == list(np.diff(np.array(values, float)))
    np.testing.assert_allclose(curve["weight_grad"].value * -1e-3, np.diff(values), atol=1e-7)
    assert list(run.elements("hidden/bias").element[:2]) == ["[0]", "[1]"]


def test_include_and_exclude_narrow_and_a_miss_is_reported(model, tmp_path):
    watcher = gs.watch(model, dir=tmp_path, include=["hidden", "ouy"], exclude="*/bias")
    with pytest.warns(gs.GradsightWarning, match="'ouy'. The nearest names are 'out'"), watcher:
        model.train_on_batch(X, Y)
    assert gs.load(tmp_path).names() == ["hidden/kernel", "hidden"]


def test_a_live_run_can_be_read_after_flush_with_what_was_logged(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with gs.watch(model) as watcher:
        for step in range(2):
            model.train_on_batch(X, Y)
            watcher.log("mine", step / 2)
        watcher.flush()
        assert gs.load(watcher.dir).scalars("mine")[["step", "value"]].values.tolist() == [
            [0, 0],
            [1, 0.5],
        ]
    assert watcher.dir.parent == tmp_path / "runs"


def test_the_automatic_stride_doubles_up_to_128():
    steps = [step for step in range(20_000) if Schedule("auto").has(step)]
    assert steps[:67] == [*range(65), 66, 68]
    strides = dict(zip(steps, np.diff(steps), strict=False))
    assert [strides[step] for step in (128, 256, 2048, 4096, 16_384)] == [4, 8, 64, 128, 128]


def test_tap_returns_its_argument_when_nothing_watches():
    assert gs.tap(X, "x") is X


def test_a_watch_among_the_callbacks_is_refused(model, tmp_path):
    with pytest.raises(gs.GradsightError, match="no callback"), gs.watch(model, dir=tmp_path) as w:
        model.fit(X, Y, callbacks=[w], verbose=0)


def test_none_for_a_folder_a_name_or_a_kind_is_refused(model, tmp_path):
    with gs.watch(model, dir=tmp_path):
        model.train_on_batch(X, Y)
    run = gs.load(tmp_path)
    for call in (
        lambda: gs.load(None),
        lambda: run.neurons(None),
        lambda: run.histograms("out", None),
    ):
        with pytest.raises(gs.GradsightError, match="None"):
            call()
