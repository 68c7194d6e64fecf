"""What the child processes do. Each job takes a function that tells the test something."""

import itertools
import os
import resource
import shutil
import signal
import sys
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas  # noqa: F401  # or pyarrow would import it in each child

from gradsight._core.tensors import Tensor
from gradsight._recording.sinks import sink
from gradsight._stats.summary import summarize
from gradsight._store import layout, merging, rollups, rows
from tests.synthetic import Recording

SERIES = [("a/w", "weight"), ("a/w", "weight_grad"), ("a", "activation")]

summarize(Tensor("a", "activation", np.ones((2, 2))))  # loads the kernels before any fork
summarize(Tensor("a", "weight", np.ones((2, 2))))


def take(recording, step, size=2, optimizer="adam"):
    """Every number of a step is the step's own."""
    values = np.full((size, 2), float(step))
    recording.step(dict.fromkeys(SERIES, values), optimizer, loss=step)


def hurry():
    """Write, merge and roll up all the time."""
    sink.INTERVAL, merging.FAN_IN, rollups.LEAST_ROWS = 0.002, 2, 1


def before_call(owner, name, action, number=1):
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(owner, name, patched)


def send_self(number):
    os.kill(os.getpid(), number)


def train(tell, dir, hurried=True, first=0):
    """Without end. Tells each step, and when it was done."""
    warnings.filterwarnings("ignore", ".*already holds a run")
    if hurried:
        hurry()
    with Recording(dir, start_step=first, tensors="a/w") as recording:
        for step in itertools.count(first):
            take(recording, step)
            if step == first:
                recording.recorder.flush()
            tell((step, time.monotonic()))
            time.sleep(0.004 if hurried else 0.05)


def die_in_a_merge(tell, dir, place):
    owner, name, number = {
        "before its rows are synced": (layout, "sync", 2),
        "between its rollups": (rollups, "_publish", 4),
        "before any source is removed": (merging, "remove", 3),
        "between two sources": (merging, "remove", 4),
    }[place]
    hurry()
    before_call(owner, name, lambda: send_self(signal.SIGKILL), number)
    with Recording(dir) as recording:
        for step in itertools.count():
            take(recording, step)
            recording.recorder.flush()
            tell(step)


def be_stopped(tell, dir, how):
    """Ten steps that have not reached the disk, and then the end."""

    def interrupt():
        send_self(signal.SIGINT)
        time.sleep(0.1)

    sink.INTERVAL = 60
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Recording(dir) as recording:
            for step in range(10):
                take(recording, step)
            if how == "an exception":
                raise ZeroDivisionError
            if how == "sys.exit":
                sys.exit(3)
            if how == "Ctrl-C":
                interrupt()
            before_call(rows, "write_table", interrupt)
            if how == "Ctrl-C in flush":
                recording.recorder.flush()
    except BaseException as error:  # noqa: BLE001
        tell(type(error).__name__)


def fill_the_disk(tell, dir, most_bytes):
    """Two optimizers, far apart in their counts. Their steps 3 to 5 find no room."""
    with warnings.catch_warnings(record=True) as caught, Recording(dir, tensors="a/w") as recording:
        warnings.simplefilter("always")
        recording.next_steps["sgd"] = 100
        usual, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        for step in range(9):
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (most_bytes if 3 <= step < 6 else usual, hard)
            )
            take(recording, step)
            take(recording, 100 + step, optimizer="sgd")
            recording.recorder.flush()
    tell([str(warning.message) for warning in caught])


def stall_the_disk(tell, dir, call):
    """One call to the disk hangs while 200 steps of 0.3 MB are taken."""
    stalled, freed = threading.Event(), threading.Event()
    sink.INTERVAL, sink.MOST_QUEUED = 0.01, 2**21
    with warnings.catch_warnings(record=True) as caught, Recording(dir, tensors="a/w") as recording:
        warnings.simplefilter("always")
        take(recording, 0)
        recording.recorder.flush()
        before_call(Path, call, lambda: (stalled.set(), freed.wait()))
        take(recording, 1)
        stalled.wait()
        tracemalloc.start()
        for step in range(2, 202):
            take(recording, step, size=10_000)
        tell(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        freed.set()
        recording.recorder.flush()
        take(recording, 202)
    tell([str(warning.message) for warning in caught])


def lose_the_folder(tell, dir, how):
    """It is gone during steps 3 to 5."""
    away, stat = dir.with_name("away"), Path.stat
    sink.INTERVAL = 60

    def stale(*_, **__):
        raise OSError(116, "Stale file handle")

    with warnings.catch_warnings(record=True) as caught, Recording(dir) as recording:
        warnings.simplefilter("always")
        for step in range(9):
            match how, step:
                case "deleted", 3:
                    shutil.rmtree(dir)
                case "away", 3:
                    dir.rename(away)
                    dir.touch()
                case "away", 6:
                    dir.unlink()
                    away.rename(dir)
                case "stale", 3 | 6:
                    Path.stat = stale if step == 3 else stat
            take(recording, step)
            recording.recorder.flush()
    tell([str(warning.message) for warning in caught])


def flush_in_a_fork(tell, dir):
    """As a data loader's worker might."""
    sink.INTERVAL = 60
    with Recording(dir) as recording:
        take(recording, 0)
        if not (fork := os.fork()):
            take(recording, 1)
            recording.recorder.flush()
            os._exit(0)
        tell((os.waitpid(fork, 0)[1], len(list(dir.glob("records/*")))))
