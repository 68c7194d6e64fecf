"""What watching costs: a recorded step's time over a bare step's, with writing to disk included.

    python benchmarks/overhead.py [MODEL...] [--whole] [--peers] [--rounds N] [--seconds S]

Bare and recorded blocks alternate in one process, and each figure is the median of their ratios, by
the wall clock and then by the CPU time of all threads. No watch is open during a bare block.

The settled default records one step in 128. `--whole` times whole strides, and weighs what they
write. Without it the default is worked out from one recorded step and 127 unrecorded ones.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from overhead_models import MODELS, Training

import gradsight as gs

WARM_UP = 8  # recorded steps, by which all is traced and compiled
STRIDE = 128
SETTLED = 64 * STRIDE  # a recorded step, from which on the default stride no longer grows

Flush = Callable[[], object]
Tool = Callable[[], AbstractContextManager[Flush]]


def bare() -> AbstractContextManager[Flush]:
    return nullcontext(lambda: None)


@contextmanager
def watching(training: Training, folder: Path, **options: Any) -> Iterator[Flush]:
    with gs.watch(training.model, dir=tempfile.mkdtemp(dir=folder), **options) as watcher:
        yield watcher.flush


def block(training: Training, tool: Tool, steps: int) -> Any:
    """Wall and CPU seconds a step. Two steps before it bear the cost of starting the tool."""
    marks = []

    def mark() -> None:
        marks.append((time.perf_counter(), time.process_time()))

    with tool() as flush:
        training.run(2, lambda: None)
        flush()
        training.run(steps, mark)
        flush()
        mark()
    return np.subtract(marks[1], marks[0]) / steps


def compare(training: Training, tool: Tool, steps: int, rounds: int) -> Any:
    """The median ratio of a block to the mean of the bare blocks on either side of it."""
    ratios, before = [], block(training, bare, steps)
    for _ in range(rounds):
        recorded, after = block(training, tool, steps), block(training, bare, steps)
        ratios.append(2 * recorded / (before + after))
        before = after
    return np.median(ratios, axis=0)


def megabytes_an_hour(training: Training, folder: Path, step_seconds: float) -> float:
    """The growth of a run between its first stride and its third, at the bare step's pace."""
    sizes = []
    with gs.watch(training.model, dir=folder, start_step=SETTLED) as watcher:
        for strides in (1, 2):
            training.run(strides * STRIDE, lambda: None)
            watcher.flush()
            sizes.append(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()))
    return (sizes[1] - sizes[0]) / 1e6 * 3600 / (2 * STRIDE * step_seconds)


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    def report(label: str, ratio: Any) -> None:
        print(f"  {label:<24}{ratio[0]:6.2f}   CPU {ratio[1]:5.2f}", flush=True)

    training = MODELS[name]()
    ours = partial(watching, training, folder)
    every_step, default = partial(ours, every=1), partial(ours, start_step=SETTLED)
    block(training, every_step, WARM_UP)  # a step must first be traced while it is watched
    step_seconds = statistics.median(block(training, bare, 1)[0] for _ in range(3))
    steps = min(math.ceil(options.seconds / step_seconds), STRIDE - 2)
    print(f"{name}: {1e3 * step_seconds:.1f} ms a bare step, load {os.getloadavg()[0]:.1f}")

    report("every=1", recorded := compare(training, every_step, steps, options.rounds))
    if options.whole:
        report("default", compare(training, default, STRIDE, options.rounds))
        written = megabytes_an_hour(training, folder / "size", step_seconds)
        print(f"  {'default, MB an hour':<24}{written:6.0f}", flush=True)
    else:
        report("unrecorded steps", unrecorded := compare(training, default, steps, options.rounds))
        report("default, worked out", (recorded + (STRIDE - 1) * unrecorded) / STRIDE)
    for label, peer in training.peers(folder).items() if options.peers else ():
        report(label, compare(training, peer, steps, options.rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--whole", action="store_true", help="time whole strides of the default")
    parser.add_argument("--peers", action="store_true", help="also time other tools")
    parser.add_argument("--rounds", type=int, default=3, help="recorded blocks for each figure")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a bare block")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"no model is called {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options)


if __name__ == "__main__":
    main()
