"""`gs.restrict`."""

import warnings
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from gradsight._adapters import registry
from gradsight._core.adapter import Restricts
from gradsight._core.errors import GradsightError, GradsightWarning


def restrict(optimizer: Any, *parts: tuple[Any, Any]) -> AbstractContextManager[None]:
    """In the block, update each of these variables only at its index. Others train as usual.

    In a graph or a `tf.function`, the block goes around the code that builds the update. JAX is
    refused: use `optax.partition` there.

    Args:
        optimizer: The optimizer, which keeps its own state. For `fit`, the compiled model.
        parts: Pairs of a variable and an index: anything that NumPy takes, a tensor or a
            placeholder, or "touched" for the rows that the step's gradient reaches.

    >>> before = model[0].weight.clone()
    >>> with gs.restrict(optimizer, (model[0].weight, [1, 3])):
    ...     train_step(x, y)
    >>> (model[0].weight != before).any(dim=1).nonzero().flatten().tolist()
    [1, 3]
    """
    if not parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        raise GradsightError(
            "restrict takes an optimizer and then pairs of a variable and an index, as in "
            "restrict(optimizer, (V, rows), (W, np.s_[:, rows]))."
        )
    if len({id(variable) for variable, _ in parts}) < len(parts):
        raise GradsightError("A variable is named twice. Join its indices, or use one mask.")
    return _Restriction(optimizer, parts)


setattr(restrict, "autograph_info__", None)  # noqa: B010  # tracers need not rewrite our code


class _Restriction:
    def __init__(self, optimizer: Any, parts: tuple[tuple[Any, Any], ...]) -> None:
        self._optimizer, self._parts = optimizer, parts
        self._hooks = ExitStack()
        self._updates = 0

    def __enter__(self) -> None:
        self._updates = 0
        for adapter in registry.offering(Restricts):
            if hooks := adapter.restrict(self._optimizer, self._parts, self._count_update):
                return self._hooks.enter_context(hooks)
        raise registry.refusal(
            f"Cannot restrict a {type(self._optimizer).__name__}. Pass a torch optimizer, a "
            "Keras 3 optimizer or compiled model on TensorFlow, or a tf.compat.v1 optimizer while "
            "a graph is built."
        )

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._hooks.close()
        if error_type is None and not self._updates:
            warnings.warn(
                "gradsight: the restrict block saw no update, so it restricted nothing. In a graph "
                "or a tf.function, put it around the code that builds the update. For fit, pass "
                "the model in the optimizer's place.",
                GradsightWarning,
                stacklevel=2,
            )

    def _count_update(self) -> None:
        self._updates += 1
