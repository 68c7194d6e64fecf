"""What one process says about its rows: names, their order and meaning, and what it missed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar

from gradsight._store import layout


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

    DAMAGE: ClassVar = (OSError, ValueError, KeyError, TypeError)  # what `read` may raise

    @classmethod
    def read(cls, path: Path) -> "Description":
        stored = {"job": "", "restart": 0} | layout.read_json(path)
        return cls(**{f.name: stored[f.name] for f in fields(cls)})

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
            whole.gaps += [gap for gap in part.gaps if gap not in whole.gaps]
            whole.started = whole.started or part.started
            whole.world_size, whole.closed = part.world_size, part.closed
        return whole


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
