"""What watching costs: a recorded step's time over a bare step's, with writing to disk included.

    python benchmarks/overhead.py [MODEL...] [--peers] [--rounds N] [--seconds S]

Bare and recorded blocks alternate in one process. Each figure is the median of their ratios by the
wall clock, with its 90% confidence interval. The bare blocks train a twin that is never watched.

The settled default records one step in 128. Its blocks are whole strides where one takes under
four seconds. For a slower model it is worked out from one recorded step and 127 unrecorded ones.
So is the cost of a run's first 1,000 steps, from the share of them that the default records.
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from overhead_models import MODELS, Training

import gradsight as gs
from gradsight._recording.schedule import Schedule

WARM_UP = 8  # steps, by which all is traced and compiled
STRIDE = 128
SETTLED = 64 * STRIDE  # a recorded step, from which on the default stride no longer grows
LONGEST_STRIDE = 4.0  # seconds
FEWEST_STEPS = 8  # with tensors, in a block: it ends by waiting for a write that training would not
PEER_ROUNDS = 3  # they are slow, and far enough from us for few rounds to tell

Flush = Callable[[], object]
Tool = Callable[[], AbstractContextManager[Flush]]


def bare() -> AbstractContextManager[Flush]:
    return nullcontext(lambda: None)


@contextmanager
def watching(training: Training, folder: Path, **options: Any) -> Iterator[Flush]:
    with gs.watch(training.model, dir=tempfile.mkdtemp(dir=folder), **options) as watcher:
        yield watcher.flush


def block(training: Training, tool: Tool, steps: int) -> float:
    """Seconds a step. Two steps before it bear the cost of starting the tool."""
    marks = []
    with tool() as flush:

        def mark() -> None:
            flush()
            marks.append(time.perf_counter())

        for length in (2, steps):
            training.run(length, mark, mark)
    return (marks[-1] - marks[-2]) / steps


def compare(twin: Training, training: Training, tool: Tool, steps: int, rounds: int) -> Any:
    """The ratio of each block to the mean of the bare blocks on either side of it."""
    ratios, before = [], block(twin, bare, steps)
    for _ in range(rounds):
        recorded, after = block(training, tool, steps), block(twin, bare, steps)
        ratios.append(2 * recorded / (before + after))
        before = after
    return np.array(ratios)


def report(label: str, ratios: Any) -> None:
    resampled = np.random.default_rng(0).choice(ratios, (1000, len(ratios)))
    low, high = np.percentile(np.median(resampled, axis=1), [5, 95])
    print(f"  {label:<24}{np.median(ratios):6.2f}   {low:.2f} to {high:.2f}", flush=True)


def megabytes_an_hour(training: Training, folder: Path, step_seconds: float) -> float:
    """What a second stride adds to a run, before merging shrinks it, at the bare step's pace."""
    sizes = []
    with gs.watch(training.model, dir=folder, start_step=SETTLED) as watcher:
        for steps in (1, STRIDE):
            training.run(steps, lambda: None, watcher.flush)
            sizes.append(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()))
    return (sizes[1] - sizes[0]) / 1e6 * 3600 / (STRIDE * step_seconds)


# Each block is a new watch, which would begin densely.
@patch.object(Schedule, "has", lambda self, step, first=0, has=Schedule.has: has(self, step))
def measure(
    name: str, make: Callable[[], Training], folder: Path, options: argparse.Namespace
) -> None:
    twin, training = make(), make()
    ours, against_twin = partial(watching, training, folder), partial(compare, twin, training)
    every_step, default = partial(ours, every=1), partial(ours, start_step=SETTLED)
    block(training, every_step, WARM_UP)
    block(training, default, WARM_UP)
    steps = math.ceil(options.seconds / block(twin, bare, WARM_UP))
    step_seconds = min(block(twin, bare, steps) for _ in range(3))
    steps = min(math.ceil(options.seconds / step_seconds), STRIDE - 2)
    print(f"{name}: {1e3 * step_seconds:.1f} ms a bare step, load {os.getloadavg()[0]:.1f}")

    recorded = against_twin(every_step, max(steps, FEWEST_STEPS), options.rounds)
    report("every=1", recorded)
    if STRIDE * step_seconds < LONGEST_STRIDE:
        report("default", settled := against_twin(default, STRIDE, options.rounds))
        unrecorded = (STRIDE * settled - np.median(recorded)) / (STRIDE - 1)
    else:
        unrecorded = against_twin(default, steps, options.rounds)
        report("default, worked out", (np.median(recorded) + (STRIDE - 1) * unrecorded) / STRIDE)
    share = np.mean([Schedule("auto").has(step) for step in range(1000)])
    report("first 1,000 steps", share * np.median(recorded) + (1 - share) * unrecorded)
    written = megabytes_an_hour(training, folder / "size", step_seconds)
    print(f"  {'default, MB an hour':<24}{written:6.0f}", flush=True)
    for label, peer in training.peers(folder).items() if options.peers else ():
        # In fives, since trainscope reads activations at every fifth step.
        report(label, against_twin(peer, 5 * math.ceil(steps / 20), PEER_ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--peers", action="store_true", help="also time other tools")
    parser.add_argument("--rounds", type=int, default=11, help="recorded blocks for each figure")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a bare block")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"no model is called {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, MODELS[name], Path(folder), options)


if __name__ == "__main__":
    main()
