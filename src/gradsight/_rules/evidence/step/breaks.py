"""Why a tensor gets no gradient."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gradsight._core.errors import listing
from gradsight._core.findings import Finding
from gradsight._core.ops import Op, OpGraph
from gradsight._core.walk import reachable
from .routes import in_order, mention, onward, original, receivers, users

_STRAIGHT_THROUGH = (
    "Use a smooth stand-in, such as softmax for argmax or sigmoid for a threshold, or pass the "
    "gradient straight through: soft + stop_gradient(hard - soft)."
)
_USE_IT = "Use it in the loss, or leave it out of the variables to train."
_NO_NUMPY = "Keep it a tensor all the way to the loss, with the framework's ops for NumPy's."
_INSIDE_THE_TAPE = "Do all the work from the variable to the loss inside the gradient tape."


@dataclass(frozen=True)
class Break:
    """Where the way to the loss ends. It is equal for all the tensors behind it."""

    cause: str
    fix: str
    source: str | None = None
    stop: Op | None = field(default=None, compare=False)  # a stop that may be there on purpose


UNUSED = Break("the loss never uses it.", _USE_IT)


def why_no_gradient(ops: OpGraph, tensor: str, *, in_function: bool = False) -> Finding | None:
    """The break on the way from the tensor to the loss, or None. It needs no values.

    `in_function` says that the ops are those of one call, so that earlier work is not among them.
    """
    if tensor in receivers(ops, ops.losses):
        return None
    found = find_break(ops, tensor, ops.losses)
    if found is UNUSED and in_function:
        found = _done_before(ops) or found
    message = f"{tensor!r} gets no gradient: {found.cause}"
    source = found.source or ops.producers[tensor].source
    return Finding("no-gradient", "error", tensor, message, found.fix, source=source)


def why_refused(ops: OpGraph | None, weight: str) -> Finding:
    """For a step in which no weight has a gradient. `weight` is one of them."""
    opening = "No weight has a gradient, so the optimizer refuses the step."
    is_traced = ops is not None and ops.losses and weight in ops.producers
    if ops and is_traced and (found := why_no_gradient(ops, weight, in_function=True)):
        return replace(found, message=f"{opening} {found.message}")
    fix = f"{_INSIDE_THE_TAPE} `gradsight check` on the script names the op that is at fault."
    return Finding("no-gradient", "error", weight, opening, fix)


def find_break(ops: OpGraph, tensor: str, losses: Sequence[str]) -> Break:
    """For a tensor that is known to get no gradient from these losses."""
    spec, needed = ops.specs[tensor], set(ops.upstream(losses))
    if "int" in spec.dtype or spec.dtype in ("bool", "string"):
        return Break(
            f"it holds {spec.dtype} values, and only floats have gradients.",
            "Make it a float from the start, as with 1.0 for 1. For token ids, ask for the "
            "gradient of their embeddings.",
        )
    if tensor in needed:
        return _cut(ops, tensor, needed, losses)
    return _picked_apart(ops, tensor, needed) or _dead_end(ops, tensor, needed)


def _cut(ops: OpGraph, tensor: str, needed: set[str], losses: Sequence[str]) -> Break:
    """The loss depends on the tensor's value, so some op on each route drops the gradient."""
    blockers: list[Op] = []

    def results(name: str) -> Iterator[str]:
        for op in ops.consumers[name]:
            outputs = [output for output in op.outputs if output in needed]
            if not outputs or op.role == "shape":
                continue
            if any(ops.passes(op, i) for i, each in enumerate(op.inputs) if each == name):
                yield from outputs
            else:
                blockers.append(op)

    reachable([tensor], results)
    # A mask or a maximum is often cut off on purpose, and ahead of the cut that matters.
    blockers = in_order(ops, blockers)
    arrived = receivers(ops, losses)
    op = ([op for op in blockers if not arrived.isdisjoint(op.outputs)] or blockers)[-1]
    if not op.is_taped and op.role == "copy":  # stop_gradient reads a variable with the tape off
        readers = ops.consumers[op.outputs[0]]
        op = readers[0] if readers and all(each.role == "stop" for each in readers) else op
    if not ops.traits.needs_tape and (found := _untracked(ops, tensor, op)):
        return found
    weight = ops.weights.get(tensor)
    if not op.is_taped and weight and not getattr(weight.variable, "trainable", True):
        cause = "it is not trainable, so the tape does not watch it."
        return Break(cause, "Make it trainable, or pass it to tape.watch.", op.source)
    if not op.is_taped and op.role != "stop":
        after = ops.downstream([tensor]) & needed
        untaped = (ops.producers[name] for name in after if not ops.producers[name].is_taped)
        op = in_order(ops, untaped)[-1]
        cause = f"{mention(op)} ran outside the tape, or while recording was off."
        return Break(cause, _INSIDE_THE_TAPE, op.source)
    return _swapped(ops, op) or _blocked_by(ops, op)


def _untracked(ops: OpGraph, tensor: str, blocker: Op) -> Break | None:
    if not ops.producers[tensor].attributes.get("requires_grad", True):
        fix = "Call requires_grad_() on it before the forward pass."
        return Break("its requires_grad is False.", fix, blocker.source)
    if not blocker.is_taped:
        cause = f"{mention(blocker)} ran under no_grad or inference_mode."
        return Break(cause, "Do all the work from it to the loss with autograd on.", blocker.source)
    return None


