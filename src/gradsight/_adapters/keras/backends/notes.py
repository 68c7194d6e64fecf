"""What one call of `train_step` did. On JAX these are made once, while the step is traced."""

from dataclasses import dataclass, field
from typing import Any

from gradsight._adapters.keras.backends import compat
from gradsight._core.tensors import Array


@dataclass(eq=False)
class Box:
    """Holds a tensor, or None. A traced step fills its boxes anew each time that it runs."""

    tensor: Any = None

    def array(self) -> Array:
        return compat.keras().ops.convert_to_numpy(self.tensor)


@dataclass(eq=False)
class Output:
    part: str  # "", or of several ":0" or ":key"
    value: Box
    gradient: Box
    feature_axis: int = -1
    logits: "Output | None" = None  # of a softmax or sigmoid
    read_as_probability: bool = False  # by a cross-entropy


@dataclass(eq=False)
class Call:
    """Of a layer, a tap (by its name) or a loss (`TARGET`), with the calls that it made."""

    subject: Any
    calls: list["Call"] = field(default_factory=list)
    inputs: list[Output] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    fed_by: list[Output] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Pass:
    """A forward and a backward pass. Gradients are keyed by the `id` of the weight's tensor."""

    loss: Box
    calls: list[Call]
    gradients: dict[int, Box]
    scaled: bool


@dataclass(eq=False)
class Weight:
    variable: Any
    before: Box
    after: Box
    gradient: Box
    scaled: bool


@dataclass(eq=False)
class Update:
    optimizer: Any
    variables: list[Any]
    scalars: dict[str, Box]
    passes: list[Pass]
    weights: list[Weight]  # none on a step that is not recorded
