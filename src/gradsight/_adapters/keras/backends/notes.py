"""What one call of `train_step` did. On JAX these are made once, while the step is traced."""

from dataclasses import dataclass
from typing import Any

from gradsight._core.tensors import Array

from ..calls import WiredCall
from . import compat


@dataclass(eq=False)
class Box:
    """A slot for a tensor. A traced step fills its boxes anew each time that it runs."""

    tensor: Any = None

    def array(self) -> Array:
        return compat.keras().ops.convert_to_numpy(self.tensor)


def read(box: Box | None) -> Array | None:
    return None if box is None or box.tensor is None else box.array()


@dataclass(eq=False)
class PassNote:
    """A forward and a backward pass. Gradients are keyed by the `id` of the weight's tensor."""

    loss: Box
    calls: list[WiredCall] | None  # None if layers were not followed
    gradients: dict[int, Box]
    is_scaled: bool


@dataclass(eq=False)
class WeightNote:
    variable: Any
    before: Box
    after: Box
    gradient: Box
    is_scaled: bool


@dataclass(eq=False)
class UpdateNote:
    optimizer: Any
    variables: list[Any]
    scalars: dict[str, Box]
    passes: list[PassNote]
    weights: list[WeightNote]  # none on a step that is not recorded
