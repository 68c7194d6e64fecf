"""The outline as the page takes it, in which a layer is its place in the overview's list."""

from collections.abc import Iterator, Mapping
from itertools import compress

import numpy as np

from gradsight._adapters.stored_facts import read_facts
from gradsight._core.tensors import Array
from gradsight._export.outline.folding import entries_of, outline_of
from gradsight._export.outline.outliers import Figure
from gradsight._export.outline.tree import Node
from gradsight._export.outline.twins import twins_of
from gradsight._store.layers import Members
from gradsight._store.reader import Reader
from .points import Answer


def outline_answer(
    reader: Reader, layers: Mapping[str, Members], grids: Mapping[str, Array], step: int | None
) -> Answer:
    """`grids` are the heat maps, and `step` is the last in them."""
    places = {name: place for place, name in enumerate(layers)}
    entries = entries_of(layers, read_facts(reader.description().facts))

    def gradients(name: str) -> list[str | None]:
        return [
            None if x == -np.inf else str(x)
            for x in grids["activation_grad"][places[name]].tolist()
        ]

    outline = outline_of(
        entries,
        [x for kind in ("activation_grad", "weight_grad") for x in _figures(places, grids[kind])],
        lambda: {} if step is None else twins_of(reader, step, entries, gradients),
    )

    def written(node: Node) -> Answer | int:
        if not node.children and node is not outline.root:
            return places[node.name]
        return {
            "name": node.name,
            "open": node.is_open,
            "children": list(map(written, node.children)),
        }

    return {
        "tree": written(outline.root),
        "odd": [places[name] for name in outline.odd],
        "twins": [[places[name], places[kept]] for name, kept in outline.twins.items()],
        "plumbing": [places[name] for name in outline.plumbing],
        "stacks": [
            {
                "pattern": stack.pattern,
                "blocks": [block.name for block in stack.blocks],
                "parts": [
                    [part, [places.get(x or "") for x in its]] for part, its in stack.parts.items()
                ],
            }
            for stack in outline.stacks
        ],
    }


def _figures(places: Mapping[str, int], grid: Array) -> Iterator[Figure]:
    """Each layer's usual size, its largest, and its size where NaN or Inf first shows."""
    is_known, is_finite = grid != -np.inf, np.isfinite(grid)
    some = np.asarray(is_finite.any(axis=1))
    names, sizes = list(compress(places, some)), np.where(is_finite, grid, np.nan)[some]
    if names:
        for pick in (np.nanmedian, np.nanmax):
            yield dict(zip(names, pick(sizes, axis=1).tolist(), strict=True))
    for column in np.flatnonzero((is_known & ~is_finite).any(axis=0))[:1]:
        yield {name: grid[x, column] if is_known[x, column] else None for name, x in places.items()}
