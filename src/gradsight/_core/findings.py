"""What `check` and `diagnose` answer with."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from . import notebook
from .errors import GradsightError, counted

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, or worth knowing.

    >>> finding = gs.check(train_step, 1000 * x, y).findings[0]
    >>> finding.code, finding.severity, finding.name
    ('unscaled-inputs', 'warning', 'x')
    """

    code: str
    severity: Severity
    name: str | None
    """The tensor, layer or op where it shows first."""
    message: str
    fix: str
    step: int | None = None
    source: str | None = None
    """`file:line` in the user's code, where known."""

    def __str__(self) -> str:
        place = [self.name, None if self.step is None else f"step {self.step}", self.source]
        heading = "  ".join(filter(None, [self.severity.ljust(7), self.code, *place]))
        heading = heading.replace("\n", "\\n")  # a name must not pass for a further finding
        return "\n".join([heading, _indented(self.message), _indented(f"Fix: {self.fix}")])


class Report:
    """Findings, the most serious first, and the rules that could not run.

    >>> report = gs.check(train_step, x, y.squeeze())
    >>> report.ok, report.findings[0].code
    (False, 'shape-broadcast')
    """

    def __init__(self, findings: Iterable[Finding], unchecked: Iterable[str] = ()) -> None:
        self.findings = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
        self.unchecked = list(dict.fromkeys(unchecked))
        """Each as `code: reason`."""

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def assert_ok(self) -> None:
        """Fail a test, with the findings and their fixes, unless `ok`."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        raise GradsightError("A report is neither true nor false. Use report.ok or assert_ok().")

    def __repr__(self) -> str:
        parts = [self._tally(), *map(str, self.findings)]
        if lines := [f"{codes}: {reason}" for codes, reason in self._reasons()]:
            parts.append("\n".join(["Not checked:", *map(_indented, lines)]))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        rows = (
            (
                f.severity,
                f.code,
                " ".join(filter(None, [f.name, f.source])),
                f.step,
                f.message,
                f.fix,
            )
            for f in self.findings
        )
        return (
            notebook.paragraph(self._tally())
            + notebook.table(["Severity", "Code", "Where", "Step", "Evidence", "Fix"], rows)
            + notebook.table(["Not checked", "Reason"], self._reasons())
        )

    def _tally(self) -> str:
        counts = {s: sum(f.severity == s for f in self.findings) for s in SEVERITIES}
        tally = ", ".join(counted(n, s) for s, n in counts.items() if n)
        if not tally:
            tally = "No findings from the rules that could run" if self.unchecked else "No findings"
        return f"{tally}."

    def _reasons(self) -> list[tuple[str, str]]:
        """The codes that were not checked, gathered by their reason."""
        by_reason: dict[str, list[str]] = {}
        for code, _, reason in (each.partition(": ") for each in self.unchecked):
            by_reason.setdefault(reason, []).append(code)
        return [(", ".join(codes), reason) for reason, codes in by_reason.items()]


def _indented(text: str) -> str:
    return textwrap.fill(
        text,
        width=100,
        initial_indent="    ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
