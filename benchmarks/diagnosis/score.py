"""Diagnoses the recorded cases of one set. It needs no framework.

python -m benchmarks.diagnosis.score FOLDER SET [-v]
"""

import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

import gradsight as gs

LENGTHS = 10, 30, 100  # at which a healthy run is also judged, as if it had ended there
NOTES = "stopped-early", "overfitting"  # the codes for which a note is the right answer

Outcomes = Iterator[tuple[str, bool, gs.Report]]  # what is counted, and whether it went well


def cut_short(run: Path, steps: int) -> gs.Report:
    with TemporaryDirectory() as folder:
        copy = shutil.copytree(run, Path(folder, "run"))
        for path in (copy / "records").rglob("*.parquet"):
            pq.write_table(pq.ParquetFile(path).read().filter(pc.field("step") < steps), path)
        report = gs.diagnose(copy)
    return gs.Report((f for f in report.findings if (f.step or 0) < steps), report.unchecked)


def of_healthy(label: str, report: gs.Report) -> Outcomes:
    severities = {finding.severity for finding in report.findings}
    has_crashed = any("the rule failed" in reason for reason in report.unchecked)
    yield f"{label} with nothing above a note", severities <= {"note"} and not has_crashed, report
    yield f"{label} with no error", "error" not in severities and not has_crashed, report


def of_faulty(case: dict[str, Any], report: gs.Report) -> Outcomes:
    first = next((f for f in report.findings[:1] if f.code == case["code"]), None)
    is_named = first is not None and (first.severity != "note" or first.code in NOTES)
    yield "faulty runs whose first finding names the fault", is_named, report
    if first and is_named and case["place"]:
        yield "  and its place", fnmatchcase(first.name or "", case["place"]), report
    if first and is_named and case["repair"]:
        yield "  and the fix that its twin applies", case["repair"] in first.fix, report


def outcomes_of(run: Path) -> Outcomes:
    case, report = json.loads((run / "case.json").read_text()), gs.diagnose(run)
    if case["role"] == "harmless":
        print(f"left out, since its twin is no better: {run.name}")
    elif case["role"] == "faulty":
        yield from of_faulty(case, report)
    else:
        yield from of_healthy(f"{case['role']} runs", report)
    if case["role"] == "healthy":
        last = gs.load(run).scalars()["step"].max()
        for steps in (each for each in LENGTHS if each <= last):
            yield from of_healthy(f"healthy runs cut at {steps} steps", cut_short(run, steps))


def main(folder: str, group: str, verbose: str = "") -> None:
    tally: dict[str, list[bool]] = defaultdict(list)
    for path in sorted(Path(folder).glob(f"{group}.*/case.json")):
        shown = None
        for label, is_right, report in outcomes_of(path.parent):
            tally[label].append(is_right)
            if not is_right and report is not shown:
                found = [f"{each.severity} {each.code}" for each in report.findings]
                print(
                    f"{path.parent.name}, not among {label.strip()}: {report if verbose else found}"
                )
                shown = report
    for label, outcomes in tally.items():
        print(f"{label}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
