"""Commands that print values."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.text import Text

from gradsight._core.errors import GradsightError, listing
from gradsight._core.tensors import KINDS, Kind
from .commands import View, columns, command
from .values import Found, split_index, value_of

_MOST_ELEMENTS = 1000  # a larger tensor is shown by its corners


def printing_options(function: Callable[..., None]) -> Callable[..., None]:
    """The options that `show_tensor` takes."""
    for option in (
        click.option("-w", "--write_path", "path", metavar="PATH", help="Save as a .npy file."),
        click.option("-a", "--all", "in_full", is_flag=True, help="Print every element."),
        click.option("-s", "--numeric_summary", "summary", is_flag=True, help="Add statistics."),
    ):
        function = option(function)
    return function


def show_tensor(view: View, found: Found, summary: bool, in_full: bool, path: str | None) -> None:
    lines: list[str | Text] = [Text(found.title, "bold")]
    if summary:
        rows = [(name, figure(value)) for name, value in found.moments._asdict().items()]
        lines += [f"  {line}" for line in columns(rows)]
        if not found.moments.is_finite:
            lines.append("  From mean to norm, only finite elements count.")
    if summary and found.kept is None and not path:
        view.show(*lines, "Its values did not fit in memory.")
        return
    values = found.values
    lines.insert(1, f"  {values.dtype}, shape {values.shape}")
    lines += ["", np.array2string(values, threshold=sys.maxsize if in_full else _MOST_ELEMENTS)]
    if values.size > _MOST_ELEMENTS and not in_full:
        lines.append(f"Add -a for all {values.size} elements.")
    if path:
        file = Path(path.removesuffix(".npy") + ".npy").expanduser()
        np.save(file, values)
        lines.append(f"Saved to {file}")
    view.show(*lines)


def figure(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


@command("print_tensor", "pt")
@click.argument("name")
@printing_options
@click.option("-n", "--number", type=int, help="Which iteration of a loop, from 0.")
@click.option("-k", "--kind", type=click.Choice(KINDS), help="Such as a weight's update.")
def print_tensor(view: View, name: str, number: int | None, kind: Kind | None, **how: Any) -> None:
    """Print a tensor, a layer's output or a weight, or a slice such as NAME[0, :3]."""
    name, pattern = split_index(view, name)
    show_tensor(view, value_of(view, name, kind, number).at(pattern), **how)


@command("print_feed", "pf")
@click.argument("name")
@printing_options
def print_feed(view: View, name: str, **how: Any) -> None:
    """Print something that the step was given."""
    name, pattern = split_index(view, name)
    if name not in (feeds := _feeds(view)):
        known = f"The feeds are {listing(feeds)}" if feeds else "Nothing was"
        raise GradsightError(f"{name!r} was not fed. {known}. Use pt for other tensors.")
    show_tensor(view, value_of(view, name).at(pattern), **how)


def _feeds(view: View) -> list[str]:
    given = (name for names in view.ops.arguments.values() for name in names)
    inputs = (name for name, op in view.ops.producers.items() if op.role == "input")
    return list(dict.fromkeys([*given, *inputs]))


@command("run_info", "ri")
def run_info(view: View) -> None:
    """Describe this step: what it was given, what it minimised and what it trained."""
    stop = view.stop
    rows = [("optimizer", stop.optimizer), ("step", str(stop.step))]
    if stop.snapshot:
        ops = view.ops
        backward = sum(op.is_backward for op in ops.ops.values())
        rows += [(name, figure(value)) for name, value in stop.snapshot.scalars.items()]
        rows += [
            ("feeds", ", ".join(_feeds(view))),
            ("minimises", ", ".join(ops.losses)),
            ("trains", ", ".join(name for name, each in ops.weights.items() if each.is_held)),
            ("ops", f"{len(ops.ops)}, of which {backward} backward"),
        ]
    view.show(*columns([*rows, ("filters", ", ".join(stop.filters))]))


@command("eval", "ev")
@click.argument("expression")
@printing_options
def eval_(view: View, expression: str, **how: Any) -> None:
    """Evaluate Python, with np and names in backticks: eval np.abs(`hidden1`).max()"""
    scope: dict[str, Any] = {"np": np}

    def bind(quoted: re.Match[str]) -> str:
        name, pattern = split_index(view, quoted[1].strip())
        variable = f"_tensor{len(scope)}"
        # A copy, since the values may share memory with the model.
        scope[variable] = value_of(view, name).at(pattern).values.copy()
        return variable

    if expression.count("`") % 2:
        raise GradsightError("A backtick is not closed. Write a name as in `hidden1`.")
    try:
        result = eval(re.sub("`([^`]*)`", bind, expression), scope)
    except SystemExit:
        raise GradsightError("eval does not end the script. Type exit for that.") from None
    if (isinstance(result, np.ndarray) and result.ndim) or any(how.values()):
        show_tensor(view, Found(expression, np.asarray(result)), **how)
    else:
        view.show(str(result))
