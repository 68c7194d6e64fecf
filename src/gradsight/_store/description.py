"""What one process says about its rows: names, their order and meaning, and what it missed."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args, get_origin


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

    @classmethod
    def read(cls, path: Path) -> "Description":
        return cls.parse(path.read_bytes())

    @classmethod
    def parse(cls, text: bytes) -> "Description":
        stored = {"job": "", "restart": 0, "batches": 0} | json.loads(text)
        for key in fields(cls):
            if not _is_a(stored[key.name], key.type):
                raise TypeError(f"{key.name!r} has the wrong type")
        part = cls(**{key.name: stored[key.name] for key in fields(cls)})
        part.add_gaps([])  # refuses what is no pair
        return part

    def add_gaps(self, spans: Iterable[Sequence[int]]) -> None:
        """Those that touch become one, so that a long outage takes no more room than a short."""
        gaps: list[list[int]] = []
        for first, last in sorted(map(tuple, [*self.gaps, *spans])):
            if gaps and first <= gaps[-1][1] + 1:
                gaps[-1][1] = max(gaps[-1][1], last)
            else:
                gaps.append([first, last])
        self.gaps = gaps

    def before(self, end: float) -> "Description":
        """Without the gaps in what a later attempt hides."""
        gaps = [[first, int(min(last, end - 1))] for first, last in self.gaps if first < end]
        return replace(self, gaps=gaps)

    def learn(self, series: Iterable[tuple[str, str]]) -> None:
        """Take in one step's names and kinds, given in forward order."""
        names = []
        kinds = {name: list(known) for name, known in self.kinds.items()}
        for name, kind in series:
            names.append(name)
            if kind not in kinds.setdefault(name, []):
                kinds[name].append(kind)
        self.kinds = {name: kinds[name] for name in _interleave(list(self.kinds), names)}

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
            whole.warnings += [text for text in part.warnings if text not in whole.warnings]
            whole.add_gaps(part.gaps)
            whole.started = whole.started or part.started
            whole.world_size, whole.closed = part.world_size, part.closed
        return whole


def _is_a(value: Any, kind: Any) -> bool:
    """For the types that JSON has."""
    if get_origin(kind) is None:
        return kind is Any or isinstance(value, kind)
    if not isinstance(value, get_origin(kind)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(_is_a(item, get_args(kind)[-1]) for item in items)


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
