"""The list of a step's tensors."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import click
import numpy as np
from rich.text import Text

from gradsight._core.errors import GradsightError
from .commands import View, columns, command, regex
from .control import named_filter
from .filters import NON_FINITE, Datum
from .values import Found, own_value

# tfdbg's words for the orders, and the field that each sorts by.
_ORDERS = {"timestamp": "place", "dump_size": "size", "op_type": "type", "tensor_name": "name"}


class Entry(NamedTuple):
    name: str
    type: str
    place: float  # in the order in which the ops ran
    datum: Datum
    values: list[Found]  # one for each iteration of a loop

    @property
    def size(self) -> int:
        return sum(each.moments.size if each.summary else each.values.size for each in self.values)

    @property
    def shape(self) -> str:
        kept, times = self.values[0].kept, len(self.values)
        if kept is None:
            return "statistics only"
        return f"{kept.shape} x {times}" if times > 1 else str(kept.shape)


def entries(view: View) -> list[Entry]:
    """Every tensor that has a value, in execution order. A layer follows the last of its ops."""
    ops = view.ops
    places = {op: place for place, op in enumerate(ops.ops.values())}
    ends = {op.layer: place for op, place in places.items() if not op.is_backward}
    found = []
    for name in view.names:
        own = own_value(view, name)
        loop = (Found(name, np.asarray(each)) for each in ops.iterations.get(name, ()))
        if not (values := [own] if own else list(loop)):
            continue
        if op := ops.producers.get(name):
            datum = Datum(op.name, op.outputs.index(name))
            found.append(Entry(name, op.type, places[op], datum, values))
        else:
            place = ends.get(name, ends.get(re.split("[:#]", name)[0], -1)) + 0.5
            found.append(Entry(name, "layer", place, Datum(name, 0), values))
    return sorted(found, key=lambda entry: entry.place)


def filtered(view: View, listed: list[Entry], filter_name: str) -> list[Entry]:
    test = named_filter(view, filter_name)

    def passes(entry: Entry, found: Found) -> bool:
        if found.summary:
            return filter_name == NON_FINITE and not found.moments.is_finite
        try:
            return bool(test(entry.datum, found.values))
        except (Exception, SystemExit) as error:
            raise GradsightError(
                f"The filter {filter_name!r} failed on {entry.name!r} "
                f"({type(error).__name__}: {error})."
            ) from error

    chosen = [entry for entry in listed if any(passes(entry, each) for each in entry.values)]
    unseen = sum(any(each.summary for each in entry.values) for entry in listed)
    if unseen and filter_name != NON_FINITE:
        view.show(f"The filter could not see {unseen} whose values did not fit in memory.")
    return chosen


def table(listed: list[Entry]) -> Iterator[str | Text]:
    if listed:
        rows = [(entry.name, entry.type, entry.shape, str(entry.size)) for entry in listed]
        heading, *lines = columns([("name", "type", "shape", "size"), *rows])
        yield Text(heading, "bold")
        yield from lines


@command("list_tensors", "lt")
@click.option("-n", "--node_name_filter", "name", default="", help="Names that start so (a regex).")
@click.option("-t", "--op_type_filter", "type_", default="", help="Types that start so (a regex).")
@click.option("-f", "--tensor_filter", "test", help="Those that pass, as with has_inf_or_nan.")
@click.option("-s", "--sort_by", type=click.Choice(list(_ORDERS)), default="timestamp")
@click.option("-r", "--reverse", is_flag=True, help="Reverse the order.")
def list_tensors(
    view: View, name: str, type_: str, test: str | None, sort_by: str, reverse: bool
) -> None:
    """List the step's tensors, forward and backward."""
    names, types, every = regex("-n", name), regex("-t", type_), entries(view)
    listed = [entry for entry in every if names.match(entry.name) and types.match(entry.type)]
    if test is not None:
        listed = filtered(view, listed, test)
    listed.sort(key=lambda entry: getattr(entry, _ORDERS[sort_by]))
    count = f"{len(listed)} of {len(every)} tensors."
    view.show(*table(listed[::-1] if reverse else listed), count)
