"""What is known of a suspect step, and what is made of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsight._core.incident import Cause
from gradsight._core.observer import MicroBatch
from .examples import Layout
from .replay import Replay, replay


class Suspect:
    """A step's micro-batches. Each is replayed when that is first asked for."""

    def __init__(self, micro_batches: Sequence[MicroBatch], obstacle: str = "") -> None:
        self.micro_batches = micro_batches
        self.batches = [each.batch() for each in micro_batches]
        self.layouts = list(map(Layout.of, self.batches))
        self.size = sum(layout.size for layout in self.layouts)
        self._obstacle, self._latest = obstacle, (-1, Replay())

    def replay(self, place: int) -> Replay:
        """The replay of one micro-batch. Only the latest is cached, since each is large."""
        if self._obstacle:
            return Replay(obstacle=self._obstacle)
        if self._latest[0] != place:
            self._latest = -1, Replay()  # frees the old one first
            self._latest = place, replay(self.micro_batches[place], self.layouts[place])
        return self._latest[1]

    def numbered(self, place: int, rows: Sequence[int]) -> list[int]:
        """Rows of one micro-batch as examples of the step."""
        return [sum(layout.size for layout in self.layouts[:place]) + row for row in rows]


@dataclass
class Verdict:
    """The explanation of a suspect step, from which its incident is made."""

    cause: Cause
    name: str | None
    message: str
    fix: str
    replay: Replay
    examples: list[int] = field(default_factory=list)
    source: str | None = None
    is_elsewhere: bool = False  # another rank's batch brought it
