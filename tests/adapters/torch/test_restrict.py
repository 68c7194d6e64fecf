import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode

import gradsight as gs
from gradsight._adapters.torch.restrict.step_hooks import RESTRICTED

SHAPE = (5, 4, 3)


class Halved(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = parameter.grad / 2
        return super().step(closure)


class HandWritten(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("square", torch.ones_like(parameter))
            state["square"] = 0.9 * state["square"] + parameter.grad**2
            parameter.mul_(0.99).addcdiv_(parameter.grad, state["square"].sqrt(), value=-0.1)


DECAY = {"lr": 0.1, "weight_decay": 0.1}
ELEMENTWISE = {
    "SGD": partial(optim.SGD, momentum=0.9, dampening=0.1, **DECAY),
    "SGD nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True, **DECAY),
    "SGD fused": partial(optim.SGD, momentum=0.9, fused=True, **DECAY),
    "Adam": partial(optim.Adam, amsgrad=True, **DECAY),
    "AdamW foreach": partial(optim.AdamW, foreach=True, **DECAY),
    "AdamW fused": partial(optim.AdamW, fused=True, **DECAY),
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5, **DECAY),
    "Adagrad fused": partial(optim.Adagrad, fused=True, **DECAY),
    "ASGD": partial(optim.ASGD, t0=0, **DECAY),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, **DECAY),
    "Rprop": optim.Rprop,
    **{n: partial(getattr(optim, n), **DECAY) for n in ("Adadelta", "Adamax", "NAdam", "RAdam")},
    "subclass": partial(Halved, **DECAY),
    "hand-written": HandWritten,
}


def positions(size):
    return st.lists(st.integers(-size, size - 1), max_size=6)


def masks(shape):
    return st.integers(0, 99).map(lambda seed: np.random.default_rng(seed).random(shape) < 0.4)


