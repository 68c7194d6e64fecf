"""Compiled training is the same watched as unwatched: its numbers, its graphs and its breaks."""

import gc
import warnings
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import gradsight as gs

X = torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0))
WEIGHTS = ["body.0.bias", "body.0.weight", "head.bias", "head.weight"]
WARM_UP = 2


class Net(nn.Module):
    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(3, 5), nn.Tanh()), nn.Linear(5, 1)
        self.middle = middle

    def forward(self, x):
        return self.head(self.middle(self.body(x)))


def broken(x):
    torch._dynamo.graph_break()
    return x


def step(forward, update, x):
    loss = forward(x).square().mean()
    loss.backward()
    update()
    return loss.detach()


# Each way is given a model, its optimizer and `compile`. It returns what to watch, and a step.
def wrapper(model, optimizer, compile):
    compiled = compile(model, fullgraph=True)
    return compiled, partial(step, compiled, optimizer.step)


def original(model, optimizer, compile):
    return model, wrapper(model, optimizer, compile)[1]


def in_place(model, optimizer, compile):
    model.compile(**compile.keywords, fullgraph=True)
    return model, partial(step, model, optimizer.step)


def function(model, optimizer, compile):
    return model, partial(step, compile(lambda x: model(x), fullgraph=True), optimizer.step)


def hooked(model, optimizer, compile):
    model.head.register_forward_hook(lambda module, args, result: result * 2)
    return wrapper(model, optimizer, compile)


def tapped(model, optimizer, compile):
    model.middle = lambda x: gs.tap(x, "middle")
    return wrapper(model, optimizer, compile)


def with_a_break(model, optimizer, compile):
    model.middle = broken
    return model, partial(step, compile(model), optimizer.step)


def one_part(model, optimizer, compile):
    model.body = compile(model.body, fullgraph=True)
    return model, partial(step, model, optimizer.step)


def whole_step(model, optimizer, compile):
    def train(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, compile(train)


def scaled_step(model, optimizer, compile):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

    def train(x):
        loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, compile(train)


def update_alone(model, optimizer, compile):
    return model, partial(step, model, compile(lambda: optimizer.step()))


@dataclass
class Counts:
    graphs: int
    ops: int
    frames: int  # that the compiler has looked at
    breaks: int


@dataclass
class Outcome:
    losses: list
    gradients: list
    weights: list
    compilations: list
    warnings: list


def train(way, backend, start_watch=None, first=0):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model, counter = Net(), CompileCounterWithBackend(backend)
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    target, run_step = way(model, optimizer, partial(torch.compile, backend=counter))
    outcome, watcher = Outcome([], [], [], [], []), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gs.GradsightWarning)
        gc.disable()  # a finalizer that ran in compiled code would count as a frame
        try:
            for number, x in enumerate(X):
                if start_watch and number == first:
                    watcher = start_watch(target)
                optimizer.zero_grad()
                outcome.losses.append(run_step(x).item())
                outcome.gradients.append({n: p.grad.tolist() for n, p in parameters.items()})
                outcome.weights.append({n: p.tolist() for n, p in parameters.items()})
                frames, breaks = counters["frames"]["total"], counters["graph_break"].total()
                counts = Counts(counter.frame_count, counter.op_count, frames, breaks)
                outcome.compilations.append(counts)
        finally:
            gc.enable()
            if watcher:
                watcher.close()
    outcome.warnings = [str(w.message) for w in caught if w.category is gs.GradsightWarning]
    return outcome


unwatched = cache(train)

ENDS = [":input", ":output"]
SEEN = {
    wrapper: ENDS,
    original: ENDS,
    in_place: ENDS,
    hooked: ENDS,
    tapped: ENDS,
    with_a_break: ENDS,
    one_part: [":input", "body", "head", ":output"],
    function: [],
    whole_step: [],
    scaled_step: [],
    update_alone: [":input", "body.0", "body.1", "body", "head", ":output"],
}


