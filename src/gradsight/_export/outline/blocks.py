"""Finds the groups of layers that repeat, such as a transformer's blocks."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from .tree import Entry, Node

_MOST_CALLS = 3  # of one module, that count as parts of its block


@dataclass
class Stack:
    """Blocks that are built alike."""

    pattern: str  # their names, with * for each number
    blocks: list[Node]
    parts: dict[str, list[str | None]]  # each block's layer for that part


def stacks_of(root: Node, entries: Mapping[str, Entry]) -> list[Stack]:
    """Stacks in forward order. Of nested ones, as a ResNet's stages and blocks, the squarest."""
    alike = defaultdict(list)
    for group in root.groups():
        if group.kind == "period":
            types = (entries[name].type or "?" for name in group.layers)
            alike[", ".join(types)].append(group)
        elif group.kind == "module":
            # Keras gives the first of several no number.
            alike[re.sub(r"_\*$", "", re.sub(r"\d+", "*", group.name))].append(group)
    found = [x for pattern, blocks in alike.items() if (x := _stack(pattern, blocks, entries))]
    chosen, taken = [], set[str]()
    for stack in sorted(found, key=_merit, reverse=True):
        if taken.isdisjoint(layers := [x for block in stack.blocks for x in block.layers]):
            chosen.append(stack)
            taken.update(layers)
    return [stack for stack in found if any(stack is each for each in chosen)]


def _merit(stack: Stack) -> tuple[int, int]:
    """How square and full the grid of blocks by parts is, and then how many layers it has.

    A grid with many holes is of things that only share a list, as attention and an MLP may.
    """
    cells = [layer is not None for layers in stack.parts.values() for layer in layers]
    side = min(len(stack.blocks), len(stack.parts)) * (sum(cells) / len(cells)) ** 2
    return round(side), sum(len(block.layers) for block in stack.blocks)


def _stack(pattern: str, blocks: list[Node], entries: Mapping[str, Entry]) -> Stack | None:
    if len(blocks) < 2:
        return None
    each_parts = [_parts(block, entries) for block in blocks]
    counts = Counter(part for parts in each_parts for part in parts)
    shared = [part for part, count in counts.items() if count > 1]
    if 2 * sum(counts[part] for part in shared) <= counts.total():
        return None
    parts = {part: [its.get(part) for its in each_parts] for part in shared}
    return Stack(pattern, blocks, parts)


def _parts(block: Node, entries: Mapping[str, Entry]) -> dict[str, str]:
    if block.kind == "period":
        return {f"{i} {entries[x].type or ''}".strip(): x for i, x in enumerate(block.layers, 1)}
    parts = {x.removeprefix(block.name).lstrip("./_") or "(output)": x for x in block.layers}
    calls = {part: re.search(r"#(\d+)", part) for part in parts}
    return {x: parts[x] for x, call in calls.items() if not call or int(call[1]) <= _MOST_CALLS}
