"""See, check and steer every gradient in a training run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradsight._core.errors import GradsightError, GradsightWarning

if TYPE_CHECKING:
    from gradsight._api.load import load
    from gradsight._api.watch import Watcher, tap, watch
    from gradsight._store.run import Run

__all__ = [
    "GradsightError",
    "GradsightWarning",
    "Run",
    "Watcher",
    "load",
    "tap",
    "watch",
]

# Each name is imported on first use: numba and pandas take a second that `--help` should not.
_HOMES = {
    "Run": "_store.run",
    "Watcher": "_api.watch",
    "load": "_api.load",
    "tap": "_api.watch",
    "watch": "_api.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradsight' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"gradsight.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
