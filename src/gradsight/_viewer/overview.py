"""The first screen's numbers: the heat map of layers against steps, and the scalars."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._store.layers import Members, fact, layers
from gradsight._store.overview import extremes
from gradsight._store.reader import Reader
from gradsight._store.rows import SCALAR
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
    return {
        "first": columns["first"].to_pylist(),
        "last": columns["last_max"].to_pylist(),
        "layers": [
            {"name": name, "type": fact(name, "type", description), "weights": members.weights}
            for name, members in shown.items()
        ],
        "heat": {
            metric: _heat(found, metric, shown, columns["first"], detail) for metric in METRICS
        },
        "scalars": _scalars(reader, steps, detail),
    }


def _heat(
    found: pa.Table, metric: str, shown: dict[str, Members], firsts: pa.ChunkedArray, detail: Detail
) -> list[list[float | str | None]]:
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
    return listed(grid, detail.digits, missing=grid == -np.inf)


def _scalars(reader: Reader, steps: range, detail: Detail) -> Answer:
    table = reader.read(["value"], kind=[SCALAR], step=steps).sort_by("step")
    curves = {}
    for name in sorted(table["name"].unique().to_pylist(), key=lambda name: (name != "loss", name)):
        rows = table.filter(pc.field("name") == name)
        curves[name] = curve(rows["step"].to_numpy(), rows["value"].to_numpy(), detail)
    return curves
