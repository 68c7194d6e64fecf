"""The numbers in Keras's logs that are worth recording."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def metrics_in(logs: Any) -> dict[str, Any]:
    """Keras's own `loss` is a running mean, and the run already has each step's, and the rate."""
    return {
        name: value
        for name, value in (logs.items() if isinstance(logs, Mapping) else ())
        if name not in ("loss", "learning_rate")
        and not isinstance(value, dict | str)
        and np.ndim(value) == 0
    }
