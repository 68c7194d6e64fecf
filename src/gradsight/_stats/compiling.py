"""Compiles a function to machine code, once for a machine.

Users wait for that at their first step. So kernels are plain loops over arrays that their callers
made: each NumPy function that Numba has to compile adds up to half a second.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(fastmath: bool | set[str] = False) -> Callable[[Function], Function]:
    """Numba keeps the code beside the source, or else in the user's cache folder."""

    def compile(function: Function) -> Function:
        options: dict[str, Any] = {"nogil": True, "fastmath": fastmath, "error_model": "numpy"}
        options["no_cfunc_wrapper"] = True
        try:
            return cast(Function, numba.njit(cache=True, **options)(function))
        except RuntimeError:  # it can write to neither, so each process compiles for itself
            return cast(Function, numba.njit(**options)(function))

    return compile


class _Notice(event.Listener):
    """Says why the program pauses. Numba sends no event for code that it has kept."""

    was_given = False

    def on_start(self, compiling: Any) -> None:
        is_ours = compiling.data["dispatcher"].py_func.__module__.startswith(__package__)
        if is_ours and not self.was_given:
            self.was_given = True
            print(
                "gradsight: compiling its statistics for this machine. That takes a few seconds, "
                "and later runs skip it.",
                file=sys.stderr,
            )

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Notice())
