"""Compiles a function to machine code, once for a machine."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(fastmath: bool | set[str] = False) -> Callable[[Function], Function]:
    """Numba keeps the code beside the source, or else in the user's cache folder."""

    def compile(function: Function) -> Function:
        options: dict[str, Any] = {"nogil": True, "fastmath": fastmath, "error_model": "numpy"}
        try:
            return cast(Function, numba.njit(cache=True, **options)(function))
        except RuntimeError:  # it can write to neither, so each process compiles for itself
            return cast(Function, numba.njit(**options)(function))

    return compile
