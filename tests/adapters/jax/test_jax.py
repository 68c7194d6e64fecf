"""Flax, optax and Equinox programs, against what JAX itself computes."""

import io
import subprocess
import sys
from functools import partial

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax import numpy as jnp

import gradsight as gs

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 8)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int64)
KEY = jax.random.key(0)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return self.perturb("out", x + linen.tanh(linen.Dense(8, name="dense")(x))), None


class Net(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Dense(8, name="first")(x))
        x = linen.Dropout(self.rate, deterministic=False)(x)
        axes = {"params": 0, "perturbations": 0}
        stack = linen.scan(linen.remat(Block), axes, split_rngs={"params": True}, length=3)
        return linen.Dense(2, name="head")(stack(name="layers")(x, None)[0])


def new_state(tx=None, model=None):
    model = model or Net()
    params = model.init(KEY, X)["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx or optax.adam(0.01))


def loss_of(params, state, x, y, **collections):
    rngs = {"dropout": jax.random.fold_in(KEY, state.step)}
    logits = state.apply_fn({"params": params, **collections}, x, rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def train_step(state, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(state.params, state, x, y)
    return state.apply_gradients(grads=gradients), loss


donating = jax.jit(train_step, donate_argnums=0)


def test_layers_stacked_by_scan_have_the_gradients_that_perturb_gives():
    state = new_state()
    zeros = Net().init(KEY, X)["perturbations"]
    expected = jax.grad(lambda x: loss_of(state.params, state, X, Y, perturbations=x))(zeros)
    snap = gs.snapshot(donating, state, X, Y)
    for name, wanted in zip(
        ("layers", "layers#2", "layers#3"), expected["layers"]["out"], strict=True
    ):
        np.testing.assert_allclose(snap[name, "activation_grad"], wanted, atol=1e-7)
    assert snap["layers/dense/kernel", "weight_grad"].shape == (3, 8, 8)
    assert not state.params["head"]["kernel"].is_deleted()


def test_dropout_keeps_its_keys_and_the_step_is_compiled_once_more(tmp_path, caplog):
    def train():
        state, losses = new_state(model=Net(0.5)), []
        for _ in range(8):
            state, loss = donating(state, X, Y)
            losses.append(float(loss))
        return losses

    donating(new_state(model=Net(0.5)), X, Y)
    jax.clear_caches()
    with jax.log_compiles():
        bare = train()
        compiles = caplog.text.count("Compiling jit(train_step)")
        with gs.watch(dir=tmp_path, every=4):
            assert train() == pytest.approx(bare, rel=1e-6)
    assert 0 < caplog.text.count("Compiling jit(train_step)") - compiles <= compiles + 1
    assert gs.load(tmp_path).scalars("loss")["value"].tolist() == pytest.approx(bare, rel=1e-6)
    assert gs.load(tmp_path).steps() == [0, 4]


def test_the_gradient_is_that_before_the_chains_clipping(tmp_path):
    schedule = optax.linear_schedule(0.1, 0, 10)
    state = new_state(optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(schedule)))
    norm = float(optax.tree.norm(jax.grad(loss_of)(state.params, state, X, Y)))
    with gs.watch(dir=tmp_path):
        for _ in range(3):
            state, _ = donating(state, X, Y)
    run = gs.load(tmp_path)
    first = run.scalars().query("step == 0").set_index("name")["value"]
    assert (first.grad_norm, first.clip_factor) == pytest.approx((norm, 0.01 / norm), rel=1e-5)
    assert np.linalg.norm(
        run.stats(kind="weight_grad").query("step == 0")["norm"]
    ) == pytest.approx(norm, rel=1e-5)
    assert run.scalars("learning_rate")["value"].tolist() == pytest.approx([0.1, 0.09, 0.08])
    assert set(run.scalars()["optimizer"]) == {"adam"}


def test_many_steps_in_one_scan_and_a_gradient_that_is_only_measured(tmp_path):
    def measuring(state, x):
        measured = optax.tree.norm(jax.grad(loss_of)(state.params, state, 2 * x, 1 - Y))
        state, loss = train_step(state, x, Y)
        return state, (loss, measured)

    with gs.watch(dir=tmp_path, every=2):
        _, (losses, _) = jax.lax.scan(measuring, new_state(), jnp.stack([X] * 5))
    assert gs.load(tmp_path).scalars("loss")["value"].tolist() == losses.tolist()
    assert gs.load(tmp_path).steps() == [0, 2, 4]


def test_an_update_that_the_loop_takes_back_is_zero(tmp_path):
    @jax.jit
    def cautious(state):
        new, _ = train_step(state, X, Y)
        return jax.tree.map(partial(jnp.where, state.step > 0), new, state)

    assert not gs.snapshot(cautious, new_state())["head/kernel", "update"].any()


def test_a_penalty_on_the_gradient_is_part_of_one_pass():
    state = new_state()

    def penalised(params):
        slopes = jax.grad(lambda x: loss_of(params, state, x, Y))(X)
        return loss_of(params, state, X, Y) + (slopes**2).sum()

    snap = gs.snapshot(
        jax.jit(lambda s: s.apply_gradients(grads=jax.grad(penalised)(s.params))), state
    )
    loss, expected = jax.value_and_grad(penalised)(state.params)
    assert snap.loss == pytest.approx(float(loss), rel=1e-6)
    np.testing.assert_allclose(
        snap["first/kernel", "weight_grad"], expected["first"]["kernel"], atol=1e-6
    )


class Stacked(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY, 2)
        )
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        x = self.drop(nnx.relu(self.norm(self.first(x))))
        layer = nnx.scan(
            lambda x, each: jnp.tanh(each(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.head(layer(x, self.layers))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def test_nnx_is_named_by_its_paths_and_a_check_leaves_it_as_it_was():
    model = Stacked(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    before = jax.tree.leaves(nnx.state((model, optimizer)))
    snap = gs.snapshot(nnx_step, model, optimizer, X, Y)
    names = ["first", "norm", "drop", "layers", "layers#2", "head", ":output"]
    assert snap.names("activation_grad") == names
    assert {"first/kernel", "norm/scale", "layers/bias"} <= set(snap.names("update"))
    report = gs.check(nnx_step, model, optimizer, X, Y)
    assert report.findings == []
    assert not any(each.startswith("wrong-gradient: on") for each in report.unchecked)
    assert any(each.startswith("batch-mixing: it needs") for each in report.unchecked)
    assert all(
        x is y for x, y in zip(before, jax.tree.leaves(nnx.state((model, optimizer))), strict=True)
    )


def test_equinox_has_its_weights_by_path_and_its_taps(tmp_path):
    model, tx = eqx.nn.MLP(8, 2, 8, 1, key=KEY), optax.sgd(0.1)

    def loss(model):
        return (gs.tap(jax.vmap(model)(X), "logits") ** 2).sum()

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    with gs.watch(model, dir=tmp_path, tensors="*"):
        after, _ = step(model, tx.init(eqx.filter(model, eqx.is_array)))
    run = gs.load(tmp_path)
    change = after.layers[0].weight - model.layers[0].weight
    np.testing.assert_array_equal(run.tensor("layers/0/weight", "update", 0), change)
    np.testing.assert_allclose(
        run.tensor("logits", "activation_grad", 0), 2 * jax.vmap(model)(X), atol=1e-6
    )


@jax.custom_vjp
def doubling(x):
    return x


doubling.defvjp(lambda x: (x, None), lambda _, gradient: (2 * gradient,))
FAULTS = {
    None: (lambda x: x + jax.lax.stop_gradient(jnp.sin(x)), 0.1),
    "wrong-gradient": (doubling, 0.1),
    "no-gradient": (jax.lax.stop_gradient, 0.1),
    "non-finite": (jnp.log, 0.1),
    "wrong-direction": (jnp.tanh, -0.1),
    "not-updated": (jnp.tanh, 0.0),
}


@pytest.mark.parametrize("code", FAULTS)
def test_check_finds_what_needs_no_ops(code):
    function, rate = FAULTS[code]

    class Faulty(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(function(linen.Dense(8)(x)))

    report = gs.check(donating, new_state(optax.sgd(rate), Faulty()), X, Y)
    assert [each.code for each in report.findings] == ([code] if code else []), str(report)
    assert "failed" not in " ".join(report.unchecked)
    assert code or not any(each.startswith("wrong-gradient") for each in report.unchecked)


@pytest.mark.parametrize("step", [donating, jax.jit(train_step)], ids=["donated", "kept"])
def test_an_incident_names_the_example(tmp_path, step):
    state, spoilt = new_state(), X.copy()
    spoilt[5, 2] = np.nan
    with pytest.warns(gs.GradsightWarning, match="non-finite at step 70"), gs.watch(dir=tmp_path):
        for count in range(72):
            if count == 70:
                before = np.array(state.params["head"]["kernel"])
            state, _ = step(state, spoilt if count == 70 else X, Y)
    [incident] = gs.load(tmp_path).incidents()
    assert (incident.step, incident.examples, incident.reproduced) == (70, [5], True)
    np.testing.assert_array_equal(incident.batch[":input"], spoilt)
    np.testing.assert_allclose(incident.snapshot["head/kernel", "weight"], before, atol=1e-6)


def test_a_flax_port_is_compared_with_its_pytorch_original():
    original = torch.nn.Sequential(
        torch.nn.Linear(8, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 2)
    )
    optimizer = torch.optim.SGD(original.parameters(), 0.1)

    def torch_step():
        torch.nn.functional.cross_entropy(
            original(torch.tensor(X)), torch.tensor(Y).long()
        ).backward()
        optimizer.step()

    def port(epsilon):
        model = linen.Sequential([linen.Dense(6), linen.LayerNorm(epsilon), linen.Dense(2)])
        state = new_state(optax.sgd(0.1), model)
        for place in (0, 2):
            kernel, bias = (x.detach().numpy().T for x in original[place].parameters())
            state.params[f"layers_{place}"].update(kernel=jnp.array(kernel), bias=jnp.array(bias))
        return gs.snapshot(donating, state, X, Y)

    gs.compare(gs.snapshot(torch_step), port(1e-5)).assert_ok()
    first = gs.compare(gs.snapshot(torch_step), port(1e-3)).first
    assert (first.name, first.other_name) == ("1", "layers_1")
    assert "epsilon 1e-05 against 0.001" in first.message


def test_what_is_not_seen_or_not_offered_is_said(tmp_path):
    state = new_state()
    with pytest.warns(gs.GradsightWarning, match="inside 'while'"), gs.watch(dir=tmp_path):
        jax.lax.while_loop(lambda s: s.step < 2, lambda s: train_step(s, X, Y)[0], state)
    with (
        pytest.raises(gs.GradsightError, match="JAX has no restrict"),
        gs.restrict(state.tx, (KEY, [0])),
    ):
        pass


SHARDED = """
import sys
import jax
jax.config.update("jax_num_cpu_devices", 4)
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
model = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
x = jax.random.normal(jax.random.key(0), (16, 8))
if sys.argv[1:]:
    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
    kernel = model.layers[0].kernel
    kernel.set_value(jax.device_put(kernel[...], NamedSharding(mesh, PartitionSpec(None, "model"))))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

for _ in range(5):
    step(model, optimizer, x)
print("devices:", len(model.layers[0].kernel[...].devices()))
"""


@pytest.mark.slow
def test_sharded_arrays_give_the_numbers_of_one_device(tmp_path):
    (tmp_path / "train.py").write_text(SHARDED)
    for dir, args, devices in (("one", [], 1), ("four", ["sharded"], 4)):
        command = [sys.executable, "-m", "gradsight", "run", "--dir", dir, "train.py", *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert f"devices: {devices}" in done.stdout
    assert gs.compare(tmp_path / "one", tmp_path / "four", rtol=1e-4).ok
    assert "layers/0" in gs.load(tmp_path / "four").names("activation_grad")


def test_optimizers_that_take_turns_are_told_apart_and_a_frozen_weight_is_no_fault(tmp_path):
    mask = {name: name == "first" for name in ("first", "layers", "head")}
    transformations = optax.adam(0.01), optax.chain(optax.adam(0.01), optax.transforms.freeze(mask))
    states, losses = [new_state(each) for each in transformations], [[], []]
    with gs.watch(dir=tmp_path):
        for place in [0, 1] * 25:
            states[place], loss = donating(states[place], X, Y)
            losses[place].append(float(loss))
    for name, own in zip(("adam", "adam_1"), losses, strict=True):
        assert gs.load(tmp_path, optimizer=name).scalars("loss")["value"].tolist() == own
    assert gs.diagnose(tmp_path).ok


def test_an_update_by_hand_from_several_gradients_is_not_credited_to_the_last(tmp_path):
    @jax.jit
    def step(w):
        first, second = (jax.grad(lambda w, x: jnp.sum((x @ w) ** 2))(w, x) for x in (X[:8], X[8:]))
        return w - 0.01 * (first + second)

    with pytest.warns(gs.GradsightWarning, match="several gradients"), gs.watch(dir=tmp_path):
        after = step(jnp.ones(8))
    stats = gs.load(tmp_path).stats().set_index("kind")
    assert set(stats.index) == {"weight", "update"}
    assert stats.loc["update", "norm"] == pytest.approx(np.linalg.norm(after - 1), rel=1e-6)


def test_the_debugger_has_the_layers(monkeypatch, capsys):
    state = new_state()
    expected = jax.grad(loss_of)(state.params, state, X, Y)["head"]["bias"]
    monkeypatch.setattr("sys.stdin", io.StringIO("lt\neval `head/bias:grad`[0]\ncontinue\n"))
    with gs.debug(state):
        donating(state, X, Y)
    printed = capsys.readouterr().out
    assert "layers#3" in printed
    assert float(printed.split("[0]\n")[1].split()[0]) == pytest.approx(
        float(expected[0]), rel=1e-4
    )


def test_diagnose_sees_half_precision_and_lists_what_it_cannot_see(tmp_path):
    model = linen.Sequential([linen.Dense(2, param_dtype=jnp.bfloat16)])
    state = new_state(optax.sgd(1e-4), model)
    with gs.watch(dir=tmp_path):
        for _ in range(25):
            state, _ = donating(state, X, Y)
    report = gs.diagnose(tmp_path)
    assert report.findings[0].code == "updates-rounded-away"
    assert any(each.startswith("target-leak: its evidence") for each in report.unchecked)


TWO_OPTIMIZERS = """
import jax, optax

def stepping(tx):
    @jax.jit
    def step(w):
        return optax.apply_updates(w, tx.update(jax.grad(lambda w: w @ w)(w), tx.init(w))[0])
    return step

critic, generator = stepping(optax.sgd(0.1)), stepping(optax.sgd(-0.1))
a, b = jax.numpy.arange(3.0), jax.numpy.arange(4.0)
for count in range(100):
    a = critic(a)
    if count % 5 == 4:
        b = generator(b)
"""


@pytest.mark.slow
def test_the_command_waits_for_a_second_optimizer(tmp_path):
    (tmp_path / "train.py").write_text(TWO_OPTIMIZERS)
    command = [sys.executable, "-m", "gradsight", "check", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "wrong-direction" in done.stdout) == (1, True), done
