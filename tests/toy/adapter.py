"""All that it takes to record a new framework. docs/architecture.md walks through it."""

from gradsight._capture.events import (
    Axes,
    BackwardPass,
    ForwardPass,
    NamedWeight,
    Update,
    WeightUpdate,
)
from gradsight._capture.hook_set import HookSet, Listener
from gradsight._capture.names import Member, NameTree
from gradsight._core.adapter import Adapter
from gradsight._core.facts import LayerFacts, WeightFacts
from gradsight._core.framework import Framework
from gradsight._core.tensors import Change
from tests.toy.framework import SGD, Dense, Network

TOY = Framework("toy", micro_batch_losses="mean")
HOOKS = HookSet()


class Names(NameTree):
    def members(self, layer):
        if isinstance(layer, Network):
            return [Member(label, dense) for label, dense in layer.layers.items()]
        return [
            Member(label, getattr(layer, label), is_weight=True) for label in ("kernel", "bias")
        ]

    def describe_weight(self, layer, label, name, owner):
        purpose = "bias" if label == "bias" else None
        return NamedWeight(name, WeightFacts(owner, purpose, unit_axis=-1))


class ToyListener(Listener):
    def __init__(self, observer, networks):
        super().__init__(observer, TOY)
        self.names = Names(discovering=False)
        for network in networks:
            self.names.add_root(network, "")
        self._passes = []  # since the last update
        self._backward = None  # under way

    def begin_pass(self, network):
        if self.names.of(network) is not None:
            self._forward, self._calls = ForwardPass(self.observer), {}
            self._backward = BackwardPass(self.observer, None, is_recorded=self.steps.is_due)
            self._backward.forwards[self._forward] = None

    def layer_gave(self, layer, output):
        if self._backward and self._backward.is_recorded:
            facts = LayerFacts("Dense", "product", True, layer.activation)
            inputs = [(call, "") for call in self._forward.calls[-1:]]
            call = self._calls[layer] = self._forward.add_call(self.names.of(layer), facts, inputs)
            call.add_output(output, axes=Axes(feature=-1, batch=0))

    def layer_got(self, layer, gradient):
        if self._backward and self._backward.is_recorded:
            self._backward.add_gradient(self._calls[layer], gradient)

    def end_pass(self, loss):
        if self._backward:
            self._backward.loss = loss
            self._passes.append(self._backward)
            self._backward = None

    def updated(self, optimizer, before):
        """`before` has each weight's values and gradient as the step found them."""
        if not any(map(self.names.weight, optimizer.weights)):
            return
        self.steps.count_steps(optimizer, "SGD")
        whole, self._passes = self.steps.combine(self._passes), []
        update = Update(optimizer, [whole], scalars={"learning_rate": optimizer.rate})
        if self.steps.wants_step(optimizer):
            update.weights = [
                WeightUpdate(named, old, Change(old, weight.values), gradient / whole.micro_batches)
                for weight, (old, gradient) in zip(optimizer.weights, before, strict=True)
                if (named := self.names.weight(weight))
            ]
        self.steps.update(update)


def install(patches):
    patches.wrap(Network, "learn", _learn)
    patches.wrap(Dense, "forward", _forward)
    patches.wrap(Dense, "backward", _backward)
    patches.wrap(SGD, "step", _step)


def _learn(original, network, x, y):
    HOOKS.broadcast("beginning a pass", lambda listener: listener.begin_pass(network))
    loss = original(network, x, y)
    HOOKS.broadcast("ending a pass", lambda listener: listener.end_pass(loss))
    return loss


def _forward(original, layer, x):
    output = original(layer, x)
    HOOKS.broadcast("reading an output", lambda listener: listener.layer_gave(layer, output))
    return output


def _backward(original, layer, gradient):
    HOOKS.broadcast("reading a gradient", lambda listener: listener.layer_got(layer, gradient))
    return original(layer, gradient)


def _step(original, optimizer):
    before = [(weight.values, weight.grad) for weight in optimizer.weights]
    original(optimizer)
    HOOKS.broadcast("reading a step", lambda listener: listener.updated(optimizer, before))


class ToyAdapter(Adapter):
    def claims(self, target):
        return isinstance(target, Network)

    def attach(self, observer, targets, optimizers):
        listener = ToyListener(observer, targets)
        observer.announce(listener.names.shapes())
        return HOOKS.attach(listener, install)


ADAPTER = ToyAdapter()
