"""A step that went wrong."""

from dataclasses import dataclass, field
from typing import Literal

from .findings import Finding
from .snapshot import Snapshot
from .tensors import Array

Cause = Literal["non-finite", "spike"]


@dataclass(frozen=True, eq=False)
class Incident:
    """A step whose loss or gradient was not finite, or leapt far out of its recent range.

    >>> layer, batch = torch.nn.Linear(2, 1), torch.ones(8, 2)
    >>> batch[5, 1] = float("nan")
    >>> with gs.watch(layer, dir="runs/nan"):
    ...     sgd = torch.optim.SGD(layer.parameters())
    ...     layer(batch).mean().backward()
    ...     sgd.step()
    >>> [incident] = gs.load("runs/nan").incidents()
    >>> incident.cause, incident.finding.name, incident.examples
    ('non-finite', ':input', [5])
    """

    step: int
    """For a batch that the loop dropped, the step that it would have been."""
    optimizer: str
    cause: Cause
    finding: Finding
    examples: list[int]
    """Places in the batch, through the step's micro-batches. Empty if all of it is at fault."""
    reproduced: bool
    """Whether a replay gave the loss that training saw."""
    batch: dict[str, Array] | None = field(default=None, repr=False)
    """Under `:input`, `:target` and their parts. None if it was not kept."""
    snapshot: Snapshot | None = field(default=None, repr=False)
    """Of the replay, without updates. Under accumulation, of the micro-batch at fault."""