INDICES = st.one_of(
    positions(5),
    st.tuples(st.slices(5), positions(4)),
    st.tuples(st.just(...), st.slices(3)),
    st.tuples(st.integers(-5, 4), st.integers(-4, 3), st.integers(-3, 2)),
    st.tuples(positions(5), positions(4)).map(lambda pair: np.ix_(*pair)),
    st.just(([0, 4, 0], slice(1, 3), [2, 0, 2])),
    masks(SHAPE),
    masks(SHAPE[:2]),
)


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weight(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def mask_of(index, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[index] = True
    return torch.from_numpy(mask)


def gradient_for(parameter, sparse_dim=0):
    """If sparse, it names some positions twice and others never."""
    if not sparse_dim:
        return torch.randn_like(parameter)
    at = torch.stack([torch.randint(size, (6,)) for size in parameter.shape[:sparse_dim]])
    values = torch.randn((6, *parameter.shape[sparse_dim:]), dtype=parameter.dtype)
    return torch.sparse_coo_tensor(at, values, parameter.shape, check_invariants=True)


def step(optimizer, parameter, gradient):
    parameter.grad = gradient
    optimizer.step()


def tensors_of(optimizer, parameter):
    state = optimizer.state.get(parameter, {})
    found = {key: value for key, value in state.items() if getattr(value, "ndim", 0)}
    return {key: value.detach().clone() for key, value in {"weight": parameter, **found}.items()}


def assert_same_bits(first, second):
    assert first.detach().numpy().tobytes() == second.detach().numpy().tobytes()


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", ELEMENTWISE)
@quick(15)
@given(index=INDICES, warm=st.booleans(), sparse_dim=st.integers(0, 3))
def test_chosen_elements_train_as_if_alone_and_the_rest_keep_every_bit(
    name, index, warm, sparse_dim
):
    whole, mask = weight(*SHAPE), mask_of(index)
    alone = whole.detach()[mask].requires_grad_()
    optimizer, reference = ELEMENTWISE[name]([whole]), ELEMENTWISE[name]([alone])
    for _ in range(2 * warm):
        gradient = gradient_for(whole)
        step(reference, alone, gradient[mask])
        step(optimizer, whole, gradient)
    before = tensors_of(optimizer, whole)
    with gs.restrict(optimizer, (whole, index)):
        for _ in range(2):
            gradient = gradient_for(whole, sparse_dim)
            values = gradient.to_dense().clone()
            step(reference, alone, values[mask])
            step(optimizer, whole, gradient)
            assert whole.grad is gradient
            assert_same_bits(gradient.to_dense(), values)
    after = {key: value.to_dense() for key, value in tensors_of(optimizer, whole).items()}
    expected = tensors_of(reference, alone)
    assert after.keys() == expected.keys()
    starts = {"step_size": 0.01, "square": 1.0}
    for key, value in after.items():
        start = before.get(key, torch.full_like(value, starts.get(key, 0.0)))
        assert_same_bits(value[~mask], start[~mask])
        assert_close(value[mask], expected[key])
    assert list(map(id, optimizer.state)) == [id(whole)]
    if not sparse_dim:
        fresh = ELEMENTWISE[name]([whole])
        fresh.load_state_dict(optimizer.state_dict())
        for _ in range(2):  # Rprop rests for a step when a gradient changes sign
            step(fresh, whole, torch.ones_like(whole))
        assert (whole != after["weight"])[~mask].all()


class OwnSparseAdam(optim.SparseAdam):
    def step(self):
        super().step()


@pytest.mark.parametrize("make", [optim.SparseAdam, OwnSparseAdam])
@quick(30)
@given(index=INDICES, sparse_dim=st.integers(1, 3))
def test_sparse_adam_still_skips_what_the_gradient_does_not_name(make, index, sparse_dim):
    whole, mask = weight(*SHAPE), mask_of(index)
    free = copy.deepcopy(whole)
    optimizer, reference = make([whole], lr=0.1), optim.SparseAdam([free], lr=0.1)
    gradients = [gradient_for(whole, sparse_dim) for _ in range(3)]
    for gradient in gradients:
        step(reference, free, gradient)
    step(optimizer, whole, gradients[0])
    before = tensors_of(optimizer, whole)
    with gs.restrict(optimizer, (whole, index)):
        for gradient in gradients[1:]:
            step(optimizer, whole, gradient)
    for key, value in tensors_of(optimizer, whole).items():
        assert_same_bits(value[~mask], before[key][~mask])
        assert_close(value[mask], tensors_of(reference, free)[key][mask])


@pytest.mark.parametrize("make", [optim.Adafactor, optim.Muon])
@pytest.mark.parametrize("index", [[0, 3], np.s_[:, 1:3], np.ix_([1, 4], [0, 3]), np.s_[2:3]])
def test_a_matrix_optimizer_sees_the_chosen_block_as_the_matrix(make, index):
    whole = weight(5, 4)
    mask, before = mask_of(index, (5, 4)), whole.detach().clone()
    alone = before[index].clone().requires_grad_()
    optimizer, reference = make([whole], **DECAY), make([alone], **DECAY)
    with gs.restrict(optimizer, (whole, index)):
        for _ in range(3):
            step(optimizer, whole, gradient_for(whole))
            step(reference, alone, whole.grad[index].clone())
    assert_close(whole[index], alone)
    assert_same_bits(whole[~mask], before[~mask])
    step(optimizer, whole, gradient_for(whole))
    assert (whole != before).all()


@pytest.mark.parametrize("make", [optim.Adafactor, optim.Muon])
@pytest.mark.parametrize("index", [([0, 3], [1, 2]), [1], []])
def test_a_matrix_optimizer_keeps_the_warm_state_of_the_rest(make, index):
    whole, mask = weight(5, 4), mask_of(index, (5, 4))
    optimizer = make([whole], **DECAY)
    step(optimizer, whole, gradient_for(whole))
    before = tensors_of(optimizer, whole)
    with gs.restrict(optimizer, (whole, index)):
        step(optimizer, whole, gradient_for(whole))
    for key, value in tensors_of(optimizer, whole).items():
        assert torch.equal(value != before[key], mask.sum_to_size(value.shape) > 0)


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.LBFGS, max_iter=3, lr=0.3),
        partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
        ELEMENTWISE["Adam"],
    ],
)
@pytest.mark.parametrize("index", [slice(0, 2), "touched"])
def test_a_closure_sees_the_real_parameter(make, index):
    whole, data = weight(4, 3), torch.randn(6, 4, dtype=torch.float64)
    if index == "touched":
        data[:, 2:] = 0
    rest, alone = whole.detach()[2:].clone(), whole.detach()[:2].clone().requires_grad_()
    optimizer, reference = make([whole]), make([alone])

    def evaluate(optimizer, matrix):
        optimizer.zero_grad()
        loss = ((data @ matrix() - 1) ** 4).mean()
        loss.backward()
        return loss.detach()

    with gs.restrict(optimizer, (whole, index)):
        optimizer.step(lambda: evaluate(optimizer, lambda: whole))
        loss = optimizer.step(closure=lambda: evaluate(optimizer, lambda: whole))
    for _ in range(2):
        expected = reference.step(lambda: evaluate(reference, lambda: torch.cat([alone, rest])))
    assert_close(loss, expected)
    assert_close(whole[:2], alone)
    assert_same_bits(whole[2:], rest)


