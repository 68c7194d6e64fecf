"""The collector for the rules, which keeps to a budget."""

import gc
import math

import numpy as np

from gradsight._core.budget import Budget
from gradsight._core.guard import FAILURE
from gradsight._core.tensors import WEIGHT_KINDS, Array, Tensor
from gradsight._stats.summary import Summary
from .allowance import Allowance
from .collector import Collector, WholeDraft, summary_of_tensor

# Shares of the memory. The rest is for the float64 step.
_VALUES, _FOR_WEIGHTS = 3 / 4, 1 / 4
# Bytes of the budget for each op: of a first backward pass, and of all that follows it in a step.
_NEEDED_OP, _FURTHER_OP = 40e3, 800e3


class _WeightsDraft(WholeDraft):
    """The rules read ops, so of a layer's tensors at most statistics are kept."""

    def add(self, tensor: Tensor) -> None:
        if tensor.kind == "activation":
            self._note(tensor, summary_of_tensor(tensor))
        elif tensor.kind not in WEIGHT_KINDS:
            self._note(tensor, np.empty(0))
        elif (twin := self._twin_of(tensor)) is not None:
            self._note(tensor, twin)
        else:
            super().add(tensor)

    def _twin_of(self, tensor: Tensor) -> Array | None:
        if isinstance(tensor.values, np.ndarray) and float(tensor.scale) == 1:
            return self._allowance.twin_of(tensor.values)
        return None

    def _note(self, tensor: Tensor, values: Array | Summary) -> None:
        self.feature_axes[tensor.name] = tensor.feature_axis
        self._join((tensor.name, tensor.kind), values)


class CheckCollector(Collector):
    """Collects steps with their ops. All collectors of one budget share its memory."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(ops=True)
        self.budget, earlier = budget, budget.memory_used
        self._allowance = allowance = Allowance(_VALUES * budget.memory - earlier())
        budget.memory_used = lambda: earlier() + allowance.used

    def has_room_for(self, size: float) -> bool:
        return self._allowance.fits(size)

    def wants_insides(self) -> bool:
        return False

    def wants_more_ops(self, count: int, has_gradients: bool) -> bool:
        self.budget.show_progress()
        if not has_gradients:
            return count * _NEEDED_OP < self.budget.memory
        is_roomy = self.budget.memory_used() < _FOR_WEIGHTS * self.budget.memory
        return is_roomy and count * _FURTHER_OP < self.budget.memory

    def draft(self) -> WholeDraft:
        return _WeightsDraft(self._allowance)

    def offer(self, values: Array) -> Array | Summary:
        reserve = _FOR_WEIGHTS * self.budget.memory
        return self._allowance.offer(values, reserve if math.isfinite(reserve) else 0)

    def warn(self, topic: str, message: str) -> None:
        """Warn of failures only: the rules say by themselves what they lack."""
        if topic.startswith(FAILURE):
            super().warn(topic, message)

    def _next_allowance(self) -> Allowance:
        if self._allowance.used > self._allowance.limit / 8:
            gc.collect()  # the ops of a step that was let go of refer to each other
        return self._allowance
