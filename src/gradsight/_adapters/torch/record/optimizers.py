"""What can be told of an optimizer by looking at it."""

from typing import Any

import torch

from gradsight._adapters.settings import settings_of
from gradsight._adapters.vocabulary import optimizer_facts
from gradsight._capture.events import rate_name
from gradsight._core.facts import OptimizerFacts
from ..tensors.values import as_number


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def rates_of(optimizer: Any) -> dict[str, Any]:
    rates = enumerate(group.get("lr") for group in optimizer.param_groups)
    return {rate_name(place): as_number(rate) for place, rate in rates if rate is not None}


def facts_of(optimizer: Any) -> OptimizerFacts:
    decays = (group.get("weight_decay") for group in optimizer.param_groups)
    known = (float(decay) for decay in decays if isinstance(decay, int | float))
    return optimizer_facts(optimizer.__class__, max(known, default=None))


def settings(optimizer: Any) -> dict[str, Any]:
    """The settings of the optimizer's first group."""
    group: dict[str, Any] = next(iter(optimizer.param_groups), {})
    betas = dict(zip(("beta_1", "beta_2"), group.get("betas", ()), strict=False))
    return settings_of({"rho": group.get("alpha")} | group | betas)


def wraps_another(optimizer: Any) -> bool:
    """Whether it holds another optimizer, as a sharpness-aware one does."""
    return any(isinstance(each, torch.optim.Optimizer) for each in vars(optimizer).values())