def test_warm_lbfgs_history_moves_nothing_else():
    whole = weight(6)
    optimizer, seen = optim.LBFGS([whole], lr=0.1, max_iter=3), []

    def closure():
        optimizer.zero_grad()
        seen.append(whole.detach().clone())
        loss = (whole.cumsum(0) ** 2).sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    before = whole.detach().clone()
    seen.clear()
    with gs.restrict(optimizer, (whole, [0, 1])):
        optimizer.step(closure)
    assert all(torch.equal(each[2:], before[2:]) for each in [*seen, whole])
    assert (whole[:2] != before[:2]).all()


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_new = not (op.is_view or op._schema.is_mutable)
        if is_new and isinstance(result, torch.Tensor) and not result.is_sparse:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("make", [optim.Adam, optim.SparseAdam])
def test_touched_rows_of_a_sparse_embedding_make_nothing_of_the_tables_size(make):
    table = torch.nn.Embedding(5000, 4, sparse=True)
    optimizer = make(table.parameters())
    with gs.restrict(optimizer, (table.weight, "touched")):
        for rows in ([7, 9, 7], [3, 4999]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).sum().backward()
            before = table.weight.detach().clone()
            with LargestResult() as largest:
                optimizer.step()
            assert (table.weight != before).any(1).nonzero()[:, 0].tolist() == sorted(set(rows))
    assert 0 < largest.size < 100


