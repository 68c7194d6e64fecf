"""The first screen's numbers: the heat map of layers against steps, and the scalars."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import Array
from gradsight._store.layers import Members, fact, layers
from gradsight._store.overview import extremes
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR
from .outline import outline_answer
from .points import Answer, Detail, curve, listed

METRICS = ["activation_grad", "weight_grad", "update_ratio"]


def overview(reader: Reader, steps: range, detail: Detail) -> Answer:
    """A layer's cell is the largest over the column's steps and over the layer's weights.

    The layer table pools a layer's weights instead, so its figure may be smaller.
    """
    found = extremes(reader, METRICS, steps.start, steps.stop - 1, detail.columns)
    description = reader.description()  # after the rows, so that it has every name of a live run
    shown = layers(description)
    if len(description.first_steps) > 1 and found.num_rows:
        present = set(found["name"].unique().to_pylist())
        shown = {name: its for name, its in shown.items() if present & {name, *its.weights}}
    columns = found.group_by("first").aggregate([("last", "max")]).sort_by("first")
    grids = {metric: _heat(found, metric, shown, columns["first"]) for metric in METRICS}
    return {
        "first": columns["first"].to_pylist(),
        "last": columns["last_max"].to_pylist(),
        "layers": [
            {"name": name, "type": fact(name, "type", description), "weights": members.weights}
            for name, members in shown.items()
        ],
        "heat": {x: listed(grid, detail.digits, grid == -np.inf) for x, grid in grids.items()},
        "outline": outline_answer(reader, shown, grids, pc.max(columns["last_max"]).as_py()),
        **_scalars(reader, steps, detail),
    }


def _heat(
    found: pa.Table, metric: str, shown: dict[str, Members], firsts: pa.ChunkedArray
) -> Array:
    """Layers by columns, with -inf where nothing was recorded."""
    row_of = {
        name: row
        for row, (layer, members) in enumerate(shown.items())
        for name in ([layer] if metric == "activation_grad" else members.weights)
    }
    names = pa.array(list(row_of), pa.string())
    cells = found.filter((pc.field("kind") == metric) & pc.field("name").isin(names))
    rows = pa.array(list(row_of.values()), pa.int64()).take(pc.index_in(cells["name"], names))
    columns = np.searchsorted(firsts.to_numpy(), cells["first"].to_numpy())

    values = cells["top"].fill_null(-np.inf).to_numpy()
    values = np.where(cells["infs"].to_numpy() > 0, np.inf, values)
    values = np.where(cells["nans"].to_numpy() > 0, np.nan, values)
    grid = np.full((len(shown), len(firsts)), -np.inf)
    with np.errstate(invalid="ignore"):  # NaN is meant to win
        np.maximum.at(grid, (rows.to_numpy(), columns), values)
    return grid


def _scalars(reader: Reader, steps: range, detail: Detail) -> Answer:
    """A curve for every scalar of the run, even if the zoom lies between two of its points."""
    table, whole = reader.read(["value"], kind=[SCALAR]), {}
    for name in sorted(table["name"].unique().to_pylist(), key=lambda name: (name != "loss", name)):
        rows = table.filter(pc.field("name") == name).sort_by("step")
        whole[name] = rows["step"].to_numpy(), rows["value"].to_numpy()
    clipped = None
    if "grad_norm" in whole and "clip_factor" in whole:
        (its_steps, norms), (clipped_at, factors) = whole["grad_norm"], whole["clip_factor"]
        _, places, own = np.intersect1d(its_steps, clipped_at, return_indices=True)
        after = norms.copy()
        after[places] *= factors[own]
        clipped = _within(its_steps, after, steps, detail)
    return {
        "scalars": {x: _within(*its, steps, detail) for x, its in whole.items()},
        "clipped": clipped,
    }


def _within(steps: Array, values: Array, span: range, detail: Detail) -> Answer:
    """The curve within the span, and the point on either side to which its line runs on."""
    start, end = steps.searchsorted([span.start, span.stop])
    sides = {"before": slice(max(start - 1, 0), start), "after": slice(end, end + 1)}
    beyond = {
        side: curve(steps[x], values[x], detail) for side, x in sides.items() if len(steps[x])
    }
    return curve(steps[start:end], values[start:end], detail) | beyond
