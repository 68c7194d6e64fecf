"""See, check and steer every gradient in a training run.

The examples in other docstrings go on from this one.

>>> import gradsight as gs
>>> import torch
>>> from torch import nn
>>> _ = torch.manual_seed(0)
>>> model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
>>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
>>> x = torch.randn(16, 2)
>>> y = x[:, :1] - x[:, 1:]
>>> def train_step(x, y):
...     optimizer.zero_grad()
...     nn.functional.mse_loss(model(x), y).backward()
...     optimizer.step()
>>> with gs.watch(model, dir="runs/a"):
...     for _ in range(30):
...         train_step(x, y)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradsight._core.errors import GradsightError, GradsightWarning

if TYPE_CHECKING:
    from gradsight._api.compare import compare
    from gradsight._api.gradients import gradients, why_none
    from gradsight._api.restrict import restrict
    from gradsight._api.runs import diagnose, load
    from gradsight._api.steps import check, objective, objectives, snapshot
    from gradsight._api.watch import Watcher, tap, watch
    from gradsight._compare.result import Comparison
    from gradsight._core.findings import Finding, Report
    from gradsight._core.incident import Incident
    from gradsight._core.snapshot import Objective, Snapshot
    from gradsight._debugger.api import debug
    from gradsight._store.run import Run

__all__ = [
    "Comparison",
    "Finding",
    "GradsightError",
    "GradsightWarning",
    "Incident",
    "Objective",
    "Report",
    "Run",
    "Snapshot",
    "Watcher",
    "check",
    "compare",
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
    "_api.compare": ["compare"],
    "_api.gradients": ["gradients", "why_none"],
    "_api.runs": ["diagnose", "load"],
    "_api.restrict": ["restrict"],
    "_api.steps": ["check", "objective", "objectives", "snapshot"],
    "_api.watch": ["Watcher", "tap", "watch"],
    "_compare.result": ["Comparison"],
    "_core.findings": ["Finding", "Report"],
    "_core.incident": ["Incident"],
    "_core.snapshot": ["Objective", "Snapshot"],
    "_debugger.api": ["debug"],
    "_store.run": ["Run"],
}


def __getattr__(name: str) -> Any:
    for home in (home for home, names in _HOMES.items() if name in names):
        globals()[name] = getattr(import_module(f"gradsight.{home}"), name)
        return globals()[name]
    raise AttributeError(f"module 'gradsight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
