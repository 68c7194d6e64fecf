"""What a listener does with Keras's optimizers and metrics, whatever the backend."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradsight._adapters.settings import settings_of
from gradsight._adapters.vocabulary import optimizer_facts
from gradsight._capture.events import NamedWeight, Update
from gradsight._capture.hook_set import Listener
from gradsight._core.framework import Framework
from .compat import inner_optimizer, optimizer_name, read_out
from .names import Names


class KerasListener(Listener):
    def __init__(self, names: Names, optimizers: Sequence[Any], framework: Framework) -> None:
        super().__init__(names.observer, framework)
        self.names = names
        names.go_on_to_model = self.steps.go_on_to_model
        self.only = list(map(inner_optimizer, optimizers))

    def follows(self, optimizer: Any, weights: Sequence[Any]) -> bool:
        """Whether this optimizer's update of these weights is to be reported."""
        inner = inner_optimizer(optimizer)
        is_chosen = not self.only or any(inner is each for each in self.only)
        return self.steps.is_counting(inner) or (is_chosen and self.names.concern(weights))

    def wanted(self, variable: Any) -> NamedWeight | None:
        weight = self.names.weight(variable)
        return weight if weight and self.steps.wants_weight(weight) else None

    def new_update(self, optimizer: Any, read: Mapping[str, float]) -> Update:
        """`read` has `counter`, `learning_rate`, `loss_scale` and `next_loss_scale`, if known."""
        inner, scalars = inner_optimizer(optimizer), dict(read)
        batches = getattr(inner, "gradient_accumulation_steps", None) or 1
        step, batch = divmod(int(scalars.pop("counter", 0)), batches)
        self.steps.count_steps(inner, optimizer_name(inner), step)
        if "loss_scale" in scalars:
            scalars["skipped"] = float(scalars.pop("next_loss_scale") < scalars["loss_scale"])
        update = Update(inner, [], None, scalars, batches, batch)
        if self.steps.is_first_step(inner):
            decay = getattr(inner, "weight_decay", None) or 0
            decay = float(decay) if isinstance(decay, int | float) else None
            update.facts = optimizer_facts(inner.__class__, decay)
            self.steps.describe_settings(inner, settings_of(vars(inner) | {"weight_decay": decay}))
        return update

    def remember_weights(self, optimizer: Any, variables: Sequence[Any]) -> None:
        if self.steps.is_first_step(optimizer):
            named = {weight.name: x for x in variables if (weight := self.wanted(x))}
            sizes = {name: math.prod(x.shape) for name, x in named.items()}
            self.steps.remember_weights(optimizer, sizes, lambda x: partial(read_out, named[x]))

    def log_metrics(self, logs: Any) -> None:
        """Keras's own `loss` is a running mean, and the run has each step's, and the rate."""
        with self.observer.guard("reading Keras's metrics"):
            given = logs.items() if isinstance(logs, Mapping) else ()
            others = ((name, x) for name, x in given if name not in ("loss", "learning_rate"))
            numbers = {name: x for name, x in others if not isinstance(x, dict | str)}
            self.steps.log_metrics({name: x for name, x in numbers.items() if np.ndim(x) == 0})
