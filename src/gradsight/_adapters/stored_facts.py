"""Reads a run's facts back, with no framework installed."""

from collections.abc import Mapping
from typing import Any

from gradsight._core.facts import Facts
from gradsight._core.framework import Framework
from . import vocabulary
from .jax.framework import JAX
from .keras.framework import KERAS
from .tensorflow.framework import SESSION, TAPE
from .torch.framework import TORCH

_FRAMEWORKS = {framework.name: framework for framework in (JAX, KERAS, SESSION, TAPE, TORCH)}


def read_facts(stored: Mapping[str, Mapping[str, Any]]) -> Facts:
    run = stored.get("", {})
    framework = _FRAMEWORKS.get(run.get("framework", ""), Framework())
    if "micro_batch_losses" in run:
        return Facts(stored, framework)
    completed = {
        name: _implied(name, known, framework) | dict(known) for name, known in stored.items()
    }
    return Facts(completed, framework)


def _implied(name: str, known: Mapping[str, Any], framework: Framework) -> dict[str, Any]:
    """A run without `micro_batch_losses` has no roles or axes either. They follow from names."""
    kind = str(known.get("type", ""))
    is_tanh = framework is TORCH and kind in ("RNN", "GRU", "RNNCell", "GRUCell")
    return {
        "role": vocabulary.role_named(kind, name),
        "activation": "tanh" if is_tanh else None,
        "loss_kind": vocabulary.loss_facts(str(known.get("loss", ""))).loss_kind,
        "purpose": vocabulary.weight_purpose(name),
        "unit_axis": 0 if framework is TORCH else -1,
    }
