"""Every use of Keras's private names."""

import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np


def flavours() -> list[ModuleType]:
    """Keras 3 and tf_keras, as far as the user has imported them."""
    modules = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return [module for module in modules if module and "layers" in vars(module)]


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def logits_of(output: Any) -> Any | None:
    """What a softmax or sigmoid was applied to. Cross-entropy reads this, and not the output."""
    return getattr(output, "_keras_logits", None)


def backend_variable(variable: Any) -> Any:
    """The backend's own variable inside a Keras 3 or an auto-casting one."""
    for inside in ("_value", "_variable"):
        # Asked for what it lacks, a tf.distribute variable reads itself, which may all-reduce.
        with suppress(AttributeError):
            if (inner := object.__getattribute__(variable, inside)) is not None:
                return inner
    return variable


def read_out(variable: Any) -> Any:
    """A variable's values as an array. NaN while `fit` on JAX holds them by itself."""
    return np.array(np.nan) if getattr(variable, "_value", True) is None else variable.numpy()


def is_in_learning_phase() -> bool:
    """Whether tf_keras's global switch is set, which stands in for `training=`."""
    legacy = (keras for keras in flavours() if keras.__name__ == "tf_keras")
    phases = (
        sys.modules[f"{x.__name__}.src.backend"].global_learning_phase_is_set() for x in legacy
    )
    return any(phases)


def moving_variance(layer: Any) -> Any | None:
    """None for a layer that has none, and during `fit` on JAX, where variables hold no values."""
    variable = getattr(layer, "moving_variance", None)
    return None if getattr(variable, "_value", variable) is None else read_out(variable)


def projections(attention: Any) -> tuple[Any, Any]:
    return attention._query_dense, attention._key_dense


MAKE_MASK = "_compute_attention_mask"  # of MultiHeadAttention


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer without its loss-scaling wrapper."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def batch_counter(optimizer: Any) -> Any:
    """The variable that counts micro-batches, where `iterations` counts updates."""
    inner = inner_optimizer(optimizer)
    counter = getattr(inner, "_iterations", None)
    return inner.iterations if counter is None else counter


def learning_rate(optimizer: Any) -> Any:
    """The rate that the next update will use."""
    inner = inner_optimizer(optimizer)
    rate: Any = getattr(inner, "_learning_rate", None)
    if rate is None:
        rate = getattr(inner, "learning_rate", None)
    if hasattr(rate, "get_config"):  # a schedule
        return rate(batch_counter(inner))
    return rate() if callable(rate) else rate


def built_on(optimizer: Any) -> list[Any]:
    """The variables that a Keras 3 optimizer holds state for."""
    return list(getattr(optimizer, "_trainable_variables", ()))


def takes_logits(loss: Any) -> bool | None:
    options = getattr(loss, "_fn_kwargs", {})
    return bool(options["from_logits"]) if "from_logits" in options else None


def scales_loss(optimizer: Any) -> bool:
    is_wrapper = inner_optimizer(optimizer) is not optimizer
    return is_wrapper or bool(getattr(optimizer, "loss_scale_factor", None))


def takes_scaled_gradients(optimizer: Any) -> bool:
    """Whether it divides out any loss scale itself, as in Keras 3. In tf_keras the user does."""
    return hasattr(optimizer, "scale_loss")


def weights_of(layer: Any) -> list[Any]:
    """A layer's own weights, frozen ones too. Unlike `weights`, it needs no built layer."""
    if hasattr(layer, "_trainable_variables"):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    modules = [m for m in layer._self_tracked_trackables if not hasattr(m, "_flatten_layers")]
    held = [weight for module in modules for weight in getattr(module, "variables", ())]
    return [*layer._trainable_weights, *layer._non_trainable_weights, *held]


def all_weights(model: Any) -> list[Any]:
    return [weight for layer in model._flatten_layers() for weight in weights_of(layer)]


def optimizer_name(optimizer: Any) -> str:
    inner = inner_optimizer(optimizer)
    return getattr(inner, "name", None) or getattr(inner, "_name", type(inner).__name__)


def shared_calls(model: Any) -> list[tuple[Any, list[int]]]:
    """A Functional model's shared layers. For each call as run, when it was written."""
    calls: dict[int, tuple[Any, list[int]]] = {}
    for _, nodes in sorted(getattr(model, "_nodes_by_depth", {}).items(), reverse=True):
        for node in nodes:
            layer = node.operation if hasattr(node, "operation") else node.layer
            calls.setdefault(id(layer), (layer, []))[1].append(layer._inbound_nodes.index(node))
    return [(layer, places) for layer, places in calls.values() if len(places) > 1]


def dropout_getters(keras: ModuleType) -> list[tuple[type, str]]:
    """The methods through which a recurrent cell gets the masks that it keeps for a sequence."""
    suffix = "" if keras.__name__ == "keras" else "_for_cell"
    names = [f"get_dropout_mask{suffix}", f"get_recurrent_dropout_mask{suffix}"]
    mixin = next(cls for cls in keras.layers.LSTMCell.__mro__ if names[0] in vars(cls))
    return [(mixin, name) for name in names]


def loop_inputs(layer: Any, given: dict[str, Any], batch_size: Any) -> tuple[Any, Any, Any]:
    """The sequences, first state and constants that the arguments of an RNN's `call` come to."""
    state = given.get("initial_state")
    if hasattr(layer, "_process_inputs"):  # tf_keras
        return layer._process_inputs(given["inputs"], state, given.get("constants"))
    if state is None and layer.stateful:
        state = layer.states
    elif state is None:
        state = layer.get_initial_state(batch_size(given["sequences"]))
    return given["sequences"], state if isinstance(state, list | tuple) else [state], None


def all_layers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers())


def draws_of_its_own(layer: Any) -> bool:
    """Whether a tf_keras layer keeps random state outside any variable."""
    return hasattr(layer, "_random_generator")


def counting_seeds() -> list[tuple[type, str]]:
    """The method by which a tf_keras layer moves its seed on, outside any variable."""
    backend = sys.modules.get("tf_keras.src.backend")
    return [(backend.RandomGenerator, "make_legacy_seed")] if backend else []


def is_part_of_optimizer(thing: Any) -> bool:
    """A wrapped optimizer, or what lists an optimizer's variables."""
    return hasattr(type(thing), "apply_gradients") or type(thing).__name__ == "Tracker"
