"""`gs.snapshot`, `gs.objective`, `gs.objectives` and `gs.check`: one step, taken and undone."""

import inspect
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gradsight._adapters import registry
from gradsight._core import patterns
from gradsight._core.adapter import DryRuns, ReadsGraphs
from gradsight._core.budget import DEFAULT_BYTES, DEFAULT_SECONDS, Budget, OverBudget
from gradsight._core.errors import GradsightError, listing
from gradsight._core.findings import Finding, Report
from gradsight._core.observer import StepCall
from gradsight._core.patterns import Patterns
from gradsight._core.snapshot import Objective, Snapshot
from gradsight._recording.allowance import DEFAULT_MEMORY
from gradsight._recording.check_collector import CheckCollector
from gradsight._recording.collector import Collector
from gradsight._rules.evidence.step.case import Case
from gradsight._rules.judge_step import judge_all
from gradsight._rules.registry import as_codes

# Accumulation updates once in many calls, and loss scaling skips its first steps.
_MOST_CALLS = 64


def snapshot(
    step: Any,
    /,
    *args: Any,
    ops: bool = False,
    optimizer: Any = None,
    memory: float = DEFAULT_MEMORY,
    **kwargs: Any,
) -> Snapshot:
    """Take one training step, keep all its tensors, and undo it.

    Args:
        step: A train op, with `feed_dict=` and `session=`; a compiled Keras model, with a batch; or
            a function that takes one training step, with its arguments. In JAX that may be a
            jitted function of Flax's state or of plain pytrees.
        ops: Also keep every op's output and gradient. JAX's ops are not captured.
        optimizer: The optimizer or its name, where the step has several.
        memory: The bytes that values may take. Of those that do not fit, statistics are kept.

    >>> before = model[0].weight.clone()
    >>> gs.snapshot(train_step, x, y)["1", "activation_grad"].shape
    (16, 8)
    >>> torch.equal(model[0].weight, before)
    True
    """
    with Steps.of(StepCall(step, args, kwargs), optimizer, Collector(ops, memory)) as steps:
        firsts = steps.firsts()
    if len(firsts) > 1:
        raise GradsightError(_several([first.optimizer for first in firsts]))
    return firsts[0]


def objective(step: Any, /, *args: Any, optimizer: Any = None, **kwargs: Any) -> Objective:
    """The loss that a training step minimises, and the variables that it trains.

    A train op needs no feed and no session. Other steps are taken and undone, as by `snapshot`.

    >>> len(gs.objective(train_step, x, y).variables)
    4
    """
    found = _objectives(StepCall(step, args, kwargs), optimizer)
    if not found:
        raise GradsightError(
            f"{getattr(step, 'name', step)!r} trains nothing: it updates no variable from a "
            "gradient. gs.objectives(graph) lists the train ops of a graph."
        )
    if len(found) > 1:
        names = [each.optimizer for each in found]
        raise GradsightError(f"{_several(names)} gs.objectives gives them all.")
    return found[0]


def objectives(graph_or_step: Any, /, *args: Any, **kwargs: Any) -> list[Objective]:
    """Every objective of a graph, or of a training step.

    >>> [each.optimizer for each in gs.objectives(train_step, x, y)]
    ['SGD']
    """
    return _objectives(StepCall(graph_or_step, args, kwargs), None)


def check(
    step: Any,
    /,
    *args: Any,
    frozen: Any = (),
    ignore: str | Iterable[str] = (),
    optimizer: Any = None,
    time_budget: float = DEFAULT_SECONDS,
    memory_budget: float = DEFAULT_BYTES,
    **kwargs: Any,
) -> Report:
    """Test a training step. It is taken a few times, and undone.

    In JAX, the rules that need the step's ops are listed as unchecked.

    Args:
        step: As for `snapshot`.
        frozen: Variables that are meant not to train, or patterns of their names.
        ignore: Codes of findings to leave out.
        optimizer: The optimizer or its name. By default each of the step's is checked.
        time_budget: The seconds that the rules may take, after the first step.
        memory_budget: The bytes that it may hold. What exceeds a budget is listed as unchecked.

    >>> gs.check(train_step, x, y).assert_ok()
    """
    codes, budget = as_codes(ignore), Budget(time_budget, memory_budget)
    with Steps.of(StepCall(step, args, kwargs), optimizer, CheckCollector(budget)) as steps:
        try:
            firsts = [steps.unskipped(first) for first in steps.firsts()]
        except _Refused as refused:
            return report_refusal(refused.args[0], codes)
        note_other_optimizers([*firsts, *steps.of_others])
        names = _frozen_names(frozen, firsts)
        cases = [Case(first, names, steps.follower(first), budget) for first in firsts]
        budget.start()
        return judge_all(cases, codes)


def report_refusal(finding: Finding, ignore: Set[str]) -> Report:
    findings = [] if finding.code in ignore else [finding]
    return Report(findings, ["all: the optimizer refused the step, as no weight has a gradient"])


class _Refused(GradsightError):
    """Raised in place of TensorFlow's "No gradients provided". Its argument is the finding."""


def note_other_optimizers(steps: Sequence[Snapshot]) -> None:
    """Mark each weight that one step's optimizer lacks and another step's holds."""
    weights = [weight for step in steps if step.ops for weight in step.ops.weights.items()]
    held = {name for name, weight in weights if weight.is_held}
    for name, weight in weights:
        weight.is_held_elsewhere |= name in held and not weight.is_held


