"""The command line, one module a command.

What they share: `script` runs a user's script, `program` keeps the watch over it, `table` prints
the layers, `verdict` prints findings and sets the exit status, and `sizes` parses byte counts.
Each command imports its work only when it runs, so that `--help` is quick.
"""

from typing import Any

import click

from gradsight._core.errors import GradsightError
from gradsight._export.text import printable
from .check import check
from .compare import compare
from .debug import debug
from .diagnose import diagnose
from .export import export
from .run import run
from .show import show
from .verdict import print_our_warnings_plainly
from .view import view


class _Refusal(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GradsightError as error:
            raise _Refusal(printable(str(error))) from None


@click.group(
    cls=_Commands,
    commands=[run, check, debug, show, diagnose, compare, view, export],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="gradsight")
def main() -> None:
    """See, check and steer every gradient in a training run."""
    print_our_warnings_plainly()
