"""The observer that decides at which steps training stops."""

import signal
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradsight._api.check_program import check_captured
from gradsight._core.budget import Budget
from gradsight._core.errors import GradsightError
from gradsight._core.findings import Report
from gradsight._core.observer import Again
from gradsight._core.ops import OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._recording.allowance import DEFAULT_MEMORY
from gradsight._recording.collector import Collector
from gradsight._rules.codes.non_finite import first_non_finite
from .filters import NON_FINITE, Filter, has_inf_or_nan, passing
from .prompt import Prompt
from .stop import Resume, Stop


class Stopper(Collector):
    """Collects the steps that the latest `Resume` asks for, and opens the prompt on them."""

    def __init__(self, memory: float = DEFAULT_MEMORY) -> None:
        super().__init__(ops=True, memory=memory)
        self.filters: dict[str, Filter] = {NON_FINITE: has_inf_or_nan}
        self.has_stopped = False
        self._prompt = Prompt()
        self._plan = Resume()
        self._taken = 0  # steps since the last stop
        self._interrupt = _Interrupt()

    def wants_step(self, step: int, first: int = 0) -> bool:
        return self.wants_ops()

    def wants_ops(self) -> bool:
        if self._plan.until or self._interrupt.is_pending:
            return True
        # One compiled call may hold a step of each optimizer, and is opened up whole or not at all.
        at_once = max(len(self.optimizers), 1)
        return self._plan.captures and self._plan.times - self._taken <= at_once

    def on_step(self, optimizer: str, step: int, scalars: Mapping[str, float], draft: Any) -> None:
        super().on_step(optimizer, step, scalars, draft)
        snapshot = self.snapshots.pop() if self.snapshots else None
        again, self.again = self.again, lambda: None
        self._taken += 1
        snapshot = snapshot if snapshot and snapshot.ops else None
        stop = Stop(optimizer, step, snapshot, self.filters, partial(_check, snapshot, again))
        if due := self._if_due(stop):
            self._interrupt.release()
            self.has_stopped, self._plan = True, Resume(float("inf"))  # in case the prompt exits
            self._plan, self._taken = self._prompt.interact(due), 0
            self._interrupt.catch()

    def on_no_gradient(self, ops: OpGraph | None, weight: str) -> None:
        super().on_no_gradient(ops, weight)
        print(self.refusal, flush=True)

    def _if_due(self, stop: Stop) -> Stop | None:
        """The stop with its reason filled in, or None if training goes on."""
        plan, snapshot, interrupted = self._plan, stop.snapshot, self._interrupt.is_pending
        is_due = interrupted or (not plan.until and self._taken >= plan.times)
        if snapshot is None:  # a step inside a compiled loop, unless none was to be captured
            return stop if is_due and not plan.captures and not interrupted else None
        if not (is_due or plan.until):
            return None
        stop = replace(stop, origin=first_non_finite(snapshot), was_interrupted=interrupted)
        if plan.until:
            has_passed = bool(stop.origin) if plan.until == NON_FINITE else self._passes(snapshot)
            if has_passed:
                return replace(stop, passed_filter=plan.until)
        return stop if is_due else None

    def _passes(self, snapshot: Snapshot) -> bool:
        """Whether a tensor passes the awaited filter. True too if the filter raises."""
        name = self._plan.until or ""
        if snapshot.ops and snapshot.ops.summaries:
            self.warn(
                f"memory: {name}",
                f"the filter {name!r} is not shown the tensors that do not fit in "
                f"{snapshot.memory_limit:,.0f} bytes. Raise that with memory= or --memory.",
            )
        try:
            return next(passing(snapshot, self.filters[name]), None) is not None
        except Exception as error:  # noqa: BLE001
            self.warn(name, f"the filter {name!r} failed ({type(error).__name__}: {error}).")
            return True

    def close(self) -> None:
        self._interrupt.release()


def _check(snapshot: Snapshot | None, again: Again) -> Report:
    if snapshot is None:
        raise GradsightError("This step was not captured. Type run to capture the next.")
    if snapshot.unkept or (snapshot.ops and snapshot.ops.summaries):
        raise GradsightError(
            "check needs every value of the step, and some did not fit in "
            f"{snapshot.memory_limit:,.0f} bytes. Raise that with memory= or --memory, or use a "
            "smaller batch."
        )
    return check_captured([(snapshot, again())], set(), Budget())


class _Interrupt:
    """Makes Ctrl-C ask for the prompt at the next step. A second one interrupts as usual."""

    def __init__(self) -> None:
        self.is_pending = False
        self._usual: Any = None

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._usual = signal.signal(signal.SIGINT, self._on_signal)

    def release(self) -> None:
        self.is_pending = False
        if self._usual is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._usual)
            self._usual = None

    def _on_signal(self, *_: object) -> None:
        if self.is_pending:
            raise KeyboardInterrupt
        self.is_pending = True
