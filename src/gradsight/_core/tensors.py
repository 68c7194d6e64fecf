"""A named tensor of a training step, as an adapter hands it over."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, SupportsFloat, get_args

import numpy as np
from numpy.typing import NDArray

from .errors import GradsightError, listing

Array = NDArray[Any]
Kind = Literal[
    "weight", "weight_grad", "update", "activation", "activation_grad", "state", "state_grad"
]
KINDS: tuple[Kind, ...] = get_args(Kind)
WEIGHT_KINDS: tuple[Kind, ...] = ("weight", "weight_grad", "update")
STATE_KINDS: tuple[Kind, ...] = ("state", "state_grad")

INPUT, OUTPUT, TARGET = ":input", ":output", ":target"

_WIDE = frozenset(map(np.dtype, (np.float32, np.float64)))


def require_kind(kind: str) -> None:
    if kind not in KINDS:
        raise GradsightError(f"{kind!r} is not a kind. Use one of {listing(KINDS, len(KINDS))}.")


def is_data(name: str, kind: str) -> bool:
    """Whether the tensor is a model's input or a loss's target."""
    return kind == "activation" and (INPUT in name or name.startswith(TARGET))


@dataclass(frozen=True, slots=True)
class Sparse:
    """A tensor that is zero except at some positions of its leading axes."""

    positions: Array  # (n, leading axes), no two alike
    values: Array  # (n, *the other axes)
    shape: tuple[int, ...]

    @classmethod
    def summed(cls, positions: Array, values: Array, shape: tuple[int, ...]) -> "Sparse":
        """From entries that may repeat a position, as an embedding's gradient does."""
        leading = shape[: positions.shape[1]]
        flat = np.ravel_multi_index(tuple(positions.T), leading)
        distinct, slots = np.unique(flat, return_inverse=True)
        totals: Array = np.zeros((len(distinct), *values.shape[1:]), _widest(values))
        with np.errstate(invalid="ignore", over="ignore"):
            np.add.at(totals, slots, values.astype(totals.dtype))
        return cls(np.stack(np.unravel_index(distinct, leading), axis=1), totals, shape)


@dataclass(slots=True)
class Change:
    """`after - before`, left undone so that statistics can read both in one pass."""

    before: Array
    after: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.before.shape


# A device reduces a tensor to tallies of shape (any number of parts, neurons, these fields), in
# float64. The last four cover the finite elements, and mean nothing where there is none.
FINITE, ZEROS, NANS, MIN, MAX, MEAN, STD = TALLIES = range(7)


class Reduction(NamedTuple):
    tallies: Array
    sample: Array  # the elements that a histogram is made from


class OnDevice(ABC):
    """Values on an accelerator.

    A method that returns a function starts the work and does not wait for it. The function gives
    the result, whatever has become of the values since. The first one to be called fetches all.
    """

    shape: tuple[int, ...]
    shares_launches = False  # so that to reduce a small one costs less than to copy it

    @abstractmethod
    def reduce(self, axis: int | None) -> Callable[[], Reduction]:
        """With a neuron for each position on the axis, or with one. There must be an element."""

    @abstractmethod
    def pick(self, places: Array) -> Callable[[], Array]:
        """The elements at these places in the flattened tensor, as float64."""

    @abstractmethod
    def copy(self) -> Callable[[], Array | Sparse]: ...

    @abstractmethod
    def rows(self, mask: Array) -> "OnDevice":
        """`values[mask]`, for a mask of the leading axes."""

    def padded(self, mask: Array) -> "OnDevice":
        """With zeros outside a mask of the leading axes. Only recurrent states need it."""
        raise NotImplementedError

    def since(self, before: Any) -> "OnDevice":
        """The change of a weight, from earlier values of the same class."""
        raise NotImplementedError

    @abstractmethod
    def split(self, count: int, axis: int) -> Sequence["OnDevice"]: ...

    def stored(self) -> "OnDevice":
        """The elements in any order and shape, less some that are known to be zero."""
        return self


Values = Array | Sparse | Change | OnDevice


def _widest(array: Array) -> type:
    return np.complex128 if array.dtype.kind == "c" else np.float64


def widened(array: Array) -> Array:
    """The same numbers as float32 or float64, whichever holds them."""
    if array.dtype in _WIDE:
        return array
    return array.astype(np.float32 if array.dtype.itemsize <= 2 else np.float64)


def is_complex(values: Values) -> bool:
    kind = type(values)
    held: Any = values
    array = held.before if kind is Change else held.values if kind is Sparse else held
    return type(array) is np.ndarray and array.dtype.kind == "c"


def as_real(values: Values) -> Values:
    """Complex numbers get a last axis for their two parts."""
    if not is_complex(values):
        return values

    def paired(array: Any) -> Array:
        return np.stack([array.real, array.imag], axis=-1)

    if isinstance(values, Change):
        return Change(paired(values.before), paired(values.after))
    if isinstance(values, Sparse):
        return Sparse(values.positions, paired(values.values), (*values.shape, 2))
    return paired(values)


def dense(values: Values) -> Array:
    """The values as one float array, which may share the framework's memory."""
    if isinstance(values, OnDevice):
        values = values.copy()()
    if isinstance(values, Change):
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(widened(values.after) - widened(values.before))
    if isinstance(values, Sparse):
        whole = np.zeros(values.shape)
        whole[tuple(values.positions.T)] = values.values
        return whole
    return widened(values)


def change_since(before: Any, latest: Any) -> Values:
    """`latest` is a weight's values, or a change that ended at them."""
    if isinstance(latest, OnDevice):
        return latest.since(before)
    return Change(before, latest.after if isinstance(latest, Change) else latest)


def total(first: Values, second: Values) -> Values:
    """The sum of two gradients of one weight, sparse if both are."""
    if isinstance(first, Sparse) and isinstance(second, Sparse):
        positions = np.concatenate([first.positions, second.positions])
        return Sparse.summed(positions, np.concatenate([first.values, second.values]), first.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.add(dense(first), dense(second), dtype=np.float64))


def divided(values: Values, divisor: float) -> Values:
    if divisor == 1:
        return values
    if isinstance(values, Sparse):
        return Sparse(values.positions, values.values / divisor, values.shape)
    return np.asarray(np.divide(dense(values), divisor, dtype=np.float64))


@dataclass(slots=True)
class Tensor:
    """Values under the name that the user knows.

    They may be a view of the framework's memory, valid only while they are being added to a draft.
    """

    name: str
    kind: Kind
    values: Values
    feature_axis: int = -1
    # The loss scale that is still in the values. To read it may be to wait for a device.
    scale: SupportsFloat = 1.0
    # A state is (batch, time, ...) in input order. This is (batch, time), and False where padded.
    mask: Array | None = None
    is_gate: bool = False

    def whole(self) -> Array:
        """A copy of the true values, with zeros where a state is padded."""
        whole = np.array(dense(divided(self.values, float(self.scale))))
        if self.mask is not None:
            whole[~self.mask] = 0
        return whole


def split(values: Values, count: int, axis: int) -> Sequence[Values]:
    """Equal parts along an axis, such as a recurrent weight's gates."""
    if isinstance(values, OnDevice):
        return values.split(count, axis)
    return np.split(dense(values), count, axis)


def joined_batches(first: Array, second: Array) -> Array:
    """Two micro-batches as one batch, or as one flat array if their other axes differ."""
    if first.ndim and first.shape[1:] == second.shape[1:] and second.ndim:
        return np.concatenate([first, second])
    return np.concatenate([first.ravel(), second.ravel()])
