"""See, check and steer every gradient in a training run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradsight._core.errors import GradsightError, GradsightWarning

if TYPE_CHECKING:
    from gradsight._api.diagnose import diagnose
    from gradsight._api.gradients import gradients, why_none
    from gradsight._api.load import load
    from gradsight._api.restrict import restrict
    from gradsight._api.steps import check, objective, objectives, snapshot
    from gradsight._api.watch import Watcher, tap, watch
    from gradsight._core.findings import Finding, Report
    from gradsight._core.snapshot import Objective, Snapshot
    from gradsight._debugger.api import debug
    from gradsight._store.run import Run

__all__ = [
    "Finding",
    "GradsightError",
    "GradsightWarning",
    "Objective",
    "Report",
    "Run",
    "Snapshot",
    "Watcher",
    "check",
    "debug",
    "diagnose",
    "gradients",
    "load",
    "objective",
    "objectives",
    "restrict",
    "snapshot",
    "tap",
    "watch",
    "why_none",
]

# Each name is imported on first use: numba and pandas take a second that `--help` should not.
_HOMES = {
    "Finding": "_core.findings",
    "Objective": "_core.snapshot",
    "Report": "_core.findings",
    "Run": "_store.run",
    "Snapshot": "_core.snapshot",
    "Watcher": "_api.watch",
    "check": "_api.steps",
    "debug": "_debugger.api",
    "diagnose": "_api.diagnose",
    "gradients": "_api.gradients",
    "load": "_api.load",
    "objective": "_api.steps",
    "objectives": "_api.steps",
    "restrict": "_api.restrict",
    "snapshot": "_api.steps",
    "tap": "_api.watch",
    "watch": "_api.watch",
    "why_none": "_api.gradients",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradsight' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"gradsight.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
