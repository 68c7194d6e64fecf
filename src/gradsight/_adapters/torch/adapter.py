"""What the rest of gradsight calls."""

from collections.abc import Sequence
from typing import Any

import torch

from gradsight._core.adapter import Adapter, Attachment, DryRuns, Ranks, Restricts, Taps
from gradsight._core.observer import Observer
from .ops import dry_run
from .ops.replay import replay
from .record import forward, names
from .record.install import install
from .record.listener import FORWARD_LOG, HOOKS, TorchListener
from .restrict import step_hooks
from .tensors import sharding


class TorchAdapter(Adapter, Taps, DryRuns, Restricts, Ranks):
    tap = staticmethod(forward.tap)
    trace = staticmethod(dry_run.trace)
    dry_run = staticmethod(dry_run.dry_run)
    restrict = staticmethod(step_hooks.restrict)
    rank_and_world_size = staticmethod(sharding.rank_and_world_size)

    def claims(self, target: object) -> bool:
        return names.is_module(target) or isinstance(target, torch.Tensor)

    def is_optimizer(self, thing: object) -> bool:
        return isinstance(getattr(thing, "optimizer", thing), torch.optim.Optimizer)

    def attach(
        self, observer: Observer, targets: Sequence[Any], optimizers: Sequence[Any]
    ) -> Attachment:
        listener = TorchListener(observer, targets, optimizers, replay=replay)
        if not any(map(torch.nn.parameter.is_lazy, listener.names.weights)):
            observer.announce(listener.names.shapes())
        attachment = HOOKS.attach(listener, install)
        if observer.wants_incidents and targets and not any(map(names.is_module, targets)):
            FORWARD_LOG.enter()  # no model's call will

        def close() -> None:
            FORWARD_LOG.abandon()
            attachment.close()

        return Attachment(close, attachment.flush)

    def count_optimizers(self) -> int:
        own = (vars(each).get("param_groups") for each in names.living(torch.optim.Optimizer))
        return len({id(groups) for groups in own if groups})  # a wrapper has none, or shares them


ADAPTER = TorchAdapter()
