"""One view of the rows that the ranks of an attempt wrote."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradsight._core.tensors import WEIGHT_KINDS, Array
from . import model_parallel, pooling
from .description import Description
from .rows import KEYS, SCALAR, SCHEMA, STATISTICS, STEP
from .shaping import group_starts

NO_END = 2**62
_IS_LOSS = (pc.field("kind") == SCALAR) & (pc.field("name") == "loss")
_IS_NORM = (pc.field("kind") == SCALAR) & (pc.field("name") == "grad_norm")


class Ranks:
    """Merges tables that have a `rank` column. `on_partial` gets the rows that it leaves out."""

    def __init__(
        self, parts: Mapping[int, Description], on_partial: Callable[[pa.Table], None]
    ) -> None:
        self._parts, self._on_partial = parts, on_partial
        whole = Description.joined(parts.values())
        self._world_size, self._facts = whole.world_size, whole.facts
        self._sharded = [name for name, facts in whole.facts.items() if facts.get("sharded")]
        self._sums_losses = whole.facts.get("", {}).get("rank_losses") == "sum"
        self._teams = model_parallel.teams_of(parts, self._world_size)

    def needed_for(self, columns: Sequence[str]) -> list[str]:
        """These columns, and those that merging them takes."""
        return pooling.needed_for([*columns, *([] if self._teams is None else STATISTICS)])

    def merged(self, table: pa.Table) -> pa.Table:
        """Every rank's rows of a step must be in the same table."""
        table = model_parallel.without_inner_ends(table, self._parts)
        is_weight = pc.field("kind").isin(WEIGHT_KINDS)
        is_shard = is_weight & pc.field("name").isin(pa.array(self._sharded, pa.string()))
        is_plain = pc.field("kind").isin([SCALAR, STEP])
        ways = [
            ((is_weight & ~is_shard) | (is_plain & ~_IS_LOSS & ~_IS_NORM), _of_lowest_rank),
            (_IS_NORM, self._norms),
            (_IS_LOSS, self._losses),
            (is_shard, self._shards),
            (~is_weight & ~is_plain, self._activations),
        ]
        parts = ((table.filter(which), merge) for which, merge in ways)
        return pa.concat_tables([merge(rows) if rows.num_rows else rows for rows, merge in parts])

    def _losses(self, table: pa.Table) -> pa.Table:
        table, starts, sizes = _grouped(table)
        losses = table.take(starts)
        if "value" in table.column_names:
            with np.errstate(invalid="ignore", over="ignore"):
                total = np.add.reduceat(table["value"].to_numpy(), starts)
            losses = _with_columns(losses, {"value": total if self._sums_losses else total / sizes})
        return self._only_complete(losses, sizes >= (self._world_size if self._sums_losses else 1))

    def _norms(self, table: pa.Table) -> pa.Table:
        """Where ranks share out the weights, each has a part of the gradient's norm."""
        stages = model_parallel.stages_of(self._parts)
        is_split = self._facts.get("", {}).get("grad_norm_is_split")
        if not (stages or is_split):
            return _of_lowest_rank(table)
        table, starts, sizes = _grouped(table)
        norms = table.take(starts)
        if "value" in table.column_names:
            copies = 1 if is_split else self._world_size / len(set(stages.values()))
            whole = np.hypot.reduceat(table["value"].to_numpy(), starts) / np.sqrt(copies)
            norms = _with_columns(norms, {"value": whole})
        return self._only_complete(norms, sizes >= self._world_size)

    def _activations(self, table: pa.Table) -> pa.Table:
        if (teams := self._teams) is not None:
            table = table.append_column("team", [teams[table["rank"].to_numpy()]])
            table, starts, _ = _grouped(table, [*KEYS, "team"])
            table, shards = model_parallel.joined_in_teams(table, starts, self._facts)
            is_whole = (shards == 0) | (shards == self._facts[""]["tensor_parallel"][1])
            table = self._only_complete(table.drop_columns("team"), is_whole)
        table, starts, _ = _grouped(table)
        if not len(table):
            return table
        return _with_columns(table.take(starts), pooling.pooled(table, starts))

    def _shards(self, table: pa.Table) -> pa.Table:
        names = pc.index_in(table["name"], pa.array(self._sharded)).to_numpy()
        places = np.zeros((self._world_size, len(self._sharded)), np.int64)
        for rank, part in self._parts.items():
            places[rank] = [part.facts.get(name, {}).get("shard", rank) for name in self._sharded]
        counts = np.array([self._facts[n].get("shards", self._world_size) for n in self._sharded])
        table = table.append_column("shard", [places[table["rank"].to_numpy(), names]])
        table = table.append_column("shards", [counts[names]])
        # Several ranks may hold the same shard.
        table, starts, sizes = _grouped(_of_lowest_rank(table, [*KEYS, "shard"]), then="shard")
        wholes = _with_columns(table.take(starts), pooling.pooled(table, starts))
        if "shape" in table.column_names:
            shapes = [self._facts[name].get("shape") for name in wholes["name"].to_pylist()]
            wholes = _with_columns(wholes, {"shape": shapes})
        complete = sizes == wholes["shards"].to_numpy()
        return self._only_complete(wholes.drop_columns(["shard", "shards"]), complete)

    def _only_complete(self, table: pa.Table, complete: Array) -> pa.Table:
        if not complete.all():
            self._on_partial(table.filter(~complete))
        return table.filter(complete)


def in_whole_steps(streams: Sequence[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Cut the ranks' files, each rank's in order, into tables that hold all rows of their steps."""
    reached: dict[Iterator[pa.Table], dict[str, int]] = {stream: {} for stream in streams}
    waiting: list[pa.Table] = []
    ends: dict[str, int] = {}  # by optimizer, the step below which every rank has been read
    while reached:
        behind = min(reached, key=lambda stream: sum(s + 1 for s in reached[stream].values()))
        if (table := next(behind, None)) is None:
            del reached[behind]
        else:
            waiting.append(table)
            for row in table.group_by("optimizer").aggregate([("step", "max")]).to_pylist():
                reached[behind][row["optimizer"]] = row["step_max"]
                ends.setdefault(row["optimizer"], 0)
        # A rank's latest step is not over: a scalar logged late may be in its next file.
        earlier = ends
        ends = {
            name: min((steps.get(name, 0) for steps in reached.values()), default=NO_END)
            for name in ends
        }
        if ends != earlier:
            rows, passed = pa.concat_tables(waiting), pc.scalar(False)
            for name, end in ends.items():
                passed |= (pc.field("optimizer") == name) & (pc.field("step") < end)
            waiting = [rows.filter(~passed)]
            if (ready := rows.filter(passed)).num_rows:
                yield ready


def _grouped(
    table: pa.Table, keys: Sequence[str] = KEYS, then: str = "rank"
) -> tuple[pa.Table, Array, Array]:
    """The rows sorted, and the start and the size of each run of equal keys."""
    table = table.sort_by([(key, "ascending") for key in (*keys, then)])
    starts = group_starts(table, keys)
    return table, starts, np.diff(starts, append=table.num_rows)


def _of_lowest_rank(table: pa.Table, keys: Sequence[str] = KEYS) -> pa.Table:
    table, starts, sizes = _grouped(table, keys)
    ranks = table["rank"].to_numpy()
    return table.filter(ranks == ranks[starts].repeat(sizes))


def _with_columns(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    for name, values in columns.items():
        column = pa.array(values, SCHEMA.field(name).type)
        table = table.set_column(table.column_names.index(name), name, column)
    return table