def check(way, backend, start_watch, first, folder):
    expected, watched = unwatched(way, backend), train(way, backend, start_watch, first)
    assert watched.losses == expected.losses
    assert watched.weights == expected.weights
    if way is hooked and first:  # the compiler has a guard on the attribute that we replace
        assert [each.graphs for each in watched.compilations] == [1, 1, 2, 2, 2]
    else:
        for ours, theirs in zip(watched.compilations, expected.compilations, strict=True):
            assert (ours.graphs, ours.ops) == (theirs.graphs, theirs.ops)
            assert ours.breaks <= theirs.breaks
        assert watched.compilations[-1].frames == watched.compilations[-2].frames
    said = [] if way is update_alone else ["torch.compile"]
    said += ["middle"] if way is tapped and not first else []
    assert len(watched.warnings) == len(said), watched.warnings
    for word, warning in zip(said, watched.warnings, strict=True):
        assert word in warning and "_orig_mod" not in warning

    run = gs.load(folder)
    assert run.scalars("loss")["value"].tolist() == expected.losses[first:]
    assert run.names("activation") == SEEN[way]
    assert sorted(run.names("weight_grad")) == WEIGHTS
    last = run.steps()[-1]
    assert last == len(X) - first - 1
    for name in WEIGHTS:
        before, after = (np.array(each[name]) for each in expected.weights[-2:])
        assert run.tensor(name, "weight", last).tolist() == before.tolist()
        assert run.tensor(name, "weight_grad", last).tolist() == expected.gradients[-1][name]
        np.testing.assert_allclose(run.tensor(name, "update", last), after - before, rtol=1e-6)
    if SEEN[way]:
        output = run.tensor(":output", "activation", last)
        assert np.square(output).mean() == pytest.approx(expected.losses[-1])
        np.testing.assert_allclose(run.tensor(":output", "activation_grad", last), output / 2)


@pytest.mark.parametrize("first", [0, WARM_UP], ids=["cold", "warm"])
@pytest.mark.parametrize("way", SEEN)
def test_compiled_training_is_recorded_and_unchanged(way, first, tmp_path):
    start = partial(gs.watch, dir=tmp_path, every=2, tensors="*")
    check(way, "eager", start, first, tmp_path)


@pytest.mark.parametrize("way", [wrapper, whole_step])
def test_so_is_a_compiled_backward_pass_with_no_model_named(way, tmp_path):
    def start(_):
        return gs.watch(dir=tmp_path, every=1, tensors="*")

    check(way, "aot_eager", start, 0, tmp_path)


def test_forcing_eager_mode_shows_the_inside(tmp_path):
    model = Net()
    target, run_step = wrapper(model, torch.optim.SGD(model.parameters()), torch.compile)
    with torch.compiler.set_stance("force_eager"), gs.watch(target, dir=tmp_path):
        run_step(X[0])
    assert gs.load(tmp_path).names("activation") == SEEN[update_alone]


def test_an_optimizer_that_is_compiled_whole_is_followed_as_if_by_hand(tmp_path):
    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad

    model = Net()
    optimizer = Plain(model.parameters(), {})
    update = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    with pytest.warns(gs.GradsightWarning, match="Plain.step"), gs.watch(model, dir=tmp_path):
        losses = []
        for x in X:
            optimizer.zero_grad()
            losses.append(step(model, update, x).item())
    assert gs.load(tmp_path).scalars("loss")["value"].tolist() == losses[1:]


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, X[0])])
@pytest.mark.parametrize("is_made_in_watch", [False, True])
def test_torchscript_is_recorded_from_outside(convert, is_made_in_watch, tmp_path):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    [expected] = torch.autograd.grad(model(X[0]).square().mean(), model[0].weight)
    script = None if is_made_in_watch else convert(model)
    with (
        pytest.warns(gs.GradsightWarning, match="TorchScript") as caught,
        gs.watch(model if script is None else script, dir=tmp_path, tensors="*"),
    ):
        script = convert(model) if script is None else script
        step(script, torch.optim.SGD(script.parameters(), 0.1).step, X[0])
    assert [w.category for w in caught if w.category is not DeprecationWarning] == [
        gs.GradsightWarning
    ]
    gradient = dict(script.named_parameters())["0.weight"].grad
    assert gs.load(tmp_path).tensor("0.weight", "weight_grad", 0).tolist() == gradient.tolist()
    torch.testing.assert_close(gradient, expected)  # TorchScript has its own rounding
