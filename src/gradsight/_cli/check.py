"""`gradsight check`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import click

from gradsight._core.budget import DEFAULT_BYTES, DEFAULT_SECONDS, Budget
from gradsight._core.errors import GradsightError
from .script import Script, script_command
from .sizes import size
from .verdict import conclude, ignore_option, json_option


@script_command
@json_option
@ignore_option
@click.option(
    "--time-budget",
    type=click.FloatRange(0, min_open=True),
    default=DEFAULT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="What the rules may take. Work beyond a budget is listed as unchecked.",
)
@click.option(
    "--memory-budget",
    type=size,
    default=f"{DEFAULT_BYTES / 1e9:g}GB",
    show_default=True,
    help="What the check may hold, beside the script's own memory.",
)
def check(
    script: Script,
    as_json: bool,
    ignore: tuple[str, ...],
    time_budget: float,
    memory_budget: int,
) -> None:
    """Check a script's first step of each optimizer, then stop it.

    The script may train with TensorFlow, Keras, PyTorch or JAX. In JAX, the rules that need the
    step's ops are listed as unchecked.

    Exits 0 if no finding is an error, 1 if one is, and 2 if nothing could be checked.
    """
    from gradsight._api.check_program import check_program
    from gradsight._rules.registry import as_codes

    def program() -> None:
        try:
            script.run()
        except SystemExit:
            raise GradsightError("The script failed before it could be checked.") from None

    codes = as_codes(ignore)
    with _output_to_standard_error() if as_json else nullcontext():
        report = check_program(program, codes, Budget(time_budget, memory_budget))
    if not as_json:
        print()  # a progress bar may have left its line open
    conclude(report, as_json)


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """Redirect stdout by file descriptor, which covers native code and child processes too."""
    own, stream = os.dup(1), sys.stdout
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout = stream
        stream.flush()
        os.dup2(own, 1)
        os.close(own)
