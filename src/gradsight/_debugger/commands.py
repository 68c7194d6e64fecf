"""The table of commands, and the view of a stopped step that each of them is given."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from gradsight._core.errors import GradsightError, nearest
from gradsight._core.findings import Finding, Report
from gradsight._core.ops import Op, OpGraph
from gradsight._core.snapshot import Snapshot
from gradsight._export.text import finding_lines, printable
from .stop import Stop

_NEVER_WRAPS = 100_000  # columns

commands = click.Group()


def command(long: str, *short: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Register a command, above its click options. It takes a `View`, and may return a `Resume`."""

    def register(function: Callable[..., Any]) -> click.Command:
        settings = {"help_option_names": ["-h", "--help"]}
        made = click.command(long, context_settings=settings)(click.pass_obj(function))
        for name in (long, *short):
            commands.add_command(made, name)
        return made

    return register


class View:
    """One stop: its tensors by the names that people type, and the screen."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop

    @property
    def snapshot(self) -> Snapshot:
        if self.stop.snapshot is None:
            raise GradsightError("This step was not captured. Type run to capture the next.")
        return self.stop.snapshot

    @property
    def ops(self) -> OpGraph:
        if self.snapshot.ops is None:
            raise GradsightError("This step's ops were not captured. Type run to capture the next.")
        return self.snapshot.ops

    @cached_property
    def names(self) -> list[str]:
        """Layers and weights, then the ops' outputs."""
        return list(dict.fromkeys([*self.snapshot.names(), *self.ops.producers]))

    @cached_property
    def unkept(self) -> set[tuple[str, str]]:
        return set(self.snapshot.unkept)

    def tensor_name(self, typed: str) -> str:
        """The name of a layer, a weight or an op's output."""
        for name in _spellings(typed):
            if name in self.names:
                return name
        raise GradsightError(f"No tensor is named {typed!r}. {nearest(typed, self.names)}")

    def op(self, typed: str) -> Op:
        """An op by its name or an output's. For a layer, the op that made its output."""
        for name in _spellings(typed):
            op = self.ops.ops.get(name) or self.ops.producers.get(name) or self._last_of(name)
            if op:
                return op
        raise GradsightError(f"No op is named {typed!r}. {nearest(typed, self.ops.ops)}")

    def _last_of(self, layer: str) -> Op | None:
        ran = [op for op in self.ops.ops.values() if op.layer == layer and not op.is_backward]
        return ran[-1] if ran else None

    def show(self, *parts: RenderableType) -> None:
        """Print each part on lines of its own. Nothing in them is read as markup."""
        on_terminal = sys.stdout.isatty()
        console = Console(
            force_terminal=on_terminal,
            width=None if on_terminal else _NEVER_WRAPS,
            markup=False,
            emoji=False,
            highlight=False,
        )
        lines = [line for part in parts for line in _lines(console, part)]
        if on_terminal and len(lines) >= console.height and sys.stdin.isatty():
            click.echo_via_pager("\n".join(lines))
        elif lines:
            click.echo("\n".join(lines))


def coloured(findings: Finding | Report) -> list[Text]:
    lines = finding_lines(str(findings))
    return [Text(line, f"bold {colour}" if colour else "") for line, colour in lines]


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the cells aligned. A rich table would cut long names, and be slow for many."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def regex(flag: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise GradsightError(
            f"{flag} takes a regular expression, such as '.*hidden', not {text!r} ({error})."
        ) from None


def _spellings(typed: str) -> list[str]:
    bare = typed.strip("'\"`")
    return [typed, bare, bare.removesuffix(":0")]


def _lines(console: Console, part: RenderableType) -> list[str]:
    if isinstance(part, str):
        return [printable(line.expandtabs()) for line in part.split("\n")]
    # Text is left for the terminal to wrap, so that a name can be copied whole.
    options = console.options.update_width(_NEVER_WRAPS) if isinstance(part, Text) else None
    lines = []
    for segments in console.render_lines(part, options, pad=False):
        with console.capture() as captured:
            harmless = (Segment(printable(each.text), each.style) for each in segments)
            console.print(Segments(harmless), crop=False)
        lines.append(captured.get().rstrip())
    return lines
