"""With inside_compiled a compiled model is recorded like its eager twin. It keeps its bits."""

import gc
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import gradsight as gs
from gradsight._store.reader import Reader

X = torch.randn(3, 2, 6, 4, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)

    def forward(self, x, gain=1.0):
        return x + gain * self.act(self.norm(self.linear(x)))


class Net(nn.Module):
    def __init__(self, middle=lambda x: x, call=lambda block, x: block(x, gain=0.5)):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 2)
        self.middle, self.call = middle, call

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):
            x = self.call(block, x)
        return {"logits": self.head(self.middle(x))}


class WithLoss(Net):
    def forward(self, x):
        logits = super().forward(x)["logits"]
        torch._dynamo.graph_break()
        return {"loss": logits.sin().mean(), "logits": logits}


def wrapper(model, compile):
    return compile(model)


def in_place(model, compile):
    model.compile(**compile.keywords)
    return model


def by_block(model, compile):
    for block in model.blocks:
        block.compile(**compile.keywords)
    return model


def eager(model, _):
    return model


def train(folder, way=wrapper, make=Net, backend="aot_eager", loss_of=None, keep=False, **options):
    """Three steps of two micro-batches. Returns all that training leaves, and the graphs made."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    random.seed(0)
    model, counter = make(), CompileCounterWithBackend(backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    called = way(model, partial(torch.compile, backend=counter))
    watcher = folder and gs.watch(model, dir=folder, every=1, tensors="*", **options)
    try:
        for batches in X:
            optimizer.zero_grad()
            for x in batches:
                result = called(x)
                loss = result.get("loss", 0) + result["logits"].square().mean()
                (loss + (loss_of(model) if loss_of else 0)).backward(retain_graph=keep)
            optimizer.step()
    finally:
        if watcher:
            watcher.close()
    left = [*model.state_dict().values(), torch.get_rng_state(), torch.tensor(random.random())]
    return left, counter.frame_count


def assert_same_record(ours, twins, kinds=("activation", "activation_grad"), **tolerance):
    ours, twins = gs.load(ours), gs.load(twins)
    for kind in kinds:
        assert ours.names(kind) == twins.names(kind)
        for name in twins.names(kind):
            np.testing.assert_allclose(
                *(run.tensor(name, kind, step=2) for run in (ours, twins)),
                err_msg=f"{name} {kind}",
                **{"rtol": 1e-4, "atol": 1e-6} | tolerance,
            )


def assert_same_training(watched, bare):
    assert all(map(torch.equal, watched[0], bare[0]))
    assert watched[1] == bare[1]


def tapped():
    return Net(middle=lambda x: gs.tap(x.tanh(), "middle"))


def checkpointed():
    return Net(call=partial(checkpoint, use_reentrant=False))


@pytest.mark.parametrize(
    ("way", "make", "backend"),
    [
        (wrapper, Net, "aot_eager"),
        (in_place, tapped, "aot_eager"),
        (by_block, Net, "aot_eager"),
        (wrapper, WithLoss, "aot_eager"),
        (wrapper, WithLoss, "eager"),
        pytest.param(wrapper, Net, "inductor", marks=pytest.mark.slow),
    ],
)
def test_layers_are_those_of_the_eager_twin(tmp_path, way, make, backend):
    watched = train(tmp_path / "compiled", way, make, backend, inside_compiled=True)
    assert_same_training(watched, train(None, way, make, backend))
    train(tmp_path / "eager", eager, make)
    assert_same_record(tmp_path / "compiled", tmp_path / "eager")


def test_checkpointed_blocks_are_recorded_once(tmp_path):
    def make():
        model = checkpointed()
        for block in model.blocks:
            block.norm = nn.LayerNorm(4)
        return model

    for way in (wrapper, by_block, eager):
        train(tmp_path / way.__name__, way, make, inside_compiled=True)
    assert_same_record(tmp_path / "wrapper", tmp_path / "eager")
    assert_same_record(tmp_path / "by_block", tmp_path / "eager")


def test_rows_from_a_side_pass_are_marked(tmp_path):
    train(tmp_path, by_block, inside_compiled=True)
    command = [sys.executable, "-m", "gradsight", "show", tmp_path]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "From an eager side pass: 'blocks.0.linear', 'blocks.0.norm'" in shown
    known = Reader(tmp_path).description().facts
    marked = {name for name, facts in known.items() if facts.get("side_pass")}
    assert "blocks.1.act" in marked and marked.isdisjoint({"blocks.1", "head"})


def test_a_module_that_runs_eagerly_after_all_is_not_run_twice(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        train(tmp_path / "compiled", inside_compiled=True)
    train(tmp_path / "eager", eager)
    assert_same_record(tmp_path / "compiled", tmp_path / "eager")


def with_dropout():
    return Net(middle=nn.Dropout(0.5))


def test_the_same_draws_raise_no_warning(tmp_path):
    watched = train(tmp_path, make=with_dropout, inside_compiled=True)
    assert_same_training(watched, train(None, make=with_dropout))


@pytest.mark.slow
def test_other_draws_are_reported(tmp_path):
    options = {"make": with_dropout, "backend": "inductor"}
    with pytest.warns(gs.GradsightWarning, match="more than rounding"):
        watched = train(tmp_path, inside_compiled=True, **options)
    assert_same_training(watched, train(None, **options))


class Stateful(Net):
    """It changes a buffer, a plain tensor, a list and Python's generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.total, self.outputs = torch.zeros(()), []

    def forward(self, x):
        self.seen += 1
        self.total.add_(1)
        self.outputs.append(None)
        return super().forward(x * self.seen + random.random())

    def state_dict(self):
        return super().state_dict() | {"total": self.total + 100 * len(self.outputs)}


