"""Where a Keras 3 optimizer keeps its state. Like `compat`, it uses Keras's private names."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gradsight._capture.events import scalars_of_factor
from .compat import inner_optimizer

UPDATE, FINALIZE = "_backend_apply_gradients", "finalize_variable_values"

# Each element's update depends on that element alone. Adafactor, Lamb and Muon are not so.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax Ftrl Lion Nadam RMSprop ScheduleFreeAdamW SGD"
_FACTORS = {"_r": -1, "_c": -2}  # Adafactor's, with the axis that each is a mean over


def base_class(optimizer: Any, backend: str) -> type | None:
    """None unless it is a Keras 3 optimizer on this backend."""
    keras = sys.modules.get("keras")
    if keras and isinstance(optimizer, keras.Optimizer) and keras.backend.backend() == backend:
        return keras.Optimizer
    return None


def members(optimizer: Any) -> list[Any]:
    """The optimizers that do the updating for a wrapper, or itself."""
    inner = inner_optimizer(optimizer)
    return list(getattr(inner, "_inner_optimizers", [inner]))


def variables_of(optimizer: Any) -> list[Any]:
    return [variable for each in members(optimizer) for variable in each._trainable_variables]


def trains(optimizer: Any, variable: Any) -> bool:
    return optimizer._var_key(variable) in optimizer._trainable_variables_indices


def is_elementwise(optimizer: Any) -> bool:
    rule = next(cls for cls in type(optimizer).__mro__ if "update_step" in vars(cls))
    return rule.__module__.startswith("keras.") and rule.__name__ in _ELEMENTWISE.split()


def bare_divisors(optimizer: Any) -> list[str]:
    """State that divides the gradient with no epsilon. Adafactor's underflows on zero gradients."""
    return ["_v"] if isinstance(optimizer, sys.modules["keras"].optimizers.Adafactor) else []


def accumulated_gradient(optimizer: Any, variable: Any) -> Any | None:
    if not optimizer.gradient_accumulation_steps:
        return None
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def norm_scalars(
    optimizer: Any, squares: Iterable[float], handed: Iterable[float], loss_scale: float
) -> dict[str, float]:
    """The gradient's norm, and what clipping left of it.

    Each gradient's squared norm is in `squares` as its passes gave it, and in `handed` as the
    optimizer got it.
    """
    if limit := getattr(optimizer, "clipnorm", None):
        handed = (min(square, limit**2) for square in handed)
    norm, applied = math.sqrt(sum(squares)), math.sqrt(sum(handed))
    applied = min(applied, getattr(optimizer, "global_clipnorm", None) or applied)
    factor = applied / norm if math.inf > norm > 0 else 1.0
    return {"grad_norm": norm} | scalars_of_factor(factor, loss_scale)


def wait_with_counting(optimizer: Any) -> None:
    """In a graph, make the step counter wait for the control dependencies around this call."""
    inner_optimizer(optimizer)._iterations.assign_add(0)


def state_of(optimizer: Any, variable: Any) -> Iterator[tuple[Any, int | None]]:
    """The variable and its state, each with the axis that it lacks, if any."""
    for attribute, key in _places(optimizer, variable):
        for state in sys.modules["keras"].tree.flatten(vars(optimizer)[attribute][key]):
            if not hasattr(state, "assign"):
                continue
            if tuple(state.shape) == tuple(variable.shape):
                yield state, None
            elif attribute in _FACTORS and len(variable.shape) > 1:
                yield state, _FACTORS[attribute]


@contextmanager
def replacing_state(
    optimizer: Any, variable: Any, stand_in: Callable[[Any], Any], only: list[str] | None = None
) -> Iterator[None]:
    """Swap the variable's state for stand-ins, and the variable in the optimizer's own list."""
    attributes, originals = vars(optimizer), {}
    for attribute, key in _places(optimizer, variable):
        is_wanted = only is None or attribute in only
        if not (is_wanted and hasattr(attributes[attribute][key], "assign")):
            continue
        if attribute not in originals:
            held = originals[attribute] = attributes[attribute]
            attributes[attribute] = dict(held) if isinstance(held, dict) else list(held)
        attributes[attribute][key] = stand_in(attributes[attribute][key])
    try:
        yield
    finally:
        attributes.update(originals)


def _places(optimizer: Any, variable: Any) -> list[tuple[str, Any]]:
    """Each attribute and key under which the optimizer holds something for this variable.

    Keras has lists with an entry for each variable. A user's optimizer may have dictionaries too.
    """
    index, count = optimizer._get_variable_index(variable), len(optimizer._trainable_variables)
    keys = optimizer._var_key(variable), getattr(variable, "path", None), id(variable), index
    places = []
    for attribute, held in vars(optimizer).items():
        if isinstance(held, list | tuple) and len(held) == count and attribute != "_variables":
            places.append((attribute, index))
        elif isinstance(held, dict):
            places += [(attribute, key) for key in keys if key in held]
    return places
