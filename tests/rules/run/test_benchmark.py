"""A quick part of the benchmark: each code once, and some healthy runs, really trained."""

import warnings

import pytest

import gradsight as gs
from benchmarks.diagnosis.registry import cases_in, files

CASES = [case for file in files("tuning") for case in cases_in("tuning", file)]
FAULTY = {case.code: case for case in CASES if case.code not in (None, "replica-drift")}
HEALTHY = [case for case in CASES if case.code is None][::4]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*FAULTY.values(), *HEALTHY], ids=lambda case: case.name)
def test_the_first_finding_names_the_fault_and_a_healthy_run_has_none(case, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gradsight: training went non-finite")
        case.train(lambda target: gs.watch(target, dir=tmp_path), *[True] * bool(case.code))
    findings = gs.diagnose(tmp_path).findings
    if case.code:
        assert findings[0].code == case.code
    else:
        assert {finding.severity for finding in findings} <= {"note"}
