"""Puts back all that training steps changed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from gradsight._core.identity import IdentityMap
from gradsight._core.walk import all_objects
from .. import compat
from ..record.running import this_thread
from . import aten
from .versions import Layout

_STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class UndoWrites(ExitStack):
    """Saves the values of tensors as ops change them."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: IdentityMap[set[Layout]] = IdentityMap()  # by storage
        self._new: IdentityMap[None] = IdentityMap()  # storages that the steps made

    def __exit__(self, *error: Any) -> Any:
        with compat.without_dispatch(), torch.no_grad():
            return super().__exit__(*error)

    @contextmanager
    def following_writes(self) -> Iterator[None]:
        with compat.OnEachOp(self._dispatch):
            yield

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        arguments = compat.named_arguments(op, args, kwargs)
        with compat.without_dispatch(), torch.no_grad():
            if (generator := arguments.get("generator")) is not None:
                self.callback(generator.set_state, generator.get_state())
            for tensor in aten.written(op, arguments):
                self._save(tensor)
        returned = op(*args, **kwargs)
        if not (op.is_view or compat.written_arguments(op)):
            given = [x.untyped_storage() for x in aten.tensors_in(args) if _is_dense(x)]
            for tensor in filter(_is_dense, aten.tensors_in(returned)):
                if not any(tensor.untyped_storage() is each for each in given):
                    self._new[tensor.untyped_storage()] = None
        return returned

    def _save(self, tensor: Any) -> None:
        if _is_dense(tensor):
            # A lazy module keeps the first values that it is given, and loses its training.
            is_trained = isinstance(tensor, torch.nn.Parameter) and not this_thread.calls
            saved = self._saved.setdefault(storage := tensor.untyped_storage(), set())
            if Layout.of(tensor) in saved or (storage in self._new and not is_trained):
                return
            saved.add(Layout.of(tensor))
        self.callback((tensor.data if _is_dense(tensor) else tensor).copy_, tensor.clone())


class Undo(UndoWrites):
    """Also saves every module, optimizer and leaf tensor on entry, as a step may reach any."""

    def __init__(self, step: Any) -> None:
        super().__init__()
        self._step = step

    def __enter__(self) -> "Undo":
        self.enter_context(torch.random.fork_rng())
        is_of_interest: Callable[[Any], bool] = cache(
            lambda kind: issubclass(kind, (torch.Tensor, torch.nn.Module, *_STATEFUL))
        )
        with compat.without_dispatch():
            for found in [each for each in all_objects(self._step) if is_of_interest(type(each))]:
                self._note(found)
        return self

    def _note(self, found: Any) -> None:
        if isinstance(found, torch.nn.Module):
            if "training" in vars(found):
                self.callback(vars(found).update, training=found.training)
                self._keep_contents(compat.buffers_of(found))
        elif not isinstance(found, torch.Tensor):
            self._keep_contents(vars(found))
        elif torch.nn.parameter.is_lazy(found):
            self.callback(setattr, found, "grad", None)
        elif _may_be_trained(found):
            state = found.data, found.grad, found.requires_grad, compat.version_or_none(found)
            self.callback(_restore_leaf, found, *state)

    def _keep_contents(self, container: Any) -> None:
        """Restore nested dicts and lists on exit. In place, as other objects refer to them."""
        if isinstance(container, dict):
            self.callback(container.update, dict(container.items()))
            self.callback(container.clear)
            items = list(container.values())
        else:
            self.callback(container.__setitem__, slice(None), items := list(container))
        for item in items:
            if isinstance(item, dict | list):
                self._keep_contents(item)


def _may_be_trained(tensor: Any) -> bool:
    is_bare = type(tensor) is torch.Tensor and tensor.is_leaf and tensor.requires_grad
    return bool(is_bare or type(tensor) is torch.nn.Parameter)


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided)


def _restore_leaf(
    leaf: Any, data: Any, grad: Any, requires_grad: bool, version: int | None
) -> None:
    """With its old version, a graph that was built before can still be differentiated."""
    if _is_dense(leaf) and not leaf.is_meta and not leaf.is_set_to(data):
        leaf.data = data
    if leaf.grad is not grad:
        leaf.grad = grad
    if leaf.requires_grad != requires_grad:
        leaf.requires_grad = requires_grad
    if version is not None:
        compat.set_version(leaf, version)
