"""Reads the layers' measures, with the ranks pooled."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from gradsight._core.measures import Measure, Reading, pooled
from gradsight._core.tensors import Array
from .reader import Reader
from .rows import MEASURE

# By optimizer and step, then by layer and measure.
ByStep = dict[tuple[str, int], dict[tuple[str, Measure], Array]]


def read(reader: Reader, **wanted: Sequence[str] | Sequence[int]) -> ByStep:
    table = reader.read_ranks(["element_value"], kind=[MEASURE], **wanted).sort_by("step")
    readings: dict[tuple[str, int], list[Reading]] = defaultdict(list)
    for row in table.to_pandas().itertuples():
        layer, _, measure = row.name.rpartition(":")
        found = {cast(Measure, measure): row.element_value}
        readings[row.optimizer, int(row.step)].append((layer, partial(dict, found)))
    return {key: pooled(each) for key, each in readings.items()}


def curves(
    reader: Reader, steps: Sequence[int], names: Sequence[str] | None = None
) -> dict[tuple[str, Measure], tuple[Array, Array]]:
    """By layer and measure: those of the steps at which it was taken, and a row for each."""
    rows: dict[tuple[str, Measure], dict[int, Array]] = defaultdict(dict)
    wanted = {} if names is None else {"name": names}
    for (_, step), found in read(reader, step=steps, **wanted).items():
        for key, values in found.items():
            if next(iter(rows[key].values()), values).shape == values.shape:
                rows[key][step] = values
    return {key: (np.array([*x]), np.array([*x.values()])) for key, x in rows.items()}


def attention(reader: Reader) -> pd.DataFrame:
    rows = [
        (step, layer, head, *numbers, optimizer)
        for (optimizer, step), found in read(reader).items()
        for (layer, measure), logits in found.items()
        if measure == "max_logit"
        for head, numbers in enumerate(zip(logits, found[layer, "entropy"], strict=True))
    ]
    return pd.DataFrame(rows, columns=["step", "name", "head", "max_logit", "entropy", "optimizer"])


def experts(reader: Reader) -> pd.DataFrame:
    rows = [
        (step, layer, expert, int(tokens), tokens / load.sum(), optimizer)
        for (optimizer, step), found in read(reader).items()
        for (layer, measure), load in found.items()
        if measure == "load"
        for expert, tokens in enumerate(load)
    ]
    return pd.DataFrame(rows, columns=["step", "name", "expert", "tokens", "load", "optimizer"])
