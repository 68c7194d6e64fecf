"""Trains the cases of some files, and keeps their runs.

python -m benchmarks.diagnosis.record FOLDER HALF [FILE[:CASE]...]
"""

import json
import math
import shutil
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import gradsight as gs
from benchmarks.diagnosis.registry import Case, cases_in, files

BETTER = 0.9  # a twin counts as measurably better below this share of the faulty run's error


def record(case: Case, folder: Path) -> dict[str, object]:
    """Leaves the run in `folder/NAME`, with what is known of it in `case.json`."""
    run, start = folder / case.name, time.perf_counter()
    shutil.rmtree(run, ignore_errors=True)
    watch = partial(gs.watch, dir=run)
    known: dict[str, object] = {"name": case.name, "code": case.code, "place": case.place}
    if case.code is None:
        known |= {"error": float(case.train(watch)), "counts": True}
    else:
        error = float(case.train(watch, True))
        twin = None if case.is_certain else float(case.train(lambda _: nullcontext(), False))
        is_better = twin is not None and (twin < BETTER * error or not math.isfinite(error))
        known |= {"error": error, "twin": twin, "counts": case.is_certain or is_better}
    (run / "case.json").write_text(json.dumps(known))
    return known | {"seconds": round(time.perf_counter() - start, 1)}


def main(folder: str, half: str, *chosen: str) -> None:
    for file, _, only in (each.partition(":") for each in chosen or files(half)):
        for case in cases_in(half, file):
            if only in ("", case.train.__name__):
                try:
                    print(record(case, Path(folder)), flush=True)
                except Exception:  # noqa: BLE001  # one broken case should not cost the others
                    traceback.print_exc()


if __name__ == "__main__":
    main(*sys.argv[1:])
