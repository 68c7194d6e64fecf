"""Notes, at every step, how to make its loss again.

A model's call is noted as a whole. A torch function mode notes the ops that follow it, up to the
backward pass. The mode is off inside models and compiled code, where it would close fast paths.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from gradsight._capture.patches import Original, Patches
from gradsight._capture.rerun import Held, Result, Work, mapped
from gradsight._core.guard import Guard, is_own_code
from gradsight._core.identity import IdentityMap
from gradsight._core.source import line_now
from .. import compat
from .call_state import CallState

_MOST_CALLS = 4096  # of torch's functions after a model's. Past that no backward pass is coming
_RANDOM = "dropout", "gumbel", "rrelu", "attention"  # functions that draw, and carry a gradient


class Loss(NamedTuple):
    """A scalar that no backward pass has started from."""

    result: Result
    value: Any


class _Thread(threading.local):
    calls_left = 0
    is_handling = False  # inside `_handle`, where torch has taken the mode off
    first_model = 0  # the id of the first model called since the last backward pass
    is_training = True
    latest: Loss | None = None


class ForwardLog:
    """`guard` makes a `Guard`. `on_abandoned` is given each loss that the loop left unused."""

    def __init__(
        self,
        guard: Callable[[str], Guard],
        on_compiled: Callable[[], object],
        on_abandoned: Callable[[Loss], None],
    ) -> None:
        self._guard, self._on_compiled, self._on_abandoned = guard, on_compiled, on_abandoned
        self._results: IdentityMap[Result] = IdentityMap()
        self._thread, self._mode = _Thread(), compat.OnEachFunction(self._handle)
        self._patches: Patches | None = None
        self.copies_batches = False  # the program changes them in place
        self.has_no_model = False  # it trains bare tensors, so the mode must be on beforehand
        self.has_run_compiled: bool | None = None  # since the hooks came. None if it is not known

    def install(self, patches: Patches) -> None:
        self._patches, self.copies_batches, self.has_no_model = patches, False, False
        self.has_run_compiled = None
        self.follow_compiler()
        patches.callback(self._close)
        compat.skip_frame(patches.wrap(torch.Tensor, "backward", self._leaving))

    def _close(self) -> None:
        self.leave()
        self._results.clear()
        self._patches = self._thread.latest = None

    def enter(self) -> None:
        if self._patches and not self._thread.is_handling:
            self._thread.calls_left = _MOST_CALLS
            self.follow_compiler()
            compat.enter_function_mode(self._mode)

    def enter_without_model(self) -> None:
        """Turn the mode on after a pass or a step, unless compiled code may have called that."""
        has_run = self.has_run_compiled
        if not (compat.has_compiled() if has_run is None else has_run):
            self.enter()

    def follow_compiler(self) -> None:
        """Hook the entry into compiled code, once the program has imported the compiler."""
        patches, compiler = self._patches, sys.modules.get(compat.COMPILER)
        if patches and compiler and not patches.has(compiler, compat.ENTERING_COMPILED):
            compat.skip_frame(patches.wrap(compiler, compat.ENTERING_COMPILED, self._compiling))
            self.has_run_compiled = False

    def leave(self) -> bool:
        """Returns whether the mode was on."""
        return compat.leave_function_mode(self._mode)

    @compat.uncompiled
    def _leaving(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.leave()
        return original(*args, **kwargs)

    @compat.uncompiled
    def _compiling(self, original: Original, callback: Any) -> Any:
        if callback:
            self.has_run_compiled = True
            self._on_compiled()
            self.leave()
        return original(callback)

    def call_model(self, model: Any, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        was_on, work, thread = self.leave(), None, self._thread
        if torch.is_grad_enabled() and not thread.is_handling:
            with self._guard("noting a model's call"):
                if thread.first_model in (0, id(model)):
                    self.abandon()
                    thread.first_model, thread.is_training = id(model), model.training
                run = partial(_call_again, compat.unwrapped(model))  # DDP would talk to its peers
                work = self._work(run, args, kwargs, is_random=True)
                work.model, self.has_no_model = model, False
        result = call()
        if work:
            with self._guard("noting a model's call"):
                was_on |= self._bind(work, tensors_in(result))
        if was_on:
            self.enter()
        return result

    def abandon(self) -> None:
        """Report the latest loss as unused, since no backward pass has started from it."""
        latest, self._thread.latest = self._thread.latest, None
        if latest and self._thread.is_training:
            self._on_abandoned(latest)

    def take(self, roots: Sequence[Any], seeds: Sequence[Any]) -> Any:
        """The log's stand-ins for the roots and seeds of a backward pass that is beginning."""
        thread = self._thread
        self.has_no_model = not thread.first_model and roots[0] not in self._results
        self.has_no_model |= not thread.first_model and thread.calls_left > 0
        thread.latest, thread.first_model = None, 0
        return mapped(self._stand_in, (list(roots), list(seeds)))

    def _handle(self, function: Any, args: Any, kwargs: Any) -> Any:
        thread = self._thread
        thread.calls_left -= 1
        if thread.calls_left < 0 or not (self._patches and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        if is_own_code() or compat.is_in_transform():
            return function(*args, **kwargs)
        name, work = getattr(function, "__name__", ""), None
        writes, is_random = _kind_of(name)
        run = partial(_apply_again, function, writes)
        if is_random or (writes and any(x.requires_grad for x in tensors_in(args))):
            with self._guard("noting an op"):  # what it starts from is gone afterwards
                work = self._work(run, args, kwargs, is_random, copies=writes)
        thread.is_handling = True
        try:
            result = function(*args, **kwargs)
        finally:
            thread.is_handling = False
        made = tensors_in(args[0] if writes and args else result, depth=1)
        if any(each.grad_fn is not None for each in made):
            with self._guard("noting an op"):
                work = work or self._work(run, args, kwargs, False)
                work.is_loss = "loss" in name or "entropy" in name
                work.name = name
                self._bind(work, made)
        return result

    def _work(
        self, run: Callable[..., Any], args: Any, kwargs: Any, is_random: bool, copies: bool = False
    ) -> Work:
        arguments = mapped(partial(self._stand_in, copies=copies), (args, kwargs))
        return Work(partial(CallState.now(is_random).run, run), arguments, line_now())

    def _stand_in(self, leaf: Any, copies: bool = False) -> Any:
        if type(leaf) is not torch.Tensor or (leaf.requires_grad and leaf.is_leaf):
            return leaf
        if leaf.requires_grad and (result := self._results.get(leaf)):
            return result
        held = leaf.detach().clone() if copies or self.copies_batches else leaf.detach()
        return Held(held, leaf.requires_grad, compat.version_or_none(held))

    def _bind(self, work: Work, tensors: Sequence[Any]) -> bool:
        """Note the tensors as this work's results. Returns whether a gradient can reach any."""
        tracked = [(place, x) for place, x in enumerate(tensors) if x.grad_fn is not None]
        for place, tensor in reversed(tracked):
            self._results[tensor] = result = Result(work, place)
            if not tensor.ndim:
                self._thread.latest = Loss(result, tensor.detach())
        return bool(tracked)


def _call_again(model: Any, args: Any, kwargs: Any) -> list[Any]:
    return tensors_in(model(*args, **kwargs))


def _apply_again(function: Any, writes: bool, args: Any, kwargs: Any) -> list[Any]:
    result = function(*args, **kwargs)
    return tensors_in(args[0] if writes and args else result, depth=1)


@cache
def _kind_of(name: str) -> tuple[bool, bool]:
    """Whether a function of this name changes its first argument, and whether it draws."""
    is_method = name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
    writes = is_method or (name.endswith("_") and not name.endswith("__"))
    return writes and name != "requires_grad_", any(word in name for word in _RANDOM)


def tensors_in(given: Any, depth: int = 4) -> list[Any]:
    """The tensors in a nest, and in the attributes of an object such as a distribution."""
    return [given] if isinstance(given, torch.Tensor) else list(_inside(given, depth))


def _inside(given: Any, depth: int) -> Iterator[Any]:
    parts: Any = ()
    if isinstance(given, tuple | list | dict):
        parts = given.values() if isinstance(given, dict) else given
    elif depth > 1 and not callable(given):
        parts = getattr(given, "__dict__", {}).values()
    for part in parts if depth else ():
        yield from tensors_in(part, depth - 1)
