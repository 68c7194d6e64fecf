"""Groups layers by their names, their calls, and the patterns in which they follow each other."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from gradsight._core.tensors import OUTPUT

_LONGEST_PERIOD, _FEWEST_PERIODS = 16, 3
_FLAT = 12  # children, beyond which a module may be a list of blocks written out
_MOST_PARTS = 3  # of one output, that each keep a row


class Entry(NamedTuple):
    """What is known of a layer."""

    type: str | None = None
    has_weights: bool = False
    is_op: bool = False  # of a graph
    begins_layer: bool = False  # it is an op that applies a kernel


@dataclass(eq=False)
class Node:
    """A layer, or a group. A "period" is a block that has no name in the model."""

    name: str
    children: list["Node"] = field(default_factory=list)
    kind: Literal["layer", "module", "calls", "period", "range"] = "layer"
    is_unit: bool = False  # it is one thing to the user, and so has one row by default
    is_open: bool = False

    @cached_property
    def layers(self) -> list[str]:
        return [x for each in self.children for x in each.layers] if self.children else [self.name]

    def groups(self) -> Iterator["Node"]:
        """Every group below this node, parents first."""
        for child in self.children:
            if child.children:
                yield child
                yield from child.groups()


def stem_of(layer: str) -> str:
    """Without the call and the part, as `attention` is of `attention#2:0`."""
    return re.split(r"(?<!^)[:#]", layer, maxsplit=1)[0]


def measured_as(layer: str) -> str:
    """The name that its module's measures have. A whole model's are those of its output."""
    model, end, _ = layer.partition(OUTPUT)
    return model + end if end else stem_of(layer)


def tree_of(entries: Mapping[str, Entry]) -> Node:
    """`entries` are in forward order."""
    modules = {"": Node("", kind="module", is_open=True)}
    for name in entries:
        stem, parent = stem_of(name), modules[""]
        # Keras's published models have no nesting but that of `conv2_block1_relu`.
        cuts = [found.start() for found in re.finditer(r"(?<=.)[./]|(?<=\d)_", stem)]
        for path in filter(None, (stem[:cut] for cut in (*cuts, len(stem)))):
            if path not in modules:
                modules[path] = Node(path, kind="module")
                parent.children.append(modules[path])
            parent = modules[path]
        parent.children.append(Node(name))
    root = modules[""]
    root.children = _arranged(root, entries)
    return root


def joined(nodes: Sequence[Node], kind: Literal["period", "range"]) -> Node:
    """Named like `encoder.3 to 10`."""
    if len(nodes) == 1:
        return nodes[0]
    first, last = _end_of(nodes[0], 0), _end_of(nodes[-1], -1)
    stems = (first[: found.end()] for found in re.finditer(r"^|[./]", first))
    shared = max((stem for stem in stems if last.startswith(stem)), key=len)
    return Node(f"{first} to {last.removeprefix(shared)}", list(nodes), kind, is_unit=True)


def _end_of(node: Node, place: int) -> str:
    return _end_of(node.children[place], place) if node.kind in ("period", "range") else node.name


def _arranged(module: Node, entries: Mapping[str, Entry]) -> list[Node]:
    own = [each for each in module.children if not each.children]
    calls = any("#" in each.name for each in own[1:])
    children = [each for each in module.children if each.children]
    for place, child in enumerate(children):
        child.children = _arranged(child, entries)
        children[place] = child.children[0] if len(child.children) == 1 else child
    if module.name and (calls or len(own) > _MOST_PARTS):
        own = [Node(module.name + ("#*" if calls else ":*"), own, "calls", is_unit=True)]
    return [*_in_periods(_in_layers(children, entries), entries), *own]


def _in_layers(nodes: list[Node], entries: Mapping[str, Entry]) -> list[Node]:
    """A graph's ops that share no scope: a layer reaches from one kernel to the next."""
    begins = [not x.children and entries[x.name].begins_layer for x in nodes]
    if sum(begins) < 2:
        return nodes
    ends = [bool(x.children) or x.name.startswith(":") for x in nodes]
    starts = [i for i in range(len(nodes)) if i == 0 or begins[i] or ends[i] or ends[i - 1]]
    before, last = [place for place in starts if begins[place]][-2:]
    starts = sorted({*starts, *range(2 * last - before, len(nodes))})  # the loss's ops follow
    parts = (nodes[start:end] for start, end in pairwise([*starts, len(nodes)]))
    return [joined(part, "period") for part in parts]


def _in_periods(nodes: list[Node], entries: Mapping[str, Entry]) -> list[Node]:
    """As in a Sequential of a linear layer, a norm and an activation, over and over."""
    if len(nodes) <= _FLAT:
        return nodes
    looks = [hash(tuple(entries[name].type for name in each.layers)) for each in nodes]
    covered = start = period = 0
    for length in range(1, _LONGEST_PERIOD + 1):
        at = 0
        for repeats, run in groupby(a == b for a, b in zip(looks, looks[length:], strict=False)):
            count = len(list(run))
            whole = (count // length + 1) * length
            if repeats and whole >= _FEWEST_PERIODS * length and whole > covered + period:
                covered, start, period = whole, at, length
            at += count
    if not covered:
        return nodes
    places = range(start, start + covered, period)
    blocks = [joined(nodes[place : place + period], "period") for place in places]
    before, after = (_in_periods(x, entries) for x in (nodes[:start], nodes[start + covered :]))
    return [*before, *blocks, *after]
