"""Trains the cases of some files, and keeps their runs. A faulty case's twin is kept too.

python -m benchmarks.diagnosis.record FOLDER SET [FILE[:CASE]...]
"""

import json
import math
import random
import shutil
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np

import gradsight as gs
from benchmarks.diagnosis.registry import Case, cases_in, files

BETTER = 0.9  # a twin counts as measurably better below this share of the faulty run's error
SEEDS = {"variety": 3}  # of a healthy case. The other sets' cases seed themselves


def train(case: Case, run: Path, *is_faulty: bool, seed: int = 0) -> float:
    shutil.rmtree(run, ignore_errors=True)
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)
    return float(case.train(partial(gs.watch, dir=run), *is_faulty))


def record(case: Case, folder: Path, seeds: int) -> list[float]:
    """Leaves each run in a folder of its own, with what is known of it in `case.json`."""
    if case.code is None:
        runs = {folder / f"{case.name}.{seed}": {"role": "healthy"} for seed in range(seeds)}
        errors = [train(case, run, seed=seed) for seed, run in enumerate(runs)]
    else:
        run, twin = folder / case.name, folder / f"{case.name}.repaired"
        error, repaired = errors = [train(case, run, True), train(case, twin, False)]
        helps = repaired < BETTER * error or not math.isfinite(error)
        known = {"code": case.code, "place": case.place, "repair": case.repair}
        role = "faulty" if helps or case.is_certain else "harmless"
        runs = {run: {"role": role, **known}, twin: {"role": "repaired"}}
    for run, known in runs.items():
        (run / "case.json").write_text(json.dumps(known))
    return errors


def main(folder: str, group: str, *chosen: str) -> None:
    for file, _, only in (each.partition(":") for each in chosen or files(group)):
        for case in (x for x in cases_in(group, file) if only in ("", x.train.__name__)):
            try:
                start, errors = time.perf_counter(), record(case, Path(folder), SEEDS.get(group, 1))
                print(
                    case.name,
                    np.round(errors, 3),
                    f"{time.perf_counter() - start:.0f} s",
                    flush=True,
                )
            except Exception:  # noqa: BLE001  # one broken case should not cost the others
                traceback.print_exc()


if __name__ == "__main__":
    main(*sys.argv[1:])
