"""Two ways to keep one optimizer step to the chosen elements of a parameter."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import optim

from .block import ChosenElements

_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
)
_BY_MATRIX = tuple(getattr(optim, name) for name in ("Adafactor", "Muon") if hasattr(optim, name))


def is_plain(optimizer: Any) -> bool:
    """Whether its step is torch's own, and of the kind that calls any closure once, first."""
    is_own = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_own and isinstance(optimizer, _ELEMENTWISE + _BY_MATRIX)


def swap(
    optimizer: Any, group: dict[str, Any], parameter: Any, elements: ChosenElements
) -> AbstractContextManager[None]:
    """While this is entered, whatever the optimizer does reaches only the chosen elements."""
    has_block = elements.is_grid or isinstance(optimizer, _ELEMENTWISE)
    way = _stand_in if is_plain(optimizer) and has_block else _put_back
    return way(optimizer, group, parameter, elements)


@contextmanager
def _stand_in(
    optimizer: Any, group: dict[str, Any], parameter: Any, elements: ChosenElements
) -> Iterator[None]:
    """The optimizer gets a parameter made of the chosen elements, with their state."""
    gradient, block = parameter.grad, elements.take(parameter)
    # The mean over an empty block would put NaN in Adafactor's factors.
    if gradient is not None and (block.numel() or isinstance(optimizer, _ELEMENTWISE)):
        stays_sparse = _stays_sparse(optimizer, gradient)
        block.grad = (elements.sparse_block if stays_sparse else elements.take)(gradient)
    state = _dense_state(optimizer, parameter)
    optimizer.state[block] = {
        key: elements.take(value) if elements.covers(value) else value
        for key, value in state.items()
    }
    place = next(place for place, each in enumerate(group["params"]) if each is parameter)
    group["params"][place] = block
    try:
        yield
    finally:
        group["params"][place] = parameter
        elements.put(parameter, block)
        for key, value in optimizer.state.pop(block).items():
            if isinstance(value, torch.Tensor) and value.ndim:
                if state.get(key) is None:
                    state[key] = _initial_state(optimizer, group, parameter, key)
                elements.put(state[key], value)
            else:
                state[key] = value
        _keep_state(optimizer, group, parameter, state)


@contextmanager
def _put_back(
    optimizer: Any, group: dict[str, Any], parameter: Any, elements: ChosenElements
) -> Iterator[None]:
    """The optimizer gets the whole parameter with zeros for the other gradients."""
    gradient, before = parameter.grad, parameter.detach().clone()
    if gradient is not None and _stays_sparse(optimizer, gradient):
        parameter.grad = elements.sparse_whole(gradient)
    elif gradient is not None:
        chosen = torch.zeros_like(parameter)
        elements.put(chosen, elements.take(gradient))
        parameter.grad = chosen
    state = _dense_state(optimizer, parameter)
    watched = _FirstValues(state)
    # LBFGS files one history of all parameters under the first, and no element has a share in it.
    if not isinstance(optimizer, optim.LBFGS):
        optimizer.state[parameter] = watched
    try:
        yield
    finally:
        parameter.grad = gradient
        _restore_rest(parameter, before, elements)
        if not isinstance(optimizer, optim.LBFGS):
            after = optimizer.state.pop(parameter, {})
            for key, value in after.items():
                first = watched.first.get(key)
                if isinstance(optimizer, optim.SGD) and key == "momentum_buffer":
                    # It is born with the first step already in it.
                    first = first if key in state else torch.zeros_like(parameter)
                if first is not None and elements.covers(value) and value.shape == first.shape:
                    _restore_rest(value, first, elements)
            state.clear()
            state.update(after)
            _keep_state(optimizer, group, parameter, state)


class _FirstValues(dict[Any, Any]):
    """A parameter's state that keeps a copy of each tensor as it first was."""

    def __init__(self, state: dict[Any, Any]) -> None:
        self.first: dict[Any, Any] = {}
        self.update(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self.first and isinstance(value, torch.Tensor):
            self.first[key] = value.detach().clone()
        super().__setitem__(key, value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


def _restore_rest(tensor: Any, before: Any, elements: ChosenElements) -> None:
    elements.put(before, elements.take(tensor))
    tensor.data.copy_(before)  # through .data, a graph that a closure still needs stays valid


def _stays_sparse(optimizer: Any, gradient: Any) -> bool:
    return bool(gradient.is_sparse) and isinstance(optimizer, optim.SparseAdam)


def _dense_state(optimizer: Any, parameter: Any) -> dict[Any, Any]:
    """SGD's momentum is sparse after sparse gradients, and then cannot be written by index."""
    state: dict[Any, Any] = optimizer.state.get(parameter, {})
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.is_sparse:
            state[key] = value.to_dense()
    return state


def _keep_state(
    optimizer: Any, group: dict[str, Any], parameter: Any, state: dict[Any, Any]
) -> None:
    gradient, momentum = parameter.grad, state.get("momentum_buffer")
    is_nesterov = isinstance(optimizer, optim.SGD) and group["nesterov"] and momentum is not None
    if is_nesterov and gradient is not None and gradient.is_sparse:
        # An unrestricted step adds this to its sparse gradient, which torch does only if sparse.
        state["momentum_buffer"] = state["momentum_buffer"].to_sparse(gradient.sparse_dim())
    if state:
        optimizer.state[parameter] = state


def _initial_state(optimizer: Any, group: dict[str, Any], parameter: Any, key: str) -> Any:
    """What torch's own optimizers start from, for the elements that have had no step yet."""
    shape = parameter.shape
    if key == "row_var":
        return parameter.new_zeros((*shape[:-1], 1))
    if key == "col_var":
        return parameter.new_zeros((*shape[:-2], 1, shape[-1]))
    starts = {"step_size": group["lr"], "sum": optimizer.defaults.get("initial_accumulator_value")}
    start = float(starts.get(key, 0))
    return torch.full_like(parameter, complex(start, start) if parameter.is_complex() else start)