def test_several_parameters_and_an_index_changed_in_place():
    first, second, free, scalar = parameters = weight(3, 2), weight(3), weight(2), weight()
    optimizer = optim.AdamW([{"params": [first, free]}, {"params": [second, scalar]}])
    rows, mask = torch.tensor([0]), torch.tensor([True, False, True])
    with (
        gs.restrict(optimizer, (first, rows), (second, mask)),
        gs.restrict(optimizer, (scalar, ())),
    ):
        for row in (0, 2):
            rows[0] = row
            before = copy.deepcopy(parameters)
            for parameter in parameters:
                parameter.grad = gradient_for(parameter)
            optimizer.step()
            expected = [mask_of([row], (3, 2)), mask, True, True]
            for old, new, moved in zip(before, parameters, expected, strict=True):
                assert ((old != new) == moved).all()
        assert first in RESTRICTED and free not in RESTRICTED
    assert first not in RESTRICTED and "step" not in vars(optimizer)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(fused):
    whole = torch.ones(3, requires_grad=True)
    optimizer, scaler = optim.SGD([whole], lr=0.25, fused=fused), torch.amp.GradScaler("cpu")
    with gs.restrict(optimizer, (whole, [1])):
        for factor in (1, np.inf, 2):
            optimizer.zero_grad()
            scaler.scale(whole.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert whole.tolist() == [1, 0.25, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("made_inside", [False, True])
def test_a_scheduler_keeps_its_hold_on_step(made_inside):
    whole = torch.zeros(2, requires_grad=True)
    optimizer = optim.SGD([whole], lr=1)
    make = partial(optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    scheduler = None if made_inside else make()
    with gs.restrict(optimizer, (whole, [1])):
        scheduler = scheduler or make()
        step(optimizer, whole, torch.ones(2))
        scheduler.step()
    step(optimizer, whole, torch.ones(2))
    scheduler.step()
    assert whole.tolist() == [-0.5, -1.5]


def test_every_other_hook_sees_the_real_parameter_and_the_true_update():
    whole = torch.zeros(2, requires_grad=True)
    optimizer, seen = optim.SGD([whole], lr=1), []

    def look(optimizer, *_):
        [parameter] = optimizer.param_groups[0]["params"]
        seen.append((parameter.tolist(), parameter.grad.tolist()))

    optimizer.register_step_post_hook(look)
    with (
        register_optimizer_step_pre_hook(look),
        register_optimizer_step_post_hook(look),
        gs.restrict(optimizer, (whole, [1])),
    ):
        optimizer.register_step_pre_hook(look)
        step(optimizer, whole, torch.ones(2))
    assert seen == [([0, 0], [1, 1])] * 2 + [([0, -1], [1, 1])] * 2


@pytest.mark.parametrize("make", [optim.SparseAdam, OwnSparseAdam])
def test_a_step_that_raises_leaves_all_in_place(make):
    whole = weight(3)
    optimizer, before, gradient = make([whole]), whole.detach().clone(), gradient_for(whole)
    with gs.restrict(optimizer, (whole, [1])):
        with pytest.raises(RuntimeError, match="dense"):
            step(optimizer, whole, gradient)
        assert optimizer.param_groups[0]["params"][0] is whole and whole.grad is gradient
        assert not optimizer.state
        step(optimizer, whole, gradient.to_sparse())
    assert (whole != before).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (torch.tensor([3]), "index 3 is out of range"),
        (torch.ones(2, dtype=torch.bool), "mask has shape"),
        (torch.ones(3, dtype=torch.bfloat16), "float32 values"),
    ],
)
def test_a_bad_index_is_refused_by_name(index, cause):
    layer = torch.nn.Linear(2, 3)
    block = gs.restrict(optim.SGD(layer.named_parameters()), (layer.bias, index))
    with pytest.raises(gs.GradsightError, match=f"'bias'.*{cause}"), block:
        pass


def test_an_index_that_goes_bad_raises_before_any_update():
    first, second, rows = weight(3), weight(3), torch.tensor([0])
    optimizer, before = optim.SGD([first, second]), first.detach().clone()
    block = gs.restrict(optimizer, (first, [0]), (second, rows))
    with pytest.raises(gs.GradsightError, match=r"param_groups\[0\]\[1\].*out of range"), block:
        rows[0] = 3
        step(optimizer, first, gradient_for(first))
    assert_same_bits(first, before)


def test_a_stranger_and_a_second_block_on_one_parameter_are_refused():
    whole = weight(3)
    optimizer = optim.SGD([whole])
    with pytest.raises(gs.GradsightError, match=r"\(2,\).*does not train"):
        gs.restrict(optimizer, (weight(2), [0])).__enter__()
    with (
        pytest.warns(gs.GradsightWarning, match="saw no update"),
        gs.restrict(optimizer, (whole, [0])),
        pytest.raises(gs.GradsightError, match="outer block"),
    ):
        gs.restrict(optimizer, (whole, [1])).__enter__()


def test_a_wrapper_whose_step_runs_no_hooks_is_refused():
    class Lookahead(optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer

    whole = weight(3)
    with pytest.raises(gs.GradsightError, match="Lookahead: its step runs no hooks"):
        gs.restrict(Lookahead(optim.SGD([whole])), (whole, [0])).__enter__()


def test_watch_records_the_true_update(tmp_path):
    layer = torch.nn.Linear(3, 4)
    optimizer, before = optim.AdamW(layer.parameters(), **DECAY), layer.weight.detach().clone()
    with gs.watch(layer, dir=tmp_path, every=1), gs.restrict(optimizer, (layer.weight, [1])):
        layer(torch.randn(2, 3)).sum().backward()
        optimizer.step()
    stats = gs.load(tmp_path).stats("weight", "update")
    [norm], [zeros] = stats["norm"], stats["zeros"]
    assert norm == pytest.approx((layer.weight - before).norm().item(), rel=1e-5)
    assert zeros == 9
