"""A step's scalars, from its gradient's norm as it was taken and as the optimizer was handed it."""

import math
from collections.abc import Mapping

from gradsight._capture.events import scalars_of_factor

_LEAST_LOSS_SCALE = 16


def _loss_scale(taken: float, handed: float) -> float:
    """optax has no loss scaling. A loop that does its own divides by a large power of 2."""
    if not (handed > 0 and _LEAST_LOSS_SCALE <= taken / handed < math.inf):
        return 1.0
    power = math.log2(taken / handed)
    return 2.0 ** round(power) if math.isclose(power, round(power), abs_tol=1e-5) else 1.0


def of_gradient(taken: float, handed: float, numbers: Mapping[str, float]) -> dict[str, float]:
    """`numbers` are the optimizer's, as in `optimizers.NUMBERS`. Empty for an update by hand."""
    scale = _loss_scale(taken, handed)
    if numbers.get("micro_batches", 0) > 1:
        taken = handed = numbers["accumulated"]
    elif scale > 1:
        taken = handed
    applied = min(handed, numbers.get("clip_norm", math.nan))
    scalars = {"grad_norm": taken}
    scalars |= scalars_of_factor(applied / taken if 0 < taken < math.inf else 1, 1)
    return scalars | ({"loss_scale": scale} if scale > 1 else {})


def of_rate(numbers: Mapping[str, float]) -> dict[str, float]:
    rate = numbers.get("learning_rate", math.nan)
    return {} if math.isnan(rate) else {"learning_rate": rate}
