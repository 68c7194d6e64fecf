"""The layer table's rows for a terminal: the outline's, or those that were asked for."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight._core import patterns
from gradsight._core.facts import Facts
from gradsight._store.layers import layers
from gradsight._store.reader import Reader
from .layer_table import Cells, Layer, Section
from .outline.folding import ROWS, Outline, entries_of, outline_of
from .outline.tree import Node, stem_of
from .outline.twins import twins_of

_FIGURES = "activation", "activation_grad", "weight_grad"


@dataclass(frozen=True)
class Choice:
    """Which layers to show, from the options of `gradsight show`."""

    depth: int | None = None
    include: tuple[str, ...] = ()
    all: bool = False


class Row(NamedTuple):
    layer: Layer
    members: int = 1
    within: str | None = None  # the folded group above it, if it was picked out of one


@dataclass
class Folded:
    rows: list[Row]
    hidden: dict[str, int] = field(default_factory=dict)  # how many layers, by the reason


def included(layer: Layer, choice: Choice) -> bool:
    names = layer.name, *layer.weights
    return not choice.include or any(patterns.covers(x, y) for x in choice.include for y in names)


def folded(
    reader: Reader,
    section: Section,
    cells: Cells,
    choice: Choice,
    facts: Facts,
    find_named: Callable[[], Collection[str]],
) -> Folded:
    """`find_named` gives the layers that findings name. It is slow, and asked only if need be."""
    chosen = {layer.name: layer for layer in section.layers if included(layer, choice)}
    if choice.all:
        return Folded([Row(layer) for layer in chosen.values()])
    known = entries_of(layers(reader.description()), facts)
    entries = {name: known[name] for name in chosen}
    outline = outline_of(
        entries,
        [{name: getattr(layer, figure) for name, layer in chosen.items()} for figure in _FIGURES],
        lambda: twins_of(reader, section.step, entries, lambda name: chosen[name].trend),
        find_named() if len(chosen) > ROWS or choice.depth else (),
        choice.depth,
    )
    places = {name: place for place, name in enumerate(chosen)}
    nodes = sorted(outline.rows(), key=lambda node: min(map(places.__getitem__, node.layers)))
    rows = [row for node in nodes for row in _rows_of(node, outline, chosen, cells)]
    with_own_row = sum(row.members == 1 for row in rows)
    hidden = {
        "in groups": len(outline.root.layers) - with_own_row if chosen else 0,
        "the same tensor as another": len(outline.twins),
        "plumbing": len(outline.plumbing),
    }
    return Folded(rows, {reason: count for reason, count in hidden.items() if count})


def _rows_of(node: Node, outline: Outline, known: dict[str, Layer], cells: Cells) -> Iterator[Row]:
    if not node.children:
        yield Row(known[node.name])
        return
    outputs = [name for name in node.layers if known[name].activation is not None]
    if node.kind != "calls":
        outputs = [name for name in outputs if known[name].activation_grad is not None] or outputs
        last = [name for name in outputs if stem_of(name) == stem_of(outputs[-1])]
        outputs = last if "#" in "".join(last) else last[:1]
    yield Row(cells.layer(node.name, outputs, node.layers), len(node.layers))
    yield from (Row(known[name], 1, node.name) for name in node.layers if name in outline.odd)