class Steps:
    """Repeats a step call inside a dry run, and hands out each optimizer's snapshots in order."""

    def __init__(self, take: Callable[[], object], collector: Collector, only: str | None) -> None:
        self._take, self._collector, self._only = take, collector, only
        self._waiting = collector.snapshots
        self.of_others: list[Snapshot] = []  # the first steps of the optimizers not picked
        self._last_seconds = 0.0  # that the latest call took
        self._first_bytes = 0.0  # that the first call kept

    @classmethod
    @contextmanager
    def of(cls, call: StepCall, optimizer: Any, collector: Collector) -> Iterator["Steps"]:
        name = optimizer if isinstance(optimizer, str) else None
        if optimizer is not None and name is None:
            call = replace(call, optimizers=[optimizer])
        adapters = registry.offering(DryRuns)
        if registry.failures and inspect.isroutine(call.step):
            raise registry.refusal("The function is not called, as its step might not be undone.")
        with ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            for adapter in adapters:  # a function may be any framework's
                if dry_run := adapter.dry_run(collector, call):
                    call = replace(call, within=undo.enter_context(dry_run))
            if call.within is None:
                raise registry.refusal(
                    f"A {type(call.step).__name__} is no training step. Pass a train op, a "
                    "compiled Keras model and a batch, or a function that takes one step."
                )
            yield cls(call.within, collector, name)

    def firsts(self) -> list[Snapshot]:
        """Each optimizer's first step."""
        if not self._wait_for(lambda: bool(self._waiting)):
            raise GradsightError(
                "The step updated no weight, so there is nothing to look at. It must compute a "
                "loss, take its gradients and apply them. If they are all None, ask gs.why_none."
            )
        names = list(dict.fromkeys(each.optimizer for each in self._waiting))
        if self._only not in (None, *names):
            raise GradsightError(f"optimizer= takes one of {listing(names)}, not {self._only!r}.")
        firsts = list(filter(None, map(self.next_of, names)))
        self.of_others = [first for first in firsts if self._only not in (None, first.optimizer)]
        return [first for first in firsts if first not in self.of_others]

    def next_of(self, optimizer: str) -> Snapshot | None:
        """Hand out this optimizer's next step. None if repeating the call brings none."""

        def find() -> Snapshot | None:
            return next((each for each in self._waiting if each.optimizer == optimizer), None)

        if found := self._wait_for(find):
            self._waiting.remove(found)
        return found

    def unskipped(self, step: Snapshot) -> Snapshot:
        """This step, or the first after it that loss scaling did not skip, if there is one."""
        later: Snapshot | None = step
        for _ in range(_MOST_CALLS):
            if later is None or not later.scalars.get("skipped"):
                return later or step
            later = self.next_of(step.optimizer)
        return step

    def follower(self, first: Snapshot) -> Callable[[], Snapshot | None]:
        """A function that gives the next unskipped step of the same optimizer."""

        def take_next() -> Snapshot | None:
            later = self.next_of(first.optimizer)
            return later and self.unskipped(later)

        return take_next

    def _wait_for(self, find: Callable[[], Any]) -> Any:
        """Repeat the call until `find` gives something, at most `_MOST_CALLS` times."""
        for _ in range(_MOST_CALLS):
            if find():
                break
            try:
                self._take_within_budget()
            except ValueError as error:
                if self._collector.refusal:
                    raise _Refused(self._collector.refusal) from error
                raise
        return find()

    def _take_within_budget(self) -> None:
        collector = self._collector
        if not isinstance(collector, CheckCollector):
            self._take()
            return
        budget = collector.budget
        if self._last_seconds >= budget.seconds_left:
            raise OverBudget(budget.lack_of_time)
        if budget.has_started and not collector.has_room_for(self._first_bytes):
            raise OverBudget(budget.lack_of_memory)
        began, used = time.monotonic(), budget.memory_used()
        self._take()
        self._last_seconds = time.monotonic() - began
        if not self._first_bytes:
            self._first_bytes = budget.memory_used() - used


def _objectives(call: StepCall, optimizer: Any) -> list[Objective]:
    for adapter in registry.offering(ReadsGraphs):
        if (found := adapter.objectives(call.step)) is not None:
            return [each for each in found if optimizer in (None, each.optimizer)]
    with Steps.of(call, optimizer, CheckCollector(Budget())) as steps:
        return [
            Objective(step.loss, _trained(step), step.optimizer, train_op=call.step)
            for step in steps.firsts()
        ]


def _trained(step: Snapshot) -> list[Any]:
    weights = step.ops.weights if step.ops else {}
    trained = set(step.names("weight_grad"))
    return [w.variable for name, w in weights.items() if w.is_held and name in trained]


def _frozen_names(frozen: Any, steps: Sequence[Snapshot]) -> set[str]:
    weights = {name: w for step in steps if step.ops for name, w in step.ops.weights.items()}
    known = [*weights, *(name for step in steps for name in step.names())]
    given = list(frozen) if isinstance(frozen, list | tuple | set) else [frozen]
    texts: Patterns = [each.removesuffix(":0") for each in given if isinstance(each, str)]
    names = {name for name, w in weights.items() if any(w.variable is each for each in given)}
    for pattern in texts:
        if not any(patterns.covers(pattern, name) for name in known):
            raise GradsightError(f"frozen=: {patterns.no_match(pattern, known)}")
        names.update(name for name in weights if patterns.covers(pattern, name))
    return names


def _several(optimizers: Sequence[str]) -> str:
    return f"The step has several objectives, of {listing(optimizers)}. Pick one with optimizer=."
