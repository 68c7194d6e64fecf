"""`gs.restrict` for `torch.optim`.

The swap is made by the last of a step's pre-hooks and undone by the first of its post-hooks. So
every other hook, and every closure, sees the real parameters with their real gradients.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradsight._core.errors import GradsightError
from gradsight._core.parts import untrained
from . import strategies
from .block import ChosenElements, part_of

# The parameters now under restriction, each with the optimizers that it is restricted in.
# Ask with `in`. A WeakSet would compare tensors element by element.
RESTRICTED = WeakIdKeyDictionary()
# Not every wrapper: one such as Lookahead moves weights after its inner optimizer has stepped.
_PASS_STEPS_ON = ("LightningOptimizer", "AcceleratedOptimizer")


def restrict(
    optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
) -> AbstractContextManager[None] | None:
    while any(kind.__name__ in _PASS_STEPS_ON for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        return None
    if not getattr(type(optimizer).step, "hooked", False):
        raise GradsightError(
            f"Cannot restrict a {type(optimizer).__name__}: its step runs no hooks. Have its "
            "class call Optimizer.__init__, or restrict the optimizer inside it if it moves no "
            "weights itself."
        )
    return _Restriction(optimizer, parts, on_update).installed()


class _Restriction:
    def __init__(
        self, optimizer: Any, parts: Sequence[tuple[Any, Any]], on_update: Callable[[], None]
    ) -> None:
        self._optimizer, self._on_update = optimizer, on_update
        self._parts = parts
        self._swaps = ExitStack()
        self._depth = 0  # a subclass that calls its parent's step may run the hooks again
        for parameter, index in parts:
            _, name = _find(optimizer, parameter)
            _require_free(optimizer, parameter, name)
            part_of(name, parameter, index)

    @contextmanager
    def installed(self) -> Iterator[None]:
        optimizer = self._optimizer
        with (
            optimizer.register_step_pre_hook(self._before_step) as before,
            optimizer.register_step_post_hook(self._after_step) as after,
            _around_step(optimizer, lambda: self._innermost(before, after)),
            self._innermost(before, after),  # for a step method that was looked up earlier
            _marked(optimizer, [parameter for parameter, _ in self._parts]),
        ):
            yield

    @contextmanager
    def _innermost(self, before: Any, after: Any) -> Iterator[None]:
        """Put our hooks next to the step. If it raises no post-hook runs, so undo the swap here."""
        for handle, last in ((before, True), (after, False)):
            if handle.id in (hooks := handle.hooks_dict_ref()) and not self._depth:
                hooks.move_to_end(handle.id, last)
        depth = self._depth
        try:
            yield
        finally:
            self._depth = depth
            if not depth:
                self._swaps.close()

    def _before_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        has_closure = True
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._unswapped(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._unswapped(args[1]), *args[2:])
        else:
            has_closure = False
        if not (has_closure and strategies.is_plain(optimizer)):
            self._swap(self._select())
        return args, kwargs

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swaps.close()
            self._on_update()

    def _unswapped(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a closure so that it runs on the real parameters, and swaps again afterwards."""
        select = functools.cache(self._select)  # a line search keeps the rows first "touched"

        def call(*args: Any, **kwargs: Any) -> Any:
            self._swaps.close()
            loss = closure(*args, **kwargs)
            self._swap(select())
            return loss

        return call

    def _select(self) -> list[tuple[dict[str, Any], Any, ChosenElements]]:
        """Read the indices anew, since the user may have changed a tensor in place."""
        chosen = []
        for parameter, index in self._parts:
            group, name = _find(self._optimizer, parameter)
            part = part_of(name, parameter, index)
            if parameter.ndim:  # the only index of a scalar chooses all of it
                chosen.append((group, parameter, ChosenElements(part, parameter)))
        return chosen

    def _swap(self, chosen: list[tuple[dict[str, Any], Any, ChosenElements]]) -> None:
        with ExitStack() as made:
            for group, parameter, elements in chosen:
                made.enter_context(strategies.swap(self._optimizer, group, parameter, elements))
            self._swaps = made.pop_all()


def _find(optimizer: Any, parameter: Any) -> tuple[dict[str, Any], str]:
    """A parameter's group, and its name there. Only `named_parameters()` gives it a real one."""
    for number, group in enumerate(optimizer.param_groups):
        for place, each in enumerate(group["params"]):
            if each is parameter:
                names = group.get("param_names")
                return group, names[place] if names else f"param_groups[{number}][{place}]"
    shape = getattr(parameter, "shape", None)
    kind = type(parameter).__name__
    raise untrained(kind if shape is None else f"{kind} of shape {tuple(shape)}")


def _require_free(optimizer: Any, parameter: Any, name: str) -> None:
    if id(optimizer) in RESTRICTED.get(parameter, ()):
        cause = "an outer block restricts it already. Join the indices, or use one mask"
    elif torch.nn.parameter.is_lazy(parameter):
        cause = "it has no shape yet. Call its lazy module once first"
    elif hasattr(parameter, "device_mesh"):
        cause = "it is sharded over processes. Leave it out of the sharding"
    else:
        return
    raise GradsightError(f"Cannot restrict {name!r}: {cause}.")


@contextmanager
def _marked(optimizer: Any, parameters: list[Any]) -> Iterator[None]:
    for parameter in parameters:
        RESTRICTED.setdefault(parameter, set()).add(id(optimizer))
    try:
        yield
    finally:
        for parameter in parameters:
            RESTRICTED[parameter].remove(id(optimizer))
            if not RESTRICTED[parameter]:
                del RESTRICTED[parameter]


@contextmanager
def _around_step(
    optimizer: Any, context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Run each `optimizer.step` in a context. Schedulers and GradScaler inspect that method."""
    inner, was_wrapped = optimizer.step, "step" in vars(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(_: Any, *args: Any, **kwargs: Any) -> Any:
        with context():
            return inner(*args, **kwargs)

    vars(step).update(vars(inner) | vars(step))  # a scheduler looks for the mark that it left
    optimizer.step = ours = MethodType(step, optimizer)
    try:
        yield
    finally:
        if optimizer.step is ours:  # else a scheduler made in the block now calls through ours
            del optimizer.step
            if was_wrapped:
                optimizer.step = inner
