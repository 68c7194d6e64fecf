"""What decides the values of a call, besides its arguments and the weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from .. import compat


class CallState(NamedTuple):
    autocasts: list[tuple[str, torch.dtype]]
    generators: list[tuple[Any, Any]]  # each one's module and state

    @classmethod
    def now(cls, is_random: bool) -> "CallState":
        modules = compat.devices_in_use()
        casting = [kind for kind in modules if torch.is_autocast_enabled(kind)]
        states = [(x, x.get_rng_state()) for x in modules.values()] if is_random else []
        return cls([(kind, torch.get_autocast_dtype(kind)) for kind in casting], states)

    def set_generators(self) -> None:
        for module, state in self.generators:
            module.set_rng_state(state)

    def has_drawn_since(self) -> bool:
        return not all(torch.equal(x.get_rng_state(), state) for x, state in self.generators)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as restore:
            for kind in compat.devices_in_use():
                dtype = dict(self.autocasts).get(kind)
                restore.enter_context(torch.autocast(kind, dtype, dtype is not None, False))
            self.set_generators()
            return function(*args)
