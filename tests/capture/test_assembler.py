"""Events in, steps out, with no framework."""

import threading

import numpy as np
import pytest

import gradsight as gs
from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import BackwardPass, ForwardPass, NamedWeight, Update, WeightUpdate
from gradsight._core.facts import WeightFacts
from gradsight._core.framework import Framework
from gradsight._core.tensors import Change
from gradsight._recording.collector import Collector

WEIGHT = NamedWeight("w", WeightFacts(layer=""))


def assembler(losses="mean"):
    steps = StepAssembler(Collector(ops=False), Framework("test", micro_batch_losses=losses))
    steps.count_steps("sgd", "SGD")
    return steps, steps.observer.snapshots


def backward_pass(steps, loss, scale=1.0, forwards=1):
    backward = BackwardPass(steps.observer, loss * scale, scale)
    for place in range(forwards):
        call = (forward := ForwardPass(steps.observer)).add_call("layer")
        call.add_output(np.full((1, 2), float(place)))
        backward.forwards[forward] = None
        backward.add_gradient(call, np.full((1, 2), loss * scale))
    return backward


def moved(before, after, gradient, scale=1.0):
    old, new = np.array([before], float), np.array([after], float)
    return [WeightUpdate(WEIGHT, old, Change(old, new), np.array([gradient * scale]), scale)]


@pytest.mark.parametrize(("losses", "loss"), [("sum", 4), ("mean", 2)])
def test_micro_batches_combine_as_the_adapter_states(losses, loss):
    steps, seen = assembler(losses)
    passes = [backward_pass(steps, 1.0, scale=8), backward_pass(steps, 3.0, scale=2)]
    steps.update(Update("sgd", [steps.combine(passes)], []))
    assert seen[0].loss == loss
    assert seen[0]["layer", "activation_grad"].tolist() == [[1, 1], [3, 3]]
    assert seen[0].facts[""]["micro_batch_losses"] == losses


def test_an_optimizer_that_accumulates_makes_one_step_and_drops_a_skipped_batch():
    steps, seen = assembler()
    batches = [(0, 1.0, 5, 0), (1, 99.0, 5, 1), (1, 2.0, 5, 0), (2, 6.0, 4, 0)]
    ends = []
    for place, value, after, skipped in batches:
        passes, weights = [backward_pass(steps, value)], moved(5, after, value, scale=4.0)
        ends.append(steps.update(Update("sgd", passes, weights, {"skipped": skipped}, 3, place)))
    [step] = seen
    assert ends == [False, False, False, True]
    assert (step.loss, step["w", "weight_grad"], step["w", "update"]) == (3, 3, -1)


def test_a_model_that_is_called_twice_for_one_loss_is_numbered():
    steps, seen = assembler()
    steps.update(Update("sgd", [backward_pass(steps, 1.0, forwards=2)], []))
    assert seen[0].names("activation") == seen[0].names("activation_grad") == ["layer", "layer#2"]
    assert seen[0]["layer#2", "activation"].tolist() == [[1, 1]]


def test_each_distinct_failure_is_named_once_and_costs_no_count():
    def failing(error):
        raise error
        yield

    steps, seen = assembler()
    errors = [KeyError("a"), KeyError("b"), MemoryError("3 bytes"), MemoryError("4 bytes")]
    with pytest.warns(gs.GradsightWarning) as caught:
        for error in errors:
            steps.update(Update("sgd", [backward_pass(steps, 1.0)], failing(error)))
    assert ["KeyError" in str(each.message) for each in caught] == [True, False]
    assert [(each.step, each.loss) for each in seen] == [(0, 1), (1, 1), (2, 1), (3, 1)]


def test_threads_that_train_side_by_side_lose_no_step():
    steps, seen = assembler()

    def train(name):
        steps.count_steps(name, name)
        for step in range(200):
            steps.update(Update(name, [backward_pass(steps, float(step))], []))

    threads = [threading.Thread(target=train, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in "abc":
        assert [(x.step, x.loss) for x in seen if x.optimizer == name] == [
            (n, n) for n in range(200)
        ]
