"""Commands that let training go on, or end it."""

import math

import click

from gradsight._core.errors import GradsightError, listing
from .commands import View, command
from .filters import Filter
from .stop import Resume


def named_filter(view: View, name: str) -> Filter:
    if name not in view.stop.filters:
        raise GradsightError(
            f"No filter is named {name!r}, only {listing(view.stop.filters)}. "
            "Add your own with add_tensor_filter."
        )
    return view.stop.filters[name]


@command("run", "r")
@click.option("-t", "--times", type=click.IntRange(min=1), help="Stop after this many steps.")
@click.option("-n", "--no_debug", is_flag=True, help="Keep no tensors, even of the last step.")
@click.option(
    "-f",
    "--till_filter_pass",
    "until",
    metavar="FILTER",
    help="Stop once a tensor passes this filter, such as has_inf_or_nan.",
)
def run(view: View, times: int | None, no_debug: bool, until: str | None) -> Resume:
    """Train for one more step, or for several, and stop again."""
    if view.stop.is_stored:
        raise GradsightError("This step was stored, and no training goes on. Type exit.")
    if until is not None:
        named_filter(view, until)
        if times or no_debug:
            raise GradsightError("-f looks at every step until one passes. Leave out -t and -n.")
    return Resume(times or 1, captures=not no_debug, until=until)


@command("continue", "c")
def continue_(view: View) -> Resume:
    """Train to the end without stopping."""
    return Resume(math.inf)


@command("exit", "quit")
def exit_(view: View) -> None:
    """End the script."""
    raise SystemExit(0)