def _blocked_by(ops: OpGraph, op: Op) -> Break:
    way, dtype = f"the way to the loss leads through {mention(op)}", ops.specs[op.outputs[0]].dtype
    if op.role == "stop":
        fix = ops.traits.wording.remove_stop
        return Break(f"{way}, which stops gradients.", fix, op.source, stop=op)
    if op.role == "copy":
        cause = f"{way}, a cast to {dtype}, and integers and booleans carry no gradient."
        return Break(cause, f"Keep the values as floats. {_STRAIGHT_THROUGH}", op.source)
    if op.role == "step":
        kind = "a comparison, which" if dtype == "bool" else "which"
        cause = f"{way}, {kind} is constant in pieces and so has no gradient."
        return Break(cause, _STRAIGHT_THROUGH, op.source)
    return Break(
        f"{way}, which has no gradient for this input.",
        "Write that part with differentiable ops, not with NumPy or Python code, or give it a "
        "custom gradient.",
        op.source,
    )


def _swapped(ops: OpGraph, blocker: Op) -> Break | None:
    """The prediction stands in the labels' place, and no weight in the logits'."""
    labels = onward(ops, blocker.outputs[0], ("copy",))
    for op in users(ops, blocker.outputs[0]):
        is_loss = op.role in ("softmax_loss", "sparse_softmax_loss") and op.inputs[1] in labels
        if is_loss and ops.weights.keys().isdisjoint(ops.upstream(op.inputs[:1])):
            return Break(
                f"labels and logits are swapped in {mention(op)}. The model's output is given "
                f"as the labels, whose gradient {blocker.name!r} ({blocker.type}) drops.",
                "Pass the targets as the labels and the model's output as the logits, by keyword.",
                op.source,
            )
    return None


def _picked_apart(ops: OpGraph, tensor: str, needed: set[str]) -> Break | None:
    """The tensor is a part or a copy of something that the loss uses in its place."""
    whole = original(ops, tensor, ("copy", "lookup", "move"))
    if whole == tensor or whole not in needed:
        return None
    op = ops.producers[original(ops, tensor)]
    if op.role not in ("lookup", "move"):
        return Break(
            f"it is a copy of {whole!r}, and the loss uses the original.",
            f"Ask for the gradient of {whole!r}, or compute the loss from the copy.",
        )
    cure = ops.traits.wording.pick_rows
    return Break(
        f"it is a new tensor, gathered or sliced from {whole!r} by {mention(op)}. The loss was "
        f"built from {whole!r} itself, and does not depend on this copy of its rows.",
        f"{cure} To train only those rows, use gs.restrict(optimizer, (variable, indices)).",
        op.source,
    )


def _dead_end(ops: OpGraph, tensor: str, needed: set[str]) -> Break:
    """No op carries the tensor's value to the loss."""
    after = ops.downstream([tensor])
    if escaped := [name for name in ops.escapes if name in after]:
        frame = ops.escapes[escaped[0]]
        form = ops.traits.wording.escaped_form
        return Break(
            f"{escaped[0]!r} is read out as {form}{f' at {frame}' if frame else ''}, and "
            "no gradient comes back through NumPy.",
            _NO_NUMPY,
            str(frame) if frame else None,
        )
    takers = in_order(ops, (op for name in after for op in ops.consumers[name]))
    for op in takers:
        stores = op.role == "write" and not after.isdisjoint(op.inputs[1:])
        if stores and op.inputs[0] in needed:
            return Break(
                f"its value reaches the loss only by {mention(op)}, which assigns it to a "
                "variable, and no gradient passes an assignment.",
                "Compute the loss from the tensor itself, not from a variable that holds it.",
                op.source,
            )
    if not after.isdisjoint(ops.forward):  # by a penalty alone
        takers = [op for op in takers if set(op.outputs).isdisjoint(ops.forward)]
    if set(takers).intersection(users(ops, tensor)):
        results = (op for op in takers if op.role not in ("copy", "shape", "write"))
        last = [op for op in results if not op.is_backward][-1]
        cause = f"it goes into {mention(last)}, whose result the loss never uses."
        if _returns_as_constant(ops, last.outputs[0]):
            cause += " A new constant stands in its place, as after a trip through NumPy."
            return Break(cause, _NO_NUMPY, last.source)
        return Break(cause, _USE_IT, last.source)
    return UNUSED


def _returns_as_constant(ops: OpGraph, dead_end: str) -> bool:
    """NumPy can read a tensor unseen. What comes back is a constant, often of the same shape."""
    constants = (name for name in ops.forward if ops.producers[name].role == "constant")
    shape = ops.specs[dead_end].shape
    return any(
        name in ops.losses or (shape and name in ops.values and ops.specs[name].shape == shape)
        for name in constants
    )


def _done_before(ops: OpGraph) -> Break | None:
    """The loss may start from results that were computed before the function was called."""
    made = (ops.producers[name] for name in ops.forward if ops.specs[name].is_float)
    given = [op.outputs[0] for op in made if op.role == "input"]
    if not given or not ops.traits.needs_tape:
        return None
    readers = in_order(ops, (op for name in given for op in ops.consumers[name]))
    used = f"which {mention(readers[0])} uses" if readers else "which it returns"
    return Break(
        f"the loss never uses it inside the function. That starts from {listing(given)}, made "
        f"earlier, {used}. Work done before the function is called is outside the tape.",
        f"{_INSIDE_THE_TAPE} If none was done earlier: {_USE_IT[0].lower()}{_USE_IT[1:]}",
        readers[0].source if readers else None,
    )
