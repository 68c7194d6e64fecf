"""Notes every aten op that runs, while an observer wants a step op by op."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from gradsight._capture.hook_set import HookSet
from gradsight._capture.op_log import Node, Value
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.guard import is_own_code
from gradsight._core.identity import IdentityMap
from gradsight._core.walk import reachable
from .. import compat
from ..record.running import backward_pass, this_thread
from . import aten
from .edges import Edges, EnginePass, is_made_from
from .versions import Values


class OpLog:
    """The nodes and the backward passes of one step, as a dispatch mode sees them."""

    def __init__(self, hooks: HookSet[Any], is_dry_run: bool = False) -> None:
        self.nodes: list[Node] = []  # from the first op that autograd tracks
        self.passes: list[EnginePass] = []
        self.applied: IdentityMap[Value | None] = IdentityMap()  # `.grad`, as each weight moved
        self.arguments: dict[str, Any] = {}
        self.traced: Any = None  # a tensor to follow also through what autograd recorded earlier
        self.values = Values(hooks.offer, self._add)
        self.passes_left_out = 0
        self._is_full = False  # no more ops are wanted of this step
        self._was_full = False  # that has been so in some step
        self._has_gradients = False  # a whole pass has reached a weight
        self._is_dry_run = self._in_step = is_dry_run
        self._hooks = hooks
        self._finished = 0  # how many of the nodes belong to steps that have ended
        self._edges = Edges()
        self._pass: EnginePass | None = None
        self._escapes = 0  # how often a tensor was read out to NumPy or Python
        self._in_checkpoint = False  # in the forward pass of a reentrant one

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.autograd, compat.ENGINE, self._differentiate)
        patches.replace(compat.FunctionBase, "apply", classmethod(partial(self._call_custom)))
        for method in ("numpy", "tolist"):
            patches.replace(torch.Tensor, method, self._escaping(getattr(torch.Tensor, method)))
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.callback(compat.without_onednn, compat.without_onednn(True))
        patches.callback(compat.leave_dispatch_mode, compat.OnEachOp(self._dispatch).__enter__())

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For our own work, which is no part of the step and must never stop it."""
        with compat.without_dispatch(), self._hooks.guard("noting an op"):
            yield

    def end_step(self) -> None:
        """The ops stay until a new forward pass, as another optimizer may share them."""
        self._finished, self._in_step = len(self.nodes), self._is_dry_run
        self._is_full = self._has_gradients = False

    def _enter_step(self) -> None:
        if self._finished:
            self._forget_finished_steps()
        self._in_step = True

    def _forget_finished_steps(self) -> None:
        """Forget what is over. A forward pass that may yet be differentiated is not."""
        over, self.nodes = self.nodes[: self._finished], self.nodes[self._finished :]
        ends = (loss.node for taken in self.passes if not taken.is_kept for loss in taken.losses)
        spent = {x.node for taken in self.passes if not taken.is_kept for x in taken.gradients}
        awaited = {node for node in over if node.is_tracked} - spent - set(ends)
        kept = set(reachable(awaited, Node.sources))
        for node in (node for node in over if node in spent or node not in kept):
            # What is left of a spent pass must not drag all earlier steps along.
            for value in node.outputs:
                value.node, value.is_literal = None, not node.is_taped
        self.passes, self._finished, self.passes_left_out = [], 0, 0
        self.applied.clear()
        self.values.forget_inputs()

    def _is_logging(self) -> bool:
        return bool(self._hooks.listeners) and not (self._is_full or is_own_code())

    def _see_if_full(self) -> None:
        """A pass is kept whole or not at all, so the log ends only between two of them."""
        count = len(self.nodes) - self._finished
        if not self._hooks.wants_more_ops(count, self._has_gradients and not self._pass):
            self._is_full = self._was_full = True
            if self._pass or not self._has_gradients:
                self._abandon_step()

    def _abandon_step(self) -> None:
        self.passes_left_out += len(self.passes)
        self.nodes, self.passes, self._finished = [], [], 0
        self.values, self._is_full = Values(self._hooks.offer, self._add), True
        self.applied.clear()

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._is_full and not compat.written_arguments(op):
            return op(*args, **kwargs)
        arguments, node = compat.named_arguments(op, args, kwargs), None
        is_logging = self._is_logging() and op.namespace != "profiler"
        with self.aside():
            node = self._before(op, arguments) if is_logging else None
        returned = op(*args, **kwargs)
        with self.aside():
            if node and not self._is_full:
                self._after(node, op, arguments, returned)
                self._see_if_full()
            else:
                for tensor in aten.written(op, arguments):
                    self.values.write(tensor, None)
        return returned

    def _before(self, op: Any, arguments: dict[str, Any]) -> Node | None:
        tensors = aten.tensors_in(list(arguments.values()))
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            return None
        is_tracked = self._is_taped() and any(tensor.requires_grad for tensor in tensors)
        if is_tracked and aten.type_of(op) != "detach":
            self._enter_step()
        known = filter(None, map(self.values.known, tensors))
        if not (self._in_step or this_thread.calls or any(x.node for x in known)):
            return None
        node = aten.node_for(op, arguments, partial(self.read, is_tracked=is_tracked))
        node.is_tracked = is_tracked and node.role != "stop"
        for tensor in aten.written(op, arguments):
            for weight in self.values.owners(tensor):
                node.role = "write"
                if self.passes and weight not in self.applied:
                    self.applied[weight] = self.gradient_of(weight)
        return node

    def _after(self, node: Node, op: Any, arguments: dict[str, Any], returned: Any) -> None:
        if node.type == "_local_scalar_dense":
            return self._escape(arguments["self"])
        if node.role == "stop":
            source = node.inputs[0]
            if self._pass:  # autograd unpacks a result that it saved by detaching it again
                while source.node and source.node.role == "stop":
                    source = source.node.inputs[0]
                self.values.bind(returned, source)
                return None
            node.outputs = [self.values.bind(returned, replace(source, owner=None, escapes=[]))]
            return self._add(node)
        if op.is_view and (view := self.values.view(node, returned)):
            node.outputs = [self.values.bind(returned, view)]
            return self._add(node)
        changed = {id(tensor) for tensor in aten.written(op, arguments)}
        for tensor in aten.results(op, arguments, returned):
            node.outputs.append(value := self.values.copy(tensor, is_blank="empty" in node.type))
            (self.values.write if id(tensor) in changed else self.values.bind)(tensor, value)
        return self._add(node) if node.outputs else None

    def read(self, tensor: Any, is_tracked: bool = False) -> Value:
        value = self.values.of(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter or (tensor.requires_grad and tensor.is_leaf):
            is_set = value.node and (is_parameter or value.node.role == "write")
            if is_tracked and is_set:  # a weight is a leaf, whatever gave it its values
                value = self.values.bind(tensor, replace(value, node=None, escapes=[]))
            if value.node is None:
                self.values.own(tensor, value)
        elif self.traced is not None and not value.node and is_made_from(tensor, self.traced):
            self._add(Node("earlier_work", "other", [self.read(self.traced)], None, {}, [value]))
        elif is_tracked and self._was_full and tensor.grad_fn and not value.node:
            self._abandon_step()  # the way back to the weights was not followed
        elif is_tracked:
            self._edges.mark(tensor, value)
        return value

    def gradient_of(self, weight: Any) -> Value | None:
        return None if weight.grad is None else self.values.of(weight.grad)

    def _is_taped(self) -> bool:
        is_backward = self._pass and not self._pass.is_differentiable
        return not is_backward and bool(torch.is_grad_enabled() or self._in_checkpoint)

    def _add(self, node: Node) -> None:
        differentiated = self._edges.differentiated() if self._pass else None
        node.locate(this_thread.modules, self._pass, differentiated)
        node.site = hash((node.site, *(x.spec for x in node.outputs)))  # weights share a site
        node.is_taped = self._is_taped() or (node.role == "stop" and not self._pass)
        # Most `detach` ops are autograd's own, so none is listed.
        if self._in_step and node.role != "stop" and not self._is_full:
            self.nodes.append(node)

    def _escaping(self, original: Original) -> Callable[..., Any]:
        def read_out(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_logging():
                with self.aside():
                    self._escape(tensor)
            return original(tensor, *args, **kwargs)

        return read_out

    def _escape(self, tensor: Any) -> None:
        is_argument = any(tensor is each for each in self.arguments.values())
        if is_argument or (tensor.is_floating_point() and self.values.known(tensor)):
            self._escapes += 1
            value = self.values.of(tensor)
            while value.node and value.node.role == "stop":
                value = value.node.inputs[0]
            value.note_escape()

    def _differentiate(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._is_logging():
            if self._is_full and not compat.is_in_backward():
                self.passes_left_out += 1
            return original(*args, **kwargs)
        roots, seeds, is_kept, is_differentiable, sources = args[:5]
        outer = self._pass
        taken = outer or EnginePass([], 1.0, is_differentiable, is_kept)
        accumulates = kwargs["accumulate_grad"]

        def on_gradient(subject: Any, gradient: Any) -> None:
            with self.aside():
                if gradient is not None and not self._is_full:
                    value = subject if isinstance(subject, Value) else self.read(subject)
                    # A checkpoint's own pass ends at copies, whose gradient goes on in the outer.
                    if not outer or isinstance(subject, torch.nn.Parameter):
                        taken.gradients[value].append(self.values.of(gradient))

        with ExitStack() as undo:
            with self.aside():
                if not outer:
                    taken.losses = list(map(self._loss, roots, seeds))
                    taken.scale = float(backward.scale) if (backward := backward_pass()) else 1.0
                undo.enter_context(self._edges.followed(roots, on_gradient, is_kept))
            undo.callback(setattr, self, "_pass", outer)
            self._pass, self._in_step = taken, True
            found = original(*args, **kwargs)
        if not accumulates:
            for source, gradient in zip(sources, found, strict=False):
                if isinstance(source, torch.Tensor) and source.is_leaf:
                    on_gradient(source, gradient)
        if not outer:
            self._end_pass(taken)
        return found

    def _end_pass(self, taken: EnginePass) -> None:
        if self._is_full:
            self.passes_left_out += 1
            return
        self.passes.append(taken)
        owners = (value.owner for value in taken.gradients)
        is_training = any(isinstance(each, torch.nn.Parameter) for each in owners)
        self._has_gradients |= is_training and not taken.is_differentiable
        self._see_if_full()

    def _loss(self, root: Any, seed: Any) -> Value:
        """The value that a pass differentiates: its root, times any seed but ones."""
        value = self.read(root, is_tracked=True)
        if seed is None or bool((seed == 1).all()):
            return value
        factor = replace(self.values.copy(seed), is_literal=True)
        product = self.values.copy(root.detach() * seed)
        self._add(Node("mul", "multiply", [value, factor], lambda a, b: [a * b], {}, [product]))
        return product

    def _call_custom(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        apply = partial(compat.native_apply(function), **kwargs)
        if not (self._is_logging() and self._is_taped()):
            return apply(*args)
        if function is CheckpointFunction:  # it is as if autograd had been on inside
            with temporarily(self, _in_checkpoint=True):
                return apply(*args)
        given: list[Value] = []
        with self.aside():
            tensors = [each for each in args if isinstance(each, torch.Tensor)]
            if any(tensor.requires_grad for tensor in tensors):
                self._enter_step()
                given = [self.read(tensor, is_tracked=True) for tensor in tensors]
        escapes, returned = self._escapes, apply(*args)
        with self.aside():
            if given and not self._is_full and (results := aten.tensors_in(returned)):
                again = _on_other_tensors(apply, args) if escapes != self._escapes else None
                self._add_custom(function.__name__, results, given, again)
        return returned

    def _add_custom(
        self, name: str, results: list[Any], given: list[Value], again: Callable[..., Any] | None
    ) -> None:
        """`again` is needed where the results came through NumPy, so that no op leads to them."""
        inner = [self.values.of(tensor) for tensor in results]

        def run(*inputs: Any) -> Sequence[Any]:
            return again(*inputs[len(inner) :]) if again else inputs[: len(inner)]

        node = Node(name, "custom", [*inner, *given], run, {"name": name}, is_tracked=True)
        for tensor, value in zip(results, inner, strict=True):
            node.outputs.append(self.values.bind(tensor, replace(value, owner=None, escapes=[])))
        self._add(node)


def _on_other_tensors(apply: Callable[..., Any], args: Sequence[Any]) -> Callable[..., list[Any]]:
    def run(*tensors: Any) -> list[Any]:
        others = (tensor.clone() for tensor in tensors)
        swapped = [next(others) if isinstance(each, torch.Tensor) else each for each in args]
        return aten.tensors_in(apply(*swapped))

    return run
