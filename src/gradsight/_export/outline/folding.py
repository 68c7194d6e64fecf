"""Chooses which groups are open, so that a model of any size takes a few dozen rows."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gradsight._core.facts import Facts, LayerFacts
from gradsight._store.layers import Members
from .blocks import Stack, stacks_of
from .outliers import Figure, outliers
from .tree import Entry, Node, joined, tree_of

ROWS = 36
_SLACK = 8  # further rows, if they let each block have its own
_MOST_OUTLIERS = 4
# A graph's ops that only steer or reshape.
_PLUMBING = frozenset(
    {"Merge", "Switch", "RefSwitch", "Enter", "Exit", "NextIteration", "Identity", "IdentityN"}
    | {"Reshape", "Squeeze", "ExpandDims", "Transpose", "Cast", "Pack", "Unpack", "Split"}
    | {"StridedSlice", "TensorArrayGatherV3", "TensorArrayReadV3", "TensorListStack"}
)


@dataclass
class Outline:
    root: Node
    stacks: list[Stack]
    odd: list[str]  # layers that get a row even inside a folded group
    twins: dict[str, str]  # names that are left out, each with the one that has its numbers
    plumbing: list[str]  # which is left out too

    def rows(self, node: Node | None = None) -> Iterator[Node]:
        for child in (node or self.root).children:
            yield from self.rows(child) if child.is_open else [child]


def entries_of(layers: Mapping[str, Members], facts: Facts) -> dict[str, Entry]:
    def entry(name: str, has_weights: bool) -> Entry:
        known, is_op = facts.of(name, LayerFacts), facts.framework.records_ops
        has_kernel = has_weights and known.role in ("product", "convolution", "lookup")
        return Entry(known.type, has_weights, is_op, is_op and has_kernel)

    return {name: entry(name, bool(members.weights)) for name, members in layers.items()}


def outline_of(
    entries: Mapping[str, Entry],
    figures: Sequence[Figure],
    find_twins: Callable[[], dict[str, str]],
    named: Collection[str] = (),
    depth: int | None = None,
) -> Outline:
    """`named` are layers that must have a row. With `depth`, that many levels are shown."""
    are_ops = any(each.is_op for each in entries.values())
    plumbing = [
        name
        for name, entry in entries.items()
        if are_ops and entry.type in _PLUMBING and not entry.has_weights and name[:1] != ":"
    ]
    is_large = len(entries) - len(plumbing) > ROWS
    twins = (
        {x: kept for x, kept in find_twins().items() if kept not in plumbing} if is_large else {}
    )
    left_out = {*plumbing, *twins}.difference(named)
    shown = {name: entry for name, entry in entries.items() if name not in left_out}
    root = tree_of(shown)
    stacks = stacks_of(root, shown)
    odd = [name for name in outliers(stacks, figures) if name in shown][:_MOST_OUTLIERS]
    odd = list(dict.fromkeys([*(name for name in named if name in shown), *odd]))
    twins = {name: kept for name, kept in twins.items() if name in left_out}
    outline = Outline(root, stacks, odd, twins, [x for x in plumbing if x in left_out])
    if depth is not None:
        _open_to(root, depth)
    elif not is_large:
        _open_to(root, math.inf)
    else:
        for block in (block for stack in stacks for block in stack.blocks):
            block.is_unit = True
        if are_ops:  # a graph's innermost scopes are its layers
            for group in root.groups():
                group.is_unit |= not any(child.children for child in group.children)
        _fit(outline, max(ROWS - len(odd), ROWS // 2))
    return outline


def _open_to(node: Node, depth: float) -> None:
    node.is_open = depth > 0
    for child in filter(lambda each: each.children, node.children):
        # A model that is one module has the same first level as one that is not.
        _open_to(child, depth if len(node.children) == 1 else depth - 1)


def _fit(outline: Outline, room: int) -> None:
    """Open level by level, large groups first. What does not fit is joined into ranges."""
    if len(outline.root.children) > room + _SLACK:
        _join(outline.root, room)
    while True:
        rows = list(outline.rows())
        shut = [each for each in rows if each.children and not each.is_unit]
        large = [each for each in shut if 8 * len(each.layers) >= len(outline.root.layers)]
        holding = [each for each in shut if any(x.is_unit for x in each.groups())]
        chosen, left = list(dict.fromkeys([*large, *holding])), room - len(rows)
        if not chosen:
            chosen = [each for each in shut if len(each.children) - 1 <= left][:1]
        needed = sum(len(each.children) - 1 for each in chosen)
        if not chosen or (left < len(chosen) and needed > left + _SLACK):
            return
        for group in chosen:
            if needed > left + _SLACK:
                _join(group, 1 + max((len(group.children) - 1) * left // needed, 1))
            group.is_open = True


def _join(group: Node, most: int) -> None:
    """Join children into at most `most` ranges. Only blocks are joined, if that will do."""
    children = group.children
    if len(children) <= most:
        return
    alone = [not (each.children and each.is_unit) for each in children]
    ends = sum(alone) if sum(alone) < most // 3 else 0
    for size in range(math.ceil(len(children) / most), len(children) + 1):
        parts: list[list[Node]] = []
        for place, child in enumerate(children):
            is_apart = ends and (alone[place] or alone[place - 1])
            if not parts or len(parts[-1]) == size or is_apart:
                parts.append([])
            parts[-1].append(child)
        if len(parts) <= most:
            break
    group.children = [joined(part, "range") for part in parts]
