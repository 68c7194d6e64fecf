"""What a run's scalars say of an incident: what led to it, and what came of it."""

import numpy as np
import pyarrow.compute as pc

from gradsight._core.errors import counted
from gradsight._core.incident import Incident
from gradsight._core.tensors import Array
from .reader import Reader
from .rows import SCALAR

_NAMES = ["loss", "grad_norm", "learning_rate", "dropped_batches"]
_BEFORE, _AFTER = 1000, 50  # steps that are looked at
_GROWN = 20  # times its earlier level
_SOON = 2  # steps. A loss that is back by then was its batch's doing


class Course:
    def __init__(self, reader: Reader) -> None:
        rows = reader.read(["value"], kind=[SCALAR], name=_NAMES).sort_by("step")
        parts = {name: rows.filter(pc.field("name") == name) for name in _NAMES}
        self._series = {x: (y["step"].to_numpy(), y["value"].to_numpy()) for x, y in parts.items()}

    def story(self, incident: Incident, is_dropped: bool) -> list[str]:
        """Sentences on what led to the incident, and on whether the loss recovered."""
        is_from_batch = incident.finding.name in (":input", ":target")
        told = [] if is_from_batch else [self._lead_up(incident.step)]
        if is_dropped:
            total = max(int(self._series["dropped_batches"][1].sum()), 1)
            told.append(f"The loop dropped this batch without a step, and {total} in all.")
        elif incident.cause == "spike":
            told.append(self._recovery(incident))
        return list(filter(None, told))

    def _between(self, name: str, first: int, end: int) -> tuple[Array, Array]:
        steps, values = self._series[name]
        chosen = (steps >= first) & (steps < end) & np.isfinite(values)
        return steps[chosen], values[chosen]

    def _lead_up(self, step: int) -> str | None:
        steps, rates = self._between("learning_rate", step - 20, step)
        if len(leaps := np.flatnonzero((rates[1:] >= 10 * rates[:-1]) & (rates[:-1] > 0))):
            old, new = rates[leaps[0] :][:2]
            return (
                f"A huge update led there: the rate went from {old:.3g} to {new:.3g} at step "
                f"{steps[leaps[0] + 1]}."
            )
        for name, word in (("grad_norm", "the gradient's norm"), ("loss", "the loss")):
            steps, values = self._between(name, step - _BEFORE, step)
            if (since := _growing_since(values)) is not None:
                change = f"from {values[since - 1]:.3g} to {values[since:].max():.3g}"
                if step - steps[since] <= _SOON + 1:
                    return f"A huge update led there: at step {steps[since]}, {word} went {change}."
                return f"Growth led there: since step {steps[since]}, {word} has gone {change}."
        return None

    def _recovery(self, incident: Incident) -> str:
        before = self._between("loss", incident.step - 32, incident.step)[1]
        steps, after = self._between("loss", incident.step + 1, incident.step + 1 + _AFTER)
        if not len(before) or incident.step >= self._series["loss"][0].max():
            return "The run has no later step to show whether the loss came back."
        ceiling = before.max() + 0.25 * abs(before.max())
        if not len(back := steps[after <= ceiling]):
            count = min(int(self._series["loss"][0].max()) - incident.step, _AFTER)
            return f"The loss did not come back in the next {counted(count, 'step')}."
        taken = int(back[0]) - incident.step
        recovered = f"The loss came back after {counted(taken, 'step')}"
        if incident.examples:
            return f"{recovered}."
        blamed = "that batch did it" if taken <= _SOON else "the model itself was thrown off"
        return f"{recovered}, so {blamed}."


def _growing_since(values: Array) -> int | None:
    """The place at which the series left its earlier range for good, if it has grown far."""
    if len(values) < 2 or values.min() <= 0:
        return None
    # The least that it has been from each place on, against its level up to that place.
    floor = np.minimum.accumulate(values[::-1])[::-1]
    for place in np.flatnonzero(floor[1:] > values[:-1]) + 1:
        earlier = values[max(place - 32, 0) : place]
        if floor[place] > np.quantile(earlier, 0.9) and values[-1] > _GROWN * earlier.max():
            return int(place)
    return None
