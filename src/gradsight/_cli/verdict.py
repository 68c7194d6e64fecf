"""What the commands share: options, how findings and warnings are printed, and the exit status."""

import sys
import warnings
from typing import TYPE_CHECKING, Any, NoReturn

import click

from gradsight._core.errors import GradsightWarning
from gradsight._export.text import finding_lines, printable, strict_json

if TYPE_CHECKING:
    from gradsight._core.findings import Report

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
ignore_option = click.option(
    "--ignore", multiple=True, metavar="CODE", help="Leave out this finding. May be repeated."
)


def print_report(report: "Report") -> None:
    for line, colour in finding_lines(str(report)):
        click.secho(line, fg=colour, bold=bool(colour))


def conclude(report: "Report", as_json: bool) -> NoReturn:
    if as_json:
        verdict = {"ok": report.ok, "findings": report.findings, "unchecked": report.unchecked}
        click.echo(strict_json(verdict))
    else:
        print_report(report)
    sys.exit(0 if report.ok else 1)


def print_our_warnings_plainly() -> None:
    usual = warnings.formatwarning

    def plain(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> str:
        if issubclass(category, GradsightWarning):
            return f"{printable(str(message))}\n"
        return usual(message, category, *place, **more)

    warnings.formatwarning = plain
