"""Gives each version of each tensor a value of its own, though ops overwrite and share memory."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsight._capture.op_log import Node, Value
from gradsight._core.identity import IdentityMap
from gradsight._core.ops import Spec
from gradsight._core.tensors import Array
from ..tensors.values import as_numpy

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_PLAIN_VIEWS = ("view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "slice")
_WORTH_SHARING = 2**16  # bytes


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    @property
    def end(self) -> int:
        spans = ((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(spans) + 1 if math.prod(self.shape) else self.offset

    def overlaps(self, other: "Layout") -> bool:
        if self.end <= other.offset or other.end <= self.offset:
            return False
        memory = np.empty(max(self.end, other.end), np.uint8)  # never touched
        a, b = (np.ndarray(x.shape, np.uint8, memory, x.offset, x.strides) for x in (self, other))
        return bool(np.shares_memory(a, b))


class Origin(NamedTuple):
    """What a `Value` keeps of its tensor, to make one like it."""

    device: Any = "cpu"
    is_contiguous: bool = True


@dataclass(eq=False)
class _Binding:
    value: Value | None  # None once an op that was not logged has changed the tensor
    layout: Layout | None = None
    memory: "_Memory | None" = None
    writes: list[tuple[Layout, Value]] = field(default_factory=list)  # since, through other views


@dataclass(eq=False)
class _Memory:
    views: "weakref.WeakSet[_Binding]" = field(default_factory=weakref.WeakSet)
    owners: IdentityMap[None] = field(default_factory=IdentityMap)


class Values:
    """`note` is given the ops that are implied: a tensor changed through a view of it."""

    def __init__(self, offer: Callable[[Array], Any], note: Callable[[Node], None]) -> None:
        self._offer, self._note = offer, note
        self._bindings: IdentityMap[_Binding] = IdentityMap()
        self._firsts: IdentityMap[Value] = IdentityMap()
        self._memories: IdentityMap[_Memory] = IdentityMap()

    def known(self, tensor: Any) -> Value | None:
        binding = self._bindings.get(tensor)
        return binding.value if binding and binding.memory is self._memory(tensor) else None

    def first(self, tensor: Any) -> Value | None:
        """What the tensor held when the step first read it, before any op changed it."""
        return self._firsts.get(tensor)

    def of(self, tensor: Any) -> Value:
        """What the tensor holds now."""
        if (old := self.known(tensor)) is None:
            self._firsts[tensor] = self.bind(tensor, self.copy(tensor))
            return self._firsts[tensor]
        layout, writes = self._bindings[tensor].layout, self._bindings[tensor].writes
        if not (layout and writes):
            return old
        if writes[-1][0] == layout:
            return self.bind(tensor, writes[-1][1])
        layouts, parts = zip((layout, old), *writes, strict=True)
        new = self.bind(tensor, self.copy(tensor))
        self._note(Node("overwritten", "move", list(parts), read_back(layouts, layout), {}, [new]))
        return new

    def copy(self, tensor: Any, is_blank: bool = False) -> Value:
        """`is_blank` is for memory that nothing has been written to yet."""
        array = as_array(tensor)
        return self._value(tensor, np.zeros_like(array) if is_blank else array.copy())

    def view(self, node: Node, tensor: Any) -> Value | None:
        """A value for a view op's large result that shares the input value's memory, or None."""
        whole = node.inputs[0].array if len(node.inputs) == 1 else None
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if whole is None or whole.nbytes < _WORTH_SHARING or not (node.run and is_plain):
            return None
        if node.type not in _PLAIN_VIEWS or "dtype" in node.attributes:
            return None
        part = node.run(torch.from_numpy(whole))[0].numpy()
        owner = whole if whole.base is None else whole.base
        if not (owner.flags.c_contiguous and np.may_share_memory(part, owner)):
            return None
        offset = part.ctypes.data - owner.ctypes.data
        return self._value(tensor, np.ndarray(part.shape, part.dtype, owner, offset, part.strides))

    def _value(self, tensor: Any, array: Array) -> Value:
        spec = Spec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        is_contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
        return Value.offered(spec, array, self._offer, Origin(tensor.device, is_contiguous))

    def bind(self, tensor: Any, value: Value) -> Value:
        memory = self._memory(tensor)
        layout = Layout.of(tensor) if memory else None
        binding = self._bindings[tensor] = _Binding(value, layout, memory)
        if memory:
            memory.views.add(binding)
        return value

    def own(self, tensor: Any, value: Value) -> None:
        value.owner = tensor
        if memory := self._memory(tensor):
            memory.owners[tensor] = None

    def owners(self, tensor: Any) -> list[Any]:
        """The parameters that a write to this tensor changes."""
        memory = self._memory(tensor)
        return list(memory.owners) if memory else []

    def write(self, tensor: Any, value: Value | None) -> None:
        """Tell the tensor's other views. Without a value, they are all read afresh."""
        memory, own = self._memory(tensor), self._bindings.pop(tensor, None)
        for view in list((memory or _Memory()).views):
            if value is None:
                view.value = None
            elif view is not own and view.layout and view.layout.overlaps(Layout.of(tensor)):
                view.writes = [each for each in view.writes if each[0] != Layout.of(tensor)]
                view.writes.append((Layout.of(tensor), value))
        if value:
            self.bind(tensor, value)

    def forget_inputs(self) -> None:
        """Have inputs read afresh. NumPy may fill a batch's memory again, and no op shows that."""
        self._firsts.clear()
        for tensor in self._bindings:
            value = self._bindings[tensor].value
            if value is None or _is_input(value):
                del self._bindings[tensor]

    def _memory(self, tensor: Any) -> _Memory | None:
        if tensor.layout != torch.strided:
            return None
        if (storage := tensor.untyped_storage()) not in self._memories:
            self._memories[storage] = _Memory()
        return self._memories[storage]


def _is_input(value: Value) -> bool:
    return value.node is None and value.owner is None and not value.is_literal


def as_array(tensor: Any) -> Array:
    """The tensor as a dense array on the host, which may share its memory."""
    plain = tensor.detach()
    plain = plain if plain.layout == torch.strided else plain.to_dense()
    if plain.is_floating_point() and plain.dtype not in _NUMPY_FLOATS:
        plain = plain.float()
    return as_numpy(plain.cpu())


def read_back(layouts: Sequence[Layout], wanted: Layout) -> Callable[..., list[Any]]:
    """A function that writes tensors into one storage, in turn, and reads a view of it."""

    def run(*tensors: Any) -> list[Any]:
        memory = tensors[0].new_zeros(max(each.end for each in (*layouts, wanted)))
        places = torch.arange(len(memory), device=memory.device)
        for layout, tensor in zip(layouts, tensors, strict=True):
            memory[places.as_strided(*layout)] = tensor
        return [memory.as_strided(*wanted)]

    return run
