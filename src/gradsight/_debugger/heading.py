"""What is said each time that training stops."""

import linecache

from rich.text import Text

from gradsight._core.errors import listing
from .commands import View, coloured
from .listing import entries, filtered, table
from .tensors import figure

_MOST_PASSING = 10


def show_heading(view: View) -> None:
    stop, snapshot = view.stop, view.stop.snapshot
    loss = "" if not snapshot or snapshot.loss is None else f", loss {figure(snapshot.loss)}"
    reason = ": interrupted" if stop.was_interrupted else ""
    if stop.passed_filter:
        reason = f": a tensor passed {stop.passed_filter}"
    opening = "The replay of" if stop.is_stored else "Stopped after"
    title = f"{opening} step {stop.step} of {stop.optimizer}{loss}{reason}."
    view.show("", Text(title, "bold"))  # a progress bar may have left its line open
    if snapshot is None:
        view.show("No tensors were kept. Type run to capture the next step.")
        return
    if stop.origin:
        view.show(*coloured(stop.origin))
        file, _, number = (stop.origin.source or "").rpartition(":")
        if number.isdigit() and (code := linecache.getline(file, int(number)).strip()):
            view.show(Text.assemble(f"    {number} | ", (code, "bold")))
    if snapshot.unkept:
        names = list(dict.fromkeys(name for name, _ in snapshot.unkept))
        view.show(
            f"Past the limit of {snapshot.memory_limit:,.0f} bytes, only statistics were kept for "
            f"{listing(names)}. lt marks them; memory= or --memory raises the limit."
        )
    if stop.passed_filter:
        passing = filtered(view, entries(view), stop.passed_filter)
        view.show(*table(passing[:_MOST_PASSING]))
        if len(passing) > _MOST_PASSING:
            view.show(f"Type lt -f {stop.passed_filter} for all {len(passing)}.")
    view.show("Type help for the commands.")
