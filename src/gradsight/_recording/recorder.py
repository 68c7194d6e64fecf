"""The observer that writes a run."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from gradsight._core.measures import pooled
from gradsight._core.observer import Examination, Observer, StepHint
from gradsight._core.ops import OpGraph
from gradsight._core.tensors import WEIGHT_KINDS, Array
from gradsight._rules.evidence.step.breaks import why_refused
from gradsight._store.description import Description
from gradsight._store.rows import Entry, Record
from . import resuming
from .draft import RecordDraft
from .folder import default_folder, remove_if_unused
from .incidents.keeper import Keeper
from .incidents.writing import write_incident
from .schedule import Schedule, is_whole
from .selection import Selection
from .sinks.parquet import ParquetSink
from .sinks.sink import Sink

# By this many recorded steps every model of a GAN has had its turn, and shown its names.
_STEPS_TO_SEE_ALL_NAMES = 16
# The topics of warnings that do not mean that the run lacks rows begin with these.
_NO_GAPS = "attempt", "merge", "non-finite", "incident", "other sink"
_DENSE_AFTER_INCIDENT = 8  # steps
_HEADLINES = {"non-finite": "training went non-finite", "spike": "training spiked"}


class Recorder(Observer):
    """Turns steps into entries for the sinks, keeps the run's description, and warns of gaps.

    Nothing touches the disk before `open`, so a wrong argument leaves no folder behind.
    """

    def __init__(
        self,
        schedule: Schedule,
        selection: Selection,
        start_step: int | None,
        incidents: int = 0,
        inside_compiled: bool = False,
    ) -> None:
        if start_step is not None and not (is_whole(start_step) and start_step >= 0):
            raise GradsightError(f"start_step= takes a step number from 0 up, not {start_step!r}.")
        super().__init__(None if start_step is None else int(start_step))
        self.wants_inside_compiled = bool(inside_compiled)
        self._schedule, self.selection = schedule, selection
        self._keeper, self._incidents = Keeper(incidents), 0
        self._dense = range(0)  # the steps just after an incident
        self._description = Description()
        self._parquet: ParquetSink | None = None
        self._sinks: list[Sink] = []
        self._series: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)  # by optimizer
        self._latest: tuple[str, int] | None = None
        self._early_logs: dict[str, float] = {}
        self._recorded = 0
        self._is_open = self._is_settled = False
        self._next_steps: dict[str, int] = {}  # by optimizer, as are the readers of its weights
        self._readers: dict[str, Mapping[str, Callable[[], Array]]] = {}
        self._process = os.getpid()
        self.launch = Launch()

    def open(
        self,
        run: Callable[[Launch], Path | None],
        find_launch: Callable[[], Launch] = Launch,
        further_sinks: Callable[[ParquetSink, Launch], list[Sink]] = lambda *_: [],
        is_lazy: bool = False,
    ) -> None:
        """`run` gives the folder, or None for a new one under runs/.

        `is_lazy` leaves the disk alone until the first step, for a process that may never train.
        """
        self._choose_run, self._further_sinks, self._find_launch = run, further_sinks, find_launch
        self._default_parent, self._is_open = Path("runs").absolute(), True
        self.launch = find_launch()
        if not is_lazy or self.launch.world_size > 1:
            self._opened()

    @property
    def has_trained(self) -> bool:
        return self._is_settled

    @property
    def dir(self) -> Path:
        parquet = self._opened()
        return parquet.url or parquet.run

    def _opened(self) -> ParquetSink:
        """The run's sink, which is made on first use."""
        if self._parquet is None:
            self.launch = self._find_launch()
            run = self._choose_run(self.launch)
            self._has_default_dir = run is None
            thins = self._schedule.every == "auto"
            run = run or default_folder(self._default_parent, self.launch)
            self._parquet = ParquetSink(run, self._description, self.launch, thins)
            self._sinks.append(self._parquet)
            self._report_attempt(self._parquet)
        return self._parquet

    def _settled(self) -> ParquetSink:
        """The run's sink in its final folder. The first call also starts the further sinks."""
        parquet = self._opened()
        if not self._is_settled:
            self._is_settled = True
            with self.guard("joining the other ranks"):
                self._settle(parquet)
            self._sinks += self._further_sinks(parquet, self.launch)
        return parquet

    def _settle(self, parquet: ParquetSink) -> None:
        """Choose the place again at the first step, which no rank takes before all have opened.

        The rank may not have been known before. Or it took its place in an earlier job's attempt,
        which lacked it, because it was the first of its own job to start.
        """
        launch, before = self._find_launch(), parquet.run
        if launch.world_size > 1:
            run = before
            if self._has_default_dir:
                run = default_folder(self._default_parent, launch, own=(before, parquet.source))
            parquet.move(run, launch)
            if self._has_default_dir and self.launch.world_size == 1:
                remove_if_unused(before)
            self.launch = launch
            self._report_attempt(parquet)

    def _report_attempt(self, parquet: ParquetSink) -> None:
        if self.launch.rank == 0 and (attempt := parquet.source.attempt):
            self.warn(
                "attempt",
                f"'{self.dir}' already holds a run, so this is attempt {attempt}. From its "
                "first step on it hides the earlier rows, which gs.load(dir, attempt=...) still "
                "reads. For a separate run, pass another dir. To set its first step, pass "
                "start_step= or --start-step.",
            )

    def wants_step(self, step: int, first: int = 0) -> bool:
        return self._schedule.has(step, first) or step in self._dense

    def first_step(self, optimizer: str, draft: RecordDraft | None, hint: StepHint | None) -> int:
        parquet = self._settled()
        records = draft.records("weight") if draft and parquet.source.attempt else ()
        weights = {each.name: each.summary.moments for each in records}
        found = resuming.resumed_at(self.dir, parquet.source, optimizer, weights, hint)
        if found and found.step and self.launch.rank == 0:
            self.warn(
                f"attempt: {optimizer}",
                f"{optimizer!r} is taken to resume at step {found.step}, because {found.reason}. "
                "If that is wrong, give the step with start_step= or --start-step.",
            )
        return found.step if found else 0

    def remember_weights(self, optimizer: str, readers: Mapping[str, Callable[[], Array]]) -> None:
        self._readers[optimizer] = readers

    def on_no_gradient(self, ops: OpGraph | None, weight: str) -> None:
        finding = why_refused(ops, weight)
        self.describe("", refusal=asdict(finding))
        self.warn("no gradient", str(finding))

    @property
    def wants_incidents(self) -> bool:
        return self._keeper.most_whole > 0

    def examine(self, optimizer: str, step: int, seen: Examination) -> None:
        parquet = self._settled()
        self._keeper.has_peers = self.launch.world_size > 1
        if (caught := self._keeper.examine(optimizer, step, seen)) is None:
            return
        self.backlog.flush()
        self._note_first_step(optimizer, step)
        self._incidents += 1
        write_incident(parquet, self._incidents, caught, self)
        incident = caught.incident
        if not caught.is_whole:
            return
        # A step that only some ranks record would lack the others' parts.
        if not self._keeper.has_peers or (incident.cause == "non-finite" and not seen.is_dropped):
            self._dense = range(step + 1, step + 1 + _DENSE_AFTER_INCIDENT)
        is_first = incident.cause == "non-finite" and "non-finite" not in self.warned
        self.warn(
            "non-finite" if is_first else f"incident {self._incidents}",
            f"{_HEADLINES[incident.cause]} at step {step}. {incident.finding.message} "
            f"`gradsight diagnose {shlex.quote(str(self.dir))}` says more"
            + (", and `gradsight debug` opens that step." if incident.snapshot else "."),
        )

    def on_dropped_at_end(self, optimizer: str, step: int, count: int) -> None:
        self.backlog.flush()
        self._put(Entry(optimizer, step, {"dropped_batches": count}))

    def _note_first_step(self, optimizer: str, step: int) -> None:
        if optimizer not in self._description.first_steps:
            self._amend(lambda description: description.add_optimizer(optimizer, step))

    def begin_model(self) -> None:
        super().begin_model()
        self.backlog.flush()
        self._amend(Description.begin_model)

    def wants_name(self, name: str) -> bool:
        return self.selection.wants(name)

    def wants_layer(self, name: str) -> bool:
        return self.selection.wants_part_of(name)

    def draft(self) -> RecordDraft:
        return RecordDraft(self.selection, self)

    def announce(self, weights: Mapping[str, tuple[int, ...]]) -> None:
        self.selection.learn_weights(weights)

    def describe(self, name: str, **facts: Any) -> None:
        models = self._description.models
        known = (models[-1]["facts"] if models else self._description.facts).get(name, {})
        if known | facts != known:
            self._amend(lambda description: description.add_facts(name, facts))
            if facts.get("sharded") and self.selection.refuse_elements(name):
                self.warn(
                    "sharded elements",
                    f"elements= is not recorded for weights that are sharded over ranks, such as "
                    f"{name!r}. Store them with tensors=, and index what Run.tensor returns.",
                )

    def on_step(
        self, optimizer: str, step: int, scalars: Mapping[str, float], draft: RecordDraft | None
    ) -> None:
        self._settled()
        self._note_first_step(optimizer, step)
        series = draft.reduced() if draft else {}
        if not (known := self._series[optimizer]).issuperset(series):
            self._amend(lambda x: x.learn(self._in_forward_order(series), optimizer))
            known.update(series)  # last, in case Ctrl-C comes between
        scalars, self._early_logs = {**self._early_logs, **scalars}, {}
        entry = Entry(optimizer, step, scalars)
        if draft:
            entry.records, entry.scanned = draft.finished()
        if draft and draft.readings:
            with self.guard("measuring attention, routing and labels"):
                entry.measures = pooled(draft.readings)
        self._put(entry)
        self._latest, self._next_steps[optimizer] = (optimizer, step), step + 1
        self._recorded += draft is not None
        if draft and self._recorded == _STEPS_TO_SEE_ALL_NAMES:
            self._report_unmatched()
        self._report_sinks()
        for limit, message in self.selection.limits_met.items():
            self.warn(f"limit on {limit}", message)
        if "non-finite" not in self.warned:
            self._report_non_finite(step, scalars, entry.records)

    def log(self, name: str, value: float) -> None:
        self.backlog.add(lambda: self._log(name, value))

    def _log(self, name: str, value: float) -> None:
        if self._parquet and self._latest:
            self._put(Entry(*self._latest, {name: value}))
        else:
            self._early_logs[name] = value

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.warned and not topic.startswith(_NO_GAPS):
            self._amend(lambda description: description.warnings.append(message))
        super().warn(topic, message)

    def flush(self) -> None:
        if self._is_open and self._process == os.getpid():
            self.backlog.flush()
            for sink in self._sinks:
                sink.flush()
            self._report_sinks()

    def close(self, complain: bool = True) -> None:
        if not self._is_open or self._process != os.getpid():  # a forked child owns no files
            return
        if self._parquet is None:
            self.backlog.flush()  # it may hold the first step
        if self._parquet is None:
            return
        try:
            self.backlog.flush()
            if self._parquet.url:
                self._settled()
            with self.guard("noting the last weights"):
                self._note_last_weights()
            if complain:
                self._report_silence()
        finally:
            if self._early_logs:
                self._put(Entry("", self.start_step or 0, self._early_logs))
            for sink in self._sinks:
                sink.close()
        self._report_sinks()
        if self._parquet.merge_problem and not self._parquet.problems:
            self.warn(
                "merge",
                f"some files in '{self.dir}' could not be merged ({self._parquet.merge_problem}). "
                "No row is lost, but the run is slower to read. See that the disk has room.",
            )

    def _note_last_weights(self) -> None:
        readers, self._readers = self._readers, {}
        stepped = readers.keys() & self._next_steps.keys()
        if last := {x: resuming.last_weights(self._next_steps[x], readers[x]) for x in stepped}:
            self.describe("", last_weights=last)

    def _amend(self, change: Callable[[Description], object]) -> None:
        if self._parquet:
            self._parquet.amend(change)
        else:
            change(self._description)

    def _in_forward_order(self, series: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Each weight just before the output of its layer, wherever the adapter added it."""
        series = list(series)
        places: dict[str, int] = {}
        for place, (name, kind) in enumerate(series):
            if kind not in WEIGHT_KINDS:
                places.setdefault(name, place)
                places.setdefault(name.partition(":")[0], place)

        def place_of(name: str, kind: str) -> float:
            if kind not in WEIGHT_KINDS:
                return places[name]
            return places.get(self._description.facts.get(name, {}).get("layer", ""), 0) - 0.5

        return sorted(series, key=lambda each: place_of(*each))

    def _report_non_finite(
        self, step: int, scalars: Mapping[str, float], records: Collection[Record]
    ) -> None:
        """Warn of NaN or Inf in the loss, or in the weights' tensors unless the step was skipped.

        Activations do not count, since one may be a mask of -inf.
        """
        harmed = [] if math.isfinite(scalars.get("loss", 0)) else ["the loss"]
        if not scalars.get("skipped"):
            harmed += [
                f"the {record.kind} of {record.name!r}"
                for kind in WEIGHT_KINDS
                for record in records
                if record.kind == kind and not record.summary.moments.is_finite
            ]
        if harmed:
            self.warn(
                "non-finite",
                f"training went non-finite: at step {step}, {harmed[0]} holds NaN or Inf. "
                f"`gradsight diagnose {shlex.quote(str(self.dir))}` says where it began.",
            )

    def _report_unmatched(self) -> None:
        for complaint in self.selection.unmatched():
            self.warn(complaint, complaint)

    def _put(self, entry: Entry) -> None:
        for sink in self._sinks:
            sink.put(entry)

    def _report_sinks(self) -> None:
        for sink in self._sinks:
            for problem in list(sink.problems.values()):
                self.warn(problem if sink.loses_rows else f"other sink: {problem}", problem)

    def _report_silence(self) -> None:
        """At closing, warn of patterns that matched nothing, or say why nothing was recorded."""
        if self._recorded:
            if self._recorded < _STEPS_TO_SEE_ALL_NAMES:
                self._report_unmatched()
        elif not all(topic.startswith(_NO_GAPS) for topic in self.warned):
            return  # the cause has been named
        elif self._latest:
            self.warn(
                "no step",
                f"only the loss was recorded: no step up to {self._latest[1]} fell on the stride "
                f"of every={self._schedule.every!r}. Pass a smaller every=, or start_step=0.",
            )
        else:
            self.warn(
                "no step",
                "the watch saw no training step, so nothing was recorded. Train while the watch "
                "is open, and watch the model or session that trains; evaluation and prediction "
                "are not steps.",
            )
