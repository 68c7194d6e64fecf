"""The layer table, drawn for a terminal."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradsight._core.errors import listing
from gradsight._stats.profile import Profile
from . import time_plot
from .folded_table import Folded, Row
from .layer_table import TREND_STEPS, Layer, LayerTable, Recurrent, Section
from .text import printable

_ALARM = "bold reverse red"
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
_LEAST_DECADES = 1.0  # of a trend line's height, so that mere noise looks flat

_HEADINGS = (
    "  ----- activation -----  ---- weights ----  gradient",
    "      rms zeros gradient  gradient  upd/wgt  trend",
)
_SWEEP_HEADING = "    step      loss  gradient   upd/wgt  findings"
_PICKED = "  > "
_NUMBERS_WIDTH = _HEADINGS[1].index("trend") + TREND_STEPS


class Model(NamedTuple):
    """One model of a sweep, which gets one line."""

    section: Section
    whole: Layer  # all its layers as one
    verdict: str


def print_table(table: LayerTable, parts: Sequence[Folded], repeat_warnings: bool = True) -> None:
    """`parts` has the rows of each optimizer."""
    console = _Console()
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    blocks = time_plot.ASCII_BLOCKS if console.options.ascii_only else time_plot.BLOCKS
    console.write(_heading(table))
    for section, part in zip(table.optimizers, parts, strict=True):
        console.write(Text())
        console.write(_title(section), wrap=True)
        stem = _shared_stem(part.rows, console.width)
        for line in _rows(part.rows, stem, console.width, bars):
            console.write(line)
        if part.hidden:
            console.write(_hidden(part, len(section.layers), stem), wrap=True)
        for state in section.recurrent:
            console.write(Text())
            console.write(_reach(state), wrap=True)
            profile = Profile(np.array(state.time), np.array(state.norm))
            for row in time_plot.plot(profile, console.width, blocks):
                console.write(Text(row))
    console.write(Text())
    console.write(_legend(table), wrap=True)
    _print_caveats(console.write, table, repeat_warnings)


def print_sweep(table: LayerTable, models: Sequence[Model], repeat_warnings: bool = True) -> None:
    """A line for each model."""
    console = _Console()
    names = [printable(each.section.optimizer) for each in models]
    column = max(map(cell_len, ["optimizer", *names]))
    console.write(_heading(table))
    console.write(Text())
    console.write(Text("optimizer".ljust(column) + _SWEEP_HEADING, "dim"))
    for name, (section, whole, verdict) in zip(names, models, strict=True):
        sizes = section.scalars.get("loss"), whole.weight_grad, whole.update_ratio
        label = f"{name}{' ' * (column - cell_len(name))}{section.step:8}"
        console.write(Text.assemble(label, *(_size(x, 10) for x in sizes), f"  {verdict}"))
    folder = printable(shlex.quote(table.dir))
    console.write(Text())
    console.write(Text(f"One model's layers: gradsight show {folder} --optimizer NAME", "dim"))
    console.write(Text(f"The findings in full: gradsight diagnose {folder}", "dim"))
    _print_caveats(console.write, table, repeat_warnings)


class _Console(Console):
    def write(self, line: Text, wrap: bool = False) -> None:
        line.plain = line.plain.encode(self.encoding, "backslashreplace").decode(self.encoding)
        self.print(line, soft_wrap=not wrap)


def _heading(table: LayerTable) -> Text:
    status = "" if table.closed else " (still running, or stopped without closing)"
    return Text.assemble((printable(table.dir), "bold"), status)


def _hidden(part: Folded, total: int, stem: str) -> Text:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in part.hidden.items())
    words = f"{sum(part.hidden.values()):,} of {total:,} layers are hidden: {reasons}. "
    if "in groups" in part.hidden:
        words += "A group of (n) shows its last output, and all its weights. "
    if any(row.within for row in part.rows):
        words += "> is unlike its peers, or has a finding. "
    if stem:
        words += f"* is {stem[:-1]}. "
    return Text(words + "See more with --depth, --include or --all.", "dim")


def _print_caveats(write: Callable[..., None], table: LayerTable, repeat_warnings: bool) -> None:
    if table.gaps:
        spans = ", ".join(_span(*gap) for gap in table.gaps)
        write(Text(f"Missing, since the disk failed or fell behind: {spans}.", "yellow"), wrap=True)
    if repeat_warnings:
        for warning in table.warnings:
            write(Text(f"Warning: {printable(warning)}", "yellow"), wrap=True)
    elif table.warnings:
        command = printable(f"gradsight show {shlex.quote(table.dir)}")
        write(Text(f"There were warnings. To read them again: {command}", "yellow"))


def _span(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def _legend(table: LayerTable) -> Text:
    if not table.optimizers:
        return Text("No step's tensors have been recorded.")
    legend = "Gradients are RMS too. upd/wgt is the RMS of the update over the weights'."
    if any(section.recurrent for section in table.optimizers):
        legend += "\nPlots: the L2 norm of the state's gradient, on a log scale. 0 is exactly 0."
    if table.from_side_pass:
        legend += f"\nFrom an eager side pass: {printable(listing(table.from_side_pass, 3))}."
    return Text(legend, "dim")


def _reach(state: Recurrent) -> Text:
    return Text.assemble(
        (printable(state.name), "bold"),
        " (reads backwards)" if state.backwards else "",
        ": the gradient ",
        (time_plot.in_words(state.reach), _ALARM if state.reach.outcome == "not-finite" else ""),
    )


def _title(section: Section) -> Text:
    title = Text.assemble((f"{printable(section.optimizer)}, step {section.step}", "bold"))
    for name in sorted(section.scalars, key=lambda name: (name != "loss", name)):
        value = section.scalars[name]
        if name != "skipped":
            title.append(f"  {printable(name)}=")
            title.append(Text(f"{value:.4g}") if math.isfinite(value) else _alarm(value))
        elif value:
            title.append("  (the optimizer skipped this step)", "yellow")
    return title


def _label(row: Row, stem: str) -> str:
    name = printable(row.layer.name)
    if row.within is not None:
        group = printable(row.within)
        is_range = " to " in group
        parent = group.rpartition(".")[0] if is_range else group
        return _PICKED + name.removeprefix(f"{parent}.")
    name = f"*.{name.removeprefix(stem)}" if stem and name.startswith(stem) else name
    return f"{name} ({row.members:,})" if row.members > 1 else name


def _shared_stem(rows: Sequence[Row], width: int) -> str:
    """The start of most of the groups' names, if those are too long with it."""
    names = [_label(row, "") for row in rows if row.members > 1]
    long = [name for name in names if cell_len(name) > width - _NUMBERS_WIDTH]
    if 2 * len(long) <= len(names):
        return ""
    middle = long[len(long) // 2]
    stems = [middle[: x.end()] for x in re.finditer(r"\.(?=[^\W\d])", middle)]
    shared = (x for x in stems if 5 * sum(name.startswith(x) for name in long) > 4 * len(long))
    return max(shared, key=len, default="")


def _rows(rows: Sequence[Row], stem: str, width: int, bars: str) -> Iterator[Text]:
    names, layers = [_label(row, stem) for row in rows], [row.layer for row in rows]
    room = max(width - _NUMBERS_WIDTH, len("layer"))
    column = min(max(map(cell_len, ["layer", *names])), room)
    yield Text(" " * column + _HEADINGS[0], "dim")
    yield Text("layer".ljust(column) + _HEADINGS[1], "dim")
    for (heading, name), layer in zip(_fitted(names, column), layers, strict=True):
        if heading:
            yield Text(heading)
        line = Text.assemble(
            name + " " * (column - cell_len(name)),
            _size(layer.activation, 9),
            _share(layer.zeros).rjust(6),
            _size(layer.activation_grad, 9),
            _size(layer.weight_grad, 10),
            _size(layer.update_ratio, 9),
            "  ",
            _trend(layer.trend, bars),
        )
        line.rstrip()
        yield line


def _fitted(names: Sequence[str], column: int) -> Iterator[tuple[str, str]]:
    """Each row's label, with a line to put above it for what does not fit.

    A name is never shortened: the part cut out could be what tells it apart.
    """
    above = ""
    for name in names:
        cuts = (at for at, mark in enumerate(name) if mark == "." and at)
        stems = [name[:at] for at in cuts if cell_len(name[at:]) <= column - 2]
        if name.startswith(_PICKED):
            yield ("", name) if cell_len(name) <= column else (name, "  " + "." * (column - 2))
        elif cell_len(name) <= column and above not in stems:
            above = ""
            yield "", name
        elif stems:
            heading = "" if above in stems else stems[0]
            above = heading or above
            yield heading, "  " + name.removeprefix(above)
        else:
            above = ""
            yield name, "  " + "." * (column - 2)


def _alarm(value: float) -> Text:
    return Text("NaN!" if math.isnan(value) else "Inf!" if value > 0 else "-Inf!", _ALARM)


def _size(value: float | None, width: int) -> Text:
    if value is None:
        text = Text("-", "dim")
    elif not math.isfinite(value):
        text = _alarm(value)
    else:
        text = Text(f"{value:.1e}") if value else Text("0", "yellow")
    return Text.assemble(" " * (width - len(text)), text)


def _share(share: float | None) -> str:
    """0% and 100% mean none and all."""
    if share is None:
        return "-"
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _trend(sizes: Sequence[float | None], bars: str) -> Text:
    """A sparkline, on a log scale of its own."""
    logs = [math.log10(size) for size in sizes if size and math.isfinite(size)] or [0.0]
    middle, decades = (max(logs) + min(logs)) / 2, max(max(logs) - min(logs), _LEAST_DECADES)
    line = Text()
    for size in sizes:
        if size is None:
            line.append(" ")
        elif not math.isfinite(size):
            line.append("!", _ALARM)
        elif size == 0:
            line.append("0", "yellow")
        else:
            height = 0.5 + (math.log10(size) - middle) / decades
            line.append(bars[min(int(height * len(bars)), len(bars) - 1)], "cyan")
    return line
