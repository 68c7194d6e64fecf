"""Tells a spike from the ordinary noise of training."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median

_WARM_UP = 30  # steps before anything is a spike
_LEVEL_STEPS, _NOISE_STEPS = 16, 512  # that make the level, and the noise around it
_LONGEST_SPIKE = 16  # steps, after which the series is taken to have a new level
_FARTHEST = 30  # times the recent peak. That is a spike, however noisy the series
_FACTORS = {"loss": 2.5, "grad_norm": 10.0}


class Alarms:
    """Watches one optimizer's loss and gradient norm, and reports each spike once."""

    def __init__(self) -> None:
        self._alarms = {name: _Alarm(factor) for name, factor in _FACTORS.items()}
        self._is_spiking = False

    def leaps(self, scalars: Mapping[str, float]) -> dict[str, float]:
        """Take in a step. If a spike begins there, returns the level that each scalar left."""
        levels = {name: self._alarms[name].leapt_from(value) for name, value in scalars.items()}
        leaps = {name: level for name, level in levels.items() if level is not None}
        was_spiking, self._is_spiking = self._is_spiking, bool(leaps)
        return {} if was_spiking else leaps


class _Alarm:
    """For one series. A spike is `factor` times its level or more, and far more if it is noisy.

    One that has strayed r times above its level must leap r^1.5 times further. One that is not
    always positive, as a critic's loss is not, is judged by the width of its range.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._values: deque[float] = deque(maxlen=_NOISE_STEPS)
        self._ratios: deque[float] = deque(maxlen=_NOISE_STEPS)  # each to the level before it
        self._level = self._first_level = 0.0
        self._steps_out = 0  # in a row

    def leapt_from(self, value: float) -> float | None:
        """Take in a finite value. If it is a spike, returns the level that it left."""
        if len(self._values) >= _WARM_UP and self._is_far_out(value):
            self._steps_out += 1
            if self._steps_out <= _LONGEST_SPIKE:
                return median(list(self._values)[-_LEVEL_STEPS:])
            self._values.clear()
            self._ratios.clear()
        self._steps_out = 0
        self._take_in(value)
        return None

    def _take_in(self, value: float) -> None:
        self._values.append(value)
        if value > 0 and self._level > 0:
            self._ratios.append(value / self._level)
            self._level *= (value / self._level) ** (1 / min(len(self._values), _LEVEL_STEPS))
        elif value > 0:
            self._level = value
        if len(self._values) == _LEVEL_STEPS:
            self._first_level = median(self._values)

    def _is_far_out(self, value: float) -> bool:
        if 0 < value < self._factor * self._level:
            return False
        low, high = min(self._values), max(self._values)
        if low < 0:
            return value > high + 4 * self._factor * (high - low) > high
        noise = max(max(self._ratios, default=math.inf), 1)
        bound = min(self._factor * self._level * min(noise, 1e9) ** 1.5, _FARTHEST * high)
        # A model that has all but converged still meets a hard example now and then.
        floor = self._first_level * min(noise - 0.9, self._factor / 2)
        return high > 0 and value > max(bound, floor)
