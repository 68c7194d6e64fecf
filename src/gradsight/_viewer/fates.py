"""What became of a layer over the whole run, which is the same at any zoom."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from gradsight._core.tensors import Array
from gradsight._store.layers import Members
from gradsight._store.reader import Reader
from . import series
from .points import EVERY_STEP, Answer
from .series import Rows, Series

DEAD_STEPS = 8  # a neuron is dead if it was silent in this many last records
_SILENCE = ["count", "neuron_zeros"]


class Fates:
    """Some layers' dead neurons, lost gradients and first NaN or Inf."""

    def __init__(self, reader: Reader, layers: Mapping[str, Members]) -> None:
        self._reader, self._layers = reader, layers
        wanted = dict.fromkeys(each for members in layers.values() for each in members.series)
        self._counts = series.read(reader, ["count", "zeros", "nans", "infs"], wanted, EVERY_STEP)
        self._deaths = self._find_deaths(self._suspects())

    def first_non_finite(self, tensor: Series) -> Answer | None:
        rows = self._counts.get(tensor)
        if not (rows and (broken := rows.where(rows["nans"] + rows["infs"] > 0))):
            return None
        return {key: int(broken[key][0]) for key in ("step", "nans", "infs")}

    def of_layer(self, name: str) -> Answer:
        """`died` has the first step of each dead neuron's silence."""
        deaths: dict[int, int] = {}
        for kind in ("activation", "activation_grad"):
            for neuron, step in self._deaths.get((name, kind), {}).items():
                deaths[neuron] = min(step, deaths.get(neuron, step))
        dead = sorted(deaths)
        return {
            "dead": dead,
            "died": [deaths[x] for x in dead],
            "no_gradient": self._no_gradient(name),
        }

    def _no_gradient(self, name: str) -> Answer | None:
        """`since` is the step from which all its gradients are 0, or None if it never had any."""
        own = (x for x in self._layers[name].series if x[1].endswith("_grad"))
        if not (gradients := list(filter(None, map(self._counts.get, own)))):
            return None if name.startswith(":") else {"since": None}
        onsets = []
        for rows in gradients:
            is_zero = rows["zeros"] == rows["count"]
            if not is_zero[-DEAD_STEPS:].all():
                return None
            onsets.append(rows["step"][np.flatnonzero(~is_zero).max(initial=-1) + 1])
        return {"since": int(max(onsets))}

    def _suspects(self) -> dict[Series, Array]:
        """Which neurons of each output were silent at the last steps."""
        last = {
            each: rows["step"][-DEAD_STEPS:]
            for each, rows in self._counts.items()
            if each[0] in self._layers and each[1].startswith("activation") and rows["zeros"][-1]
        }
        found = {}
        for each, rows in series.read(self._reader, _SILENCE, last, EVERY_STEP).items():
            if filled := rows.filled("neuron_zeros"):
                silent = _silence(filled, len(filled["neuron_zeros"][-1]))[1].all(axis=0)
                is_cut_off = each[1] == "activation_grad" and silent.all()  # by something later
                if silent.any() and not is_cut_off:
                    found[each] = np.asarray(silent)
        return found

    def _find_deaths(self, suspects: Mapping[Series, Array]) -> dict[Series, dict[int, int]]:
        """The step at which each dead neuron fell silent, by series.

        A wide layer has its neurons at few steps, so its last records may reach far back.
        """
        last_live = {
            each: np.full(silent.sum(), EVERY_STEP[0]) for each, silent in suspects.items()
        }
        seen: dict[Series, list[Array]] = defaultdict(list)
        for each, rows in series.pieces(
            self._reader, _SILENCE, dict.fromkeys(suspects), EVERY_STEP
        ):
            steps, is_silent = _silence(rows, len(suspects[each]))
            lives = np.where(is_silent[:, suspects[each]], EVERY_STEP[0], steps[:, None])
            last_live[each] = np.maximum(last_live[each], lives.max(0, initial=EVERY_STEP[0]))
            seen[each].append(steps)
        return {
            each: dict(_deaths(np.flatnonzero(suspects[each]), last_live[each], np.concatenate(x)))
            for each, x in seen.items()
        }


def _silence(rows: Rows, width: int) -> tuple[Array, Array]:
    """The steps that have so many neurons, and whether each was 0 for every example."""
    rows = rows.where(rows.lengths("neuron_zeros") == width)
    zeros = np.array(rows["neuron_zeros"].tolist()).reshape(len(rows), width)
    return rows["step"], zeros == (rows["count"] // width)[:, None]


def _deaths(neurons: Array, last_live: Array, steps: Array) -> Iterable[tuple[int, int]]:
    steps = np.unique(steps)
    places = steps.searchsorted(last_live, "right")
    is_dead = len(steps) - places >= min(DEAD_STEPS, len(steps))
    return zip(neurons[is_dead].tolist(), steps[places[is_dead]].tolist(), strict=True)
