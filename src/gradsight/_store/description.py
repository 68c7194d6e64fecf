"""What one process says about its rows: names, their order and meaning, and what it missed."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args, get_origin

from gradsight._core.findings import Finding

_OF_A_MODEL = "first_steps", "kinds", "facts"


@dataclass
class Description:
    started: str = ""
    world_size: int = 1
    job: str = ""
    restart: int = 0
    first_steps: dict[str, int] = field(default_factory=dict)  # by optimizer
    kinds: dict[str, list[str]] = field(default_factory=dict)  # by name, in forward order
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name; "" is the run
    warnings: list[str] = field(default_factory=list)
    gaps: list[list[int]] = field(default_factory=list)  # first and last step of each
    closed: bool = False
    batches: int = 0  # how many it wrote, once it is closed
    # If models were trained in turn, each one's `first_steps`, `kinds` and `facts` by themselves.
    models: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    said: list[dict[str, Any]] = field(default_factory=list)  # the findings that were told live

    @classmethod
    def read(cls, path: Path) -> "Description":
        return cls.parse(path.read_bytes())

    @classmethod
    def parse(cls, text: bytes) -> "Description":
        """Raises one of `layout.DAMAGE` unless every field has the right form."""
        optional = {"job": "", "restart": 0, "batches": 0, "models": [], "said": []}
        stored = optional | json.loads(text)
        for key in fields(cls):
            if not _has_type(stored[key.name], key.type):
                raise TypeError(f"{key.name!r} has the wrong type")
        part = cls(**{key.name: stored[key.name] for key in fields(cls)})
        part.add_gaps([])  # refuses what is no pair
        types = {key.name: key.type for key in fields(cls)}
        for model in part.models:
            if not all(_has_type(model[key], types[key]) for key in _OF_A_MODEL):
                raise TypeError("'models' has the wrong type")
        for each in part.said:  # only to raise on a malformed one
            Finding(**each["finding"]), int(each["step"]), str(each["optimizer"])
        return part

    def add_gaps(self, spans: Iterable[Sequence[int]]) -> None:
        """Add spans of lost steps. Spans that touch become one, so a long outage stays small."""
        gaps: list[list[int]] = []
        for first, last in sorted(map(tuple, [*self.gaps, *spans])):
            if gaps and first <= gaps[-1][1] + 1:
                gaps[-1][1] = max(gaps[-1][1], last)
            else:
                gaps.append([first, last])
        self.gaps = gaps

    def before(self, end: float) -> "Description":
        """Without the gaps and the findings in what a later attempt hides."""
        gaps = [[first, int(min(last, end - 1))] for first, last in self.gaps if first < end]
        return replace(self, gaps=gaps, said=[each for each in self.said if each["step"] < end])

    def begin_model(self) -> None:
        """What follows is of another model, which may use the same names for other things."""
        if not self.models:
            self.models.append({key: copy.deepcopy(getattr(self, key)) for key in _OF_A_MODEL})
        self.models.append({key: {} for key in _OF_A_MODEL})

    def of_model(self, optimizer: str | None) -> "Description":
        """With only the names and facts of the model that this optimizer trained."""
        own = [model for model in self.models if optimizer in model["first_steps"]]
        if not own:
            return self
        kinds: dict[str, list[str]] = {}
        facts = {x: its for x, its in self.facts.items() if not x or x.startswith(":optimizer:")}
        whole = dict(facts)
        for model in own:  # one for each rank and attempt
            series = ((name, kind) for name, its in model["kinds"].items() for kind in its)
            kinds = _with_series(kinds, series)
            facts |= model["facts"]
        return replace(self, kinds=kinds, facts=facts | whole)

    def add_optimizer(self, optimizer: str, step: int) -> None:
        self.first_steps[optimizer] = step
        if self.models:
            self.models[-1]["first_steps"][optimizer] = step

    def add_facts(self, name: str, facts: dict[str, Any]) -> None:
        for known in (self.facts, *(model["facts"] for model in self.models[-1:])):
            known[name] = known.get(name, {}) | facts

    def learn(self, series: Iterable[tuple[str, str]], optimizer: str | None = None) -> None:
        """Take in one step's names and kinds, given in forward order."""
        series = list(series)
        self.kinds = _with_series(self.kinds, series)
        for model in (model for model in self.models if optimizer in model["first_steps"]):
            model["kinds"] = _with_series(model["kinds"], series)

    def names(self, kind: str | None = None) -> list[str]:
        return [name for name, kinds in self.kinds.items() if kind is None or kind in kinds]

    @classmethod
    def joined(cls, parts: Iterable["Description"]) -> "Description":
        """One description of several attempts or ranks, given oldest first."""
        whole = cls()
        for part in parts:
            whole.learn((name, kind) for name, kinds in part.kinds.items() for kind in kinds)
            for optimizer, step in part.first_steps.items():
                whole.first_steps[optimizer] = min(step, whole.first_steps.get(optimizer, step))
            whole.facts |= part.facts
            whole.models, whole.said = whole.models + part.models, whole.said + part.said
            whole.warnings += [text for text in part.warnings if text not in whole.warnings]
            whole.add_gaps(part.gaps)
            whole.started = whole.started or part.started
            whole.world_size, whole.closed = part.world_size, part.closed
        return whole


def _with_series(
    known: dict[str, list[str]], series: Iterable[tuple[str, str]]
) -> dict[str, list[str]]:
    names, kinds = [], {name: list(its) for name, its in known.items()}
    for name, kind in series:
        names.append(name)
        if kind not in kinds.setdefault(name, []):
            kinds[name].append(kind)
    return {name: kinds[name] for name in _interleave(list(known), names)}


def _has_type(value: Any, kind: Any) -> bool:
    """`isinstance` for the types that JSON has, with the items of lists and dicts."""
    if get_origin(kind) is None:
        return kind is Any or isinstance(value, kind)
    if not isinstance(value, get_origin(kind)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(_has_type(item, get_args(kind)[-1]) for item in items)


def _interleave(known: Sequence[str], seen: Sequence[str]) -> list[str]:
    """Put each new name before the known name that followed it, so both orders hold."""
    before: dict[str, list[str]] = {name: [] for name in known}
    waiting: list[str] = []
    for name in dict.fromkeys(seen):
        if name in before:
            before[name], waiting = waiting, []
        else:
            waiting.append(name)
    return [name for anchor in known for name in (*before[anchor], anchor)] + waiting
