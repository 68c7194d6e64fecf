"""The layer table, drawn for a terminal."""

import math
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradsight._core.errors import listing
from gradsight._stats.profile import Profile
from . import time_plot
from .layer_table import TREND_STEPS, Layer, LayerTable, Recurrent, Section
from .text import printable

_ALARM = "bold reverse red"
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
_LEAST_DECADES = 1.0  # of a trend line's height, so that mere noise looks flat

_HEADINGS = (
    "  ----- activation -----  ---- weights ----  gradient",
    "      rms zeros gradient  gradient  upd/wgt  trend",
)
_NUMBERS_WIDTH = _HEADINGS[1].index("trend") + TREND_STEPS


def print_table(table: LayerTable, repeat_warnings: bool = True) -> None:
    console = Console()
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    blocks = time_plot.ASCII_BLOCKS if console.options.ascii_only else time_plot.BLOCKS

    def write(line: Text, wrap: bool = False) -> None:
        line.plain = line.plain.encode(console.encoding, "backslashreplace").decode(
            console.encoding
        )
        console.print(line, soft_wrap=not wrap)

    status = "" if table.closed else " (still running, or stopped without closing)"
    write(Text.assemble((printable(table.dir), "bold"), status))
    for section in table.optimizers:
        write(Text())
        write(_title(section), wrap=True)
        for line in _rows(section.layers, console.width, bars):
            write(line)
        for state in section.recurrent:
            write(Text())
            write(_reach(state), wrap=True)
            profile = Profile(np.array(state.time), np.array(state.norm))
            for row in time_plot.plot(profile, console.width, blocks):
                write(Text(row))
    write(Text())
    write(_legend(table), wrap=True)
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


def _rows(layers: Sequence[Layer], width: int, bars: str) -> Iterator[Text]:
    names = [printable(layer.name) for layer in layers]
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
        if cell_len(name) <= column:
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
    """On a log scale of the line's own."""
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
