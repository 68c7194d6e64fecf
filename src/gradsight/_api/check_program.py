"""Checks the first step of each optimizer of a program, and stops the program there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from gradsight._adapters import registry
from gradsight._core.adapter import DryRuns
from gradsight._core.budget import Budget
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Report
from gradsight._core.observer import StepCall
from gradsight._core.ops import OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._recording.check_collector import CheckCollector
from gradsight._rules.evidence.step.case import Case
from gradsight._rules.judge_step import judge_all
from .attachments import WHATEVER_TRAINS, Attachments
from .steps import Steps, note_other_optimizers, report_refusal

# How long to wait for a further optimizer, as for a GAN's generator, or for loss scaling to settle.
_MOST_STEPS = 50
_STEPS_IF_UNCOUNTED = 8  # where it is not known whether there is another. A critic often takes 5

Captured = tuple[Snapshot, StepCall | None]  # a step that the program took, and a way to repeat it


class _StopProgram(BaseException):
    """Ends the checked program. As a BaseException it passes through `except Exception`."""


class _FirstSteps(CheckCollector):
    """Collects each optimizer's first step that can be judged, then stops the program."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.firsts: dict[str, Captured] = {}
        self.optimizer_count = 0  # that the program has made
        self._steps = 0

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._steps += 1
        if snapshot.ops and snapshot.optimizer not in self._done():
            self.firsts[snapshot.optimizer] = snapshot, self.again()
            adapters = registry.offering(DryRuns)
            self.optimizer_count = sum(each.count_optimizers() for each in adapters)
        has_all = len(self._done()) >= max(self.optimizer_count, 1)
        if snapshot.ops and not snapshot.ops.traits.counts_optimizers:
            has_all &= self._steps >= _STEPS_IF_UNCOUNTED
        if has_all or self._steps >= _MOST_STEPS:
            raise _StopProgram

    def on_no_gradient(self, ops: OpGraph | None, weight: str) -> None:
        super().on_no_gradient(ops, weight)
        raise _StopProgram

    def _done(self) -> list[str]:
        return [name for name, captured in self.firsts.items() if _can_be_judged(*captured)]


def _can_be_judged(step: Snapshot, again: StepCall | None) -> bool:
    """False for a skipped step, and for one at a warm-up's rate of 0 that cannot be repeated."""
    is_idle = step.scalars.get("learning_rate") == 0 and again is None
    return not (is_idle or step.scalars.get("skipped"))


def check_program(program: Callable[[], None], ignore: set[str], budget: Budget) -> Report:
    observer = _FirstSteps(budget)
    with suppress(_StopProgram), closing(Attachments(observer)) as attachments:
        attachments.attach(WHATEVER_TRAINS)
        program()
    if observer.refusal:
        return report_refusal(observer.refusal, ignore)
    if not observer.firsts:
        raise GradsightError("The script ended without a training step, so nothing was checked.")
    report = check_captured(list(observer.firsts.values()), ignore, budget)
    if (idle := observer.optimizer_count - len(observer.firsts)) > 0:
        report.unchecked.append(
            f"all: {idle} of the script's {observer.optimizer_count} optimizers took none of its "
            f"first {_MOST_STEPS} steps. Pass their steps to gs.check."
        )
    return report


def check_captured(steps: Sequence[Captured], ignore: set[str], budget: Budget) -> Report:
    note_other_optimizers([first for first, _ in steps])
    budget.start()
    return judge_all(_cases(steps, budget), ignore)


def _cases(captured: Sequence[Captured], budget: Budget) -> Iterator[Case]:
    for first, again in captured:
        with ExitStack() as undo:
            later: Iterator[Snapshot] = iter(())
            if again:
                steps = undo.enter_context(Steps.of(again, None, CheckCollector(budget)))
                later = _later(first, steps)
            yield Case(first, set(), partial(next, later, None), budget)


def _later(first: Snapshot, steps: Steps) -> Iterator[Snapshot]:
    """The steps that move the same weights, whatever their optimizer is called this time."""
    for step in steps.firsts():
        if step.names("update") == first.names("update"):
            yield steps.unskipped(step)
            yield from iter(steps.follower(step), None)
