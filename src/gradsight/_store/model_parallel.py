"""Ranks that share out a model, where data-parallel ranks share out a batch.

Tensor-parallel ranks hold the same activation, or some of its neurons each. Pipeline stages hold
different layers, which may bear the same names.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import INPUT, OUTPUT, Array
from . import pooling
from .description import Description
from .rows import NEURONS, STATISTICS

Parts = Mapping[int, Description]  # by rank
NEURON_SHARDS = "+"  # joins their files in `tensor_file`


def stages_of(parts: Parts) -> dict[int, int]:
    found = {rank: part.facts.get("", {}).get("pipeline_stage") for rank, part in parts.items()}
    return {rank: stage for rank, stage in found.items() if stage is not None}


def ambiguous_names(parts: Parts) -> list[str]:
    """The names that several stages use, each for a layer of its own."""
    users = defaultdict(set)
    for rank, stage in stages_of(parts).items():
        for name in parts[rank].kinds:
            users[name].add(stage)
    return [x for x, stages in users.items() if len(stages) > 1 and not _is_end(x)]


def without_inner_ends(table: pa.Table, parts: Parts) -> pa.Table:
    """Drop ambiguous names, inputs but the first stage's, and outputs but the last stage's."""
    if not (stages := stages_of(parts)):
        return table
    table = table.filter(~pc.field("name").isin(pa.array(ambiguous_names(parts), pa.string())))
    for end, pick in ((INPUT, min), (OUTPUT, max)):
        ranks = [rank for rank, stage in stages.items() if stage == pick(stages.values())]
        table = table.filter(~pc.starts_with(pc.field("name"), end) | pc.field("rank").isin(ranks))
    return table


def _is_end(name: str) -> bool:
    return name.startswith((INPUT, OUTPUT))


def teams_of(parts: Parts, world_size: int) -> Array | None:
    """For each rank, the first of those that run its layers with it. None if each is alone."""
    teams = np.arange(world_size)
    for rank, part in parts.items():
        teams[rank] = part.facts.get("", {}).get("tensor_parallel", [rank])[0]
    return teams if len(set(teams)) < world_size else None


def joined_in_teams(
    table: pa.Table, starts: Array, facts: Mapping[str, Mapping[str, Any]]
) -> tuple[pa.Table, Array]:
    """Join each tensor-parallel team's rows of one tensor, which begin at `starts`.

    Also returns the number of neuron shards in each new row, or 0 if it is not sharded.
    """
    rows, sizes = table.to_pylist(), []
    totals = pa.table(pooling.pooled(table, starts)).to_pylist()
    joined = []
    for team, total in zip(pooling.groups(rows, starts), totals, strict=True):
        if facts.get(team[0]["name"], {}).get("neuron_shards"):
            joined.append(team[0] | total | _side_by_side(team))
            sizes.append(len(team))
        else:  # ranks with unlike values have each a part of the batch, or of its sequences
            values = np.array([[row[key] for key in STATISTICS] for row in team], float)
            is_same = np.allclose(values, values[0], rtol=1e-6, atol=0, equal_nan=True)
            distinct = team[:1] if is_same else team
            joined += distinct
            sizes += [0] * len(distinct)
    return pa.Table.from_pylist(joined, table.schema), np.array(sizes)


def _side_by_side(team: list[dict[str, Any]]) -> dict[str, Any]:
    first, columns = team[0], dict[str, Any]()
    if first.get("shape"):
        columns["shape"] = [*first["shape"][:-1], sum(row["shape"][-1] for row in team)]
    if first.get("tensor_file"):
        columns["tensor_file"] = NEURON_SHARDS.join(row["tensor_file"] for row in team)
    if all(row.get("neuron_mean") for row in team):
        for row in team:
            width = len(row["neuron_mean"])
            row["neuron_finite"] = row["neuron_finite"] or [row["count"] // width] * width
        columns |= {key: [x for row in team for x in row[key]] for key in NEURONS}
    return columns
