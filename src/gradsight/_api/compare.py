"""`gs.compare`."""

import math
import os
from collections.abc import Mapping
from numbers import Real

from gradsight._compare.result import Comparison
from gradsight._compare.runs.judge import compare_runs
from gradsight._compare.snapshots.judge import compare_snapshots
from gradsight._core.errors import GradsightError
from gradsight._core.snapshot import Snapshot
from gradsight._store.run import Run
from .runs import load

Compared = Snapshot | Run | str | os.PathLike[str]


def compare(
    a: Compared,
    b: Compared,
    *,
    names: Mapping[str, str] | None = None,
    rtol: float | None = None,
) -> Comparison:
    """Find the first tensor at which two steps, or two runs, part. They may be of two frameworks.

    Either may come from TensorFlow, Keras, PyTorch or JAX.

    Args:
        a: A snapshot, or a run or its folder.
        b: Another of the same kind.
        names: Some of a's layers or weights, each with its name in b, where pairing needs help.
        rtol: The relative error at which any tensor parts. By default, more than its precision
            and the differences before it explain.

    >>> gs.compare(gs.snapshot(train_step, x, y), gs.snapshot(train_step, x, y)).assert_ok()
    """
    if rtol is not None and not (isinstance(rtol, Real) and 0 <= float(rtol) < math.inf):
        raise GradsightError(f"rtol= takes a relative error from 0 up, such as 1e-4, not {rtol!r}.")
    names = {} if names is None else names
    if not (isinstance(names, Mapping) and all(type(x) is str for x in (*names, *names.values()))):
        raise GradsightError(f"names= takes a dict from a's names to b's, not {names!r}.")
    if isinstance(a, Snapshot) and isinstance(b, Snapshot):
        return compare_snapshots(a, b, names, rtol)
    if not (isinstance(a, Run | str | os.PathLike) and isinstance(b, Run | str | os.PathLike)):
        raise GradsightError(
            f"compare takes two snapshots or two runs, not a {type(a).__name__} and a "
            f"{type(b).__name__}. A snapshot has a step's values, and a run only their statistics. "
            "Take both with gs.snapshot, or record both with gs.watch and pass their folders."
        )
    own, other = (x if isinstance(x, Run) else load(x) for x in (a, b))
    return compare_runs(own._reader, other._reader, names, rtol)
