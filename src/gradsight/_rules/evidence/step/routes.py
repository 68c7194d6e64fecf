"""The routes that a gradient can take through a step's ops."""

from collections.abc import Container, Iterable, Iterator

from gradsight._core.ops import Op, OpGraph
from gradsight._core.walk import reachable


def receivers(ops: OpGraph, losses: Iterable[str]) -> set[str]:
    """The tensors that a gradient of these losses arrives at, be it zero."""

    def sources(tensor: str) -> Iterator[str]:
        op = ops.producers[tensor]
        return (name for position, name in enumerate(op.inputs) if ops.passes(op, position))

    return set(reachable(losses, sources))


def onward(ops: OpGraph, tensor: str, roles: Container[str]) -> list[str]:
    """The tensor, and all that forward ops of these roles alone make of it."""

    def results(name: str) -> Iterator[str]:
        users = (op for op in ops.consumers[name] if op.role in roles and not op.is_backward)
        return (output for op in users for output in op.outputs)

    return reachable([tensor], results)


def users(ops: OpGraph, tensor: str, through: Container[str] = ("copy",)) -> list[Op]:
    """The forward ops that compute with the tensor, or with a mere copy of it."""
    readers = (op for name in onward(ops, tensor, through) for op in ops.consumers[name])
    return [
        op
        for op in dict.fromkeys(readers)
        if op.role not in through and op.role not in ("shape", "write") and not op.is_backward
    ]


def original(ops: OpGraph, tensor: str, through: Container[str] = ("copy",)) -> str:
    """What the tensor is a copy of."""

    def source(name: str) -> Iterable[str]:
        op = ops.producers[name]
        return op.inputs[:1] if op.role in through else ()

    return reachable([tensor], source)[0]


def in_order(ops: OpGraph, chosen: Iterable[Op]) -> list[Op]:
    """As they ran."""
    wanted = set(chosen)
    return [op for op in ops.ops.values() if op in wanted]


def custom_gradient_after(ops: OpGraph, name: str) -> Op | None:
    made = (ops.producers[each] for each in ops.downstream([name]).intersection(ops.forward))
    return next(iter(in_order(ops, (op for op in made if op.role == "custom"))), None)


def mention(op: Op) -> str:
    return f"{op.name!r} ({op.type})" + (f" at {op.source}" if op.source else "")
