"""Diagnoses the recorded cases of one half. It needs no framework.

python -m benchmarks.diagnosis.score FOLDER HALF [-v]
"""

import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import gradsight as gs


def main(folder: str, half: str, verbose: str = "") -> None:
    named, placed, alarmed = [], [], []
    for path in sorted(Path(folder).glob(f"{half}.*/case.json")):
        case, report = json.loads(path.read_text()), gs.diagnose(path.parent)
        first = next(iter(report.findings), None)
        if not case["counts"]:
            print(f"left out, since its twin is no better: {case['name']}")
            continue
        if case["code"]:
            named.append(is_right := first is not None and first.code == case["code"])
            if case["place"]:
                placed.append(is_right and fnmatchcase(first.name or "", case["place"]))
        else:
            alarmed.append(first is not None and first.severity != "note")
            is_right = not alarmed[-1]
        if not is_right:
            found = [f"{each.severity} {each.code}" for each in report.findings]
            print(f"{case['name']}: planted {case['code']}, found {found}")
        if verbose and not is_right:
            print(report, end="\n\n")
    for label, outcomes in [
        ("faulty runs whose first finding names the fault", named),
        ("of those with a place, it also names the place", placed),
        ("healthy runs with a warning or an error", alarmed),
    ]:
        print(f"{label}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