def test_state_is_left_as_it_was(tmp_path):
    assert_same_training(
        train(tmp_path, make=Stateful, inside_compiled=True), train(None, make=Stateful)
    )


class WithPenalty(Net):
    def __init__(self):
        super().__init__(middle=self.note)

    def note(self, x):
        self.penalty = x.abs().mean()
        return x


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"make": WithPenalty, "loss_of": lambda model: model.penalty}, "does not return"),
        ({"keep": True, "backend": "eager"}, "kept for a further"),
    ],
)
def test_gradients_that_would_lack_a_part_are_left_out(tmp_path, options, cause):
    with pytest.warns(gs.GradsightWarning, match=f"no gradients, since .*{cause}"):
        train(tmp_path / "compiled", inside_compiled=True, **options)
    train(tmp_path / "eager", eager, **options)
    assert_same_record(tmp_path / "compiled", tmp_path / "eager", kinds=["activation"])
    assert "head" not in gs.load(tmp_path / "compiled").names("activation_grad")


def test_an_argument_that_cannot_be_copied_is_refused(tmp_path):
    class Gain:
        def __mul__(self, x):
            return x

    def make():
        return Net(call=lambda block, x: block(x, Gain()))

    with pytest.warns(gs.GradsightWarning) as caught:
        train(tmp_path, by_block, make, inside_compiled=True)
    assert "gets no side pass, since it is given a Gain" in str(caught[0].message)


def test_another_watch_does_not_see_the_side_pass(tmp_path):
    def twice(model, compile):
        others.append(gs.watch(model, dir=tmp_path / "other", every=1))
        return compile(model)

    others = []
    with pytest.warns(gs.GradsightWarning, match="inside_compiled=True"):
        train(tmp_path / "compiled", twice, inside_compiled=True)
        others[0].close()
    assert gs.load(tmp_path / "other").names("activation") == [":input", ":output:logits"]


def test_a_call_that_is_never_differentiated_is_let_go(tmp_path):
    def held():
        gc.collect()
        return sum(type(x).__name__ == "CompiledCall" for x in gc.get_objects())

    model = Net()
    compiled, optimizer = (
        torch.compile(model, backend="aot_eager"),
        torch.optim.SGD(model.parameters()),
    )
    with gs.watch(model, dir=tmp_path, inside_compiled=True):
        before, result = held(), compiled(X[0, 0])
        assert held() == before + 1
        del result
        assert held() == before
        compiled(X[0, 0])["logits"].sum().backward()
        optimizer.step()
