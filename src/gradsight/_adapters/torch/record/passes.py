"""Forward and backward passes, with what PyTorch's adapter keeps of them until their step."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsFloat

import torch

from gradsight._capture.events import BackwardPass, ForwardPass, LayerCall, next_turn
from gradsight._capture.rerun import Work
from gradsight._core.errors import listing
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Draft, Observer
from gradsight._core.tensors import Array
from gradsight._core.walk import reachable
from ..rnn.side_pass import Loop
from ..tensors import reduction, sharding
from ..tensors.norms import Norms
from ..tensors.values import as_number, at_least_float32, values_of
from .running import Backward

Samples = dict[int, Callable[[], Array]]  # of some gradients, by their parameters' ids


class Forward(ForwardPass):
    """An outermost call of a module, and all that it made. `makers` has each tensor's call."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.makers: IdentityMap[tuple[LayerCall, str]] = IdentityMap()  # with the output's part
        self.feature_axes = {4: 1, 5: 1}  # the latest, by rank
        self.shard_widths: set[int] = set()  # of outputs whose neurons are shared out over ranks
        self.loops: dict[LayerCall, tuple[Loop, list[str]]] = {}  # with their outputs' parts
        self.compiled: list[Any] = []  # the `CompiledCall`s that await their side passes
        self.is_hooked = False  # a gradient can reach it
        self.was_differentiated = False


class Differentiation(BackwardPass):
    """One call of `backward` or `autograd.grad`, as one listener keeps it until its step."""

    def __init__(self, observer: Observer, backward: Backward, is_recorded: bool) -> None:
        super().__init__(observer, None, as_number(backward.scale), is_recorded)
        self.scale_as_given, self.turn = backward.scale, next_turn()
        self.is_returned = backward.inputs is not None  # its gradients did not go into `.grad`
        self.head: Differentiation | None = None  # the pass that this one carries on
        self.cuts: list[tuple[int, ...]] | None = None  # shapes of its leaves that are no weights
        # Samples of each `.grad` before and after the pass (or of its results), and of the weights.
        self.before: Samples = {}
        self.after: Samples = {}
        self.weights: Samples = {}
        self.norms = Norms({})  # of every weight's gradient after the pass
        self.keeps_graph, self.is_examined = backward.keeps_graph, False
        self.has_penalty: bool | None = None
        self.roots: Any = None  # as the forward log has them, with the works that made them
        self.works: list[Work] = []
        self.is_postponed = False  # its gradients were not reduced, as more were to be added
        self.reduced: dict[int, Draft] = {}  # whole gradients in the place of `after`
        # Gradients of outputs, where another pass may add to them or a recurrent layer needs them.
        self.kept: dict[tuple[LayerCall, str], Any] = {}

    def unscaled_loss(self) -> float | None:
        return None if self.loss is None else float(self.loss) / float(self.scale)

    def gradient_norm(self) -> float:
        return math.sqrt(sum(self.norms.squares.values())) / float(self.scale)

    def ends_at(self, root: Any) -> bool:
        """Whether one of `cuts` has this root's shape. Their batch sizes may differ."""
        skipped = int(root.ndim > 1)
        return any(shape[skipped:] == root.shape[skipped:] for shape in self.cuts or ())


def loss_of(backward: Backward) -> SupportsFloat | None:
    """The scalar that a pass differentiates: the sum of its roots, each times its seed."""
    if any(sharding.is_partial(root) or root.is_complex() for root in backward.roots):
        return None
    roots = [sharding.local(root.detach()) for root in backward.roots]
    if len(roots) == 1 and backward.seeds[0] is None:
        return as_number(roots[0]) if roots[0].numel() == 1 else None
    terms = []
    for root, seed in zip(roots, backward.seeds, strict=True):
        wide = reduction.widest(root.device)
        weighted = root if seed is None else at_least_float32(root) * sharding.local(seed.detach())
        terms.append(weighted.sum(dtype=wide).to(roots[0].device))
    return as_number(sum(terms[1:], terms[0])) if terms else None


def in_order(passes: Iterable[Differentiation]) -> list[Differentiation]:
    return sorted(passes, key=lambda each: each.turn)


def with_heads(passes: Sequence[Differentiation]) -> list[Differentiation]:
    """These passes and those that they carry on, in order."""
    return in_order(reachable(passes, lambda each: [each.head] if each.head else []))


def with_sums(passes: Sequence[Differentiation], observer: Observer) -> list[BackwardPass]:
    """The passes, after one that sums their gradients where they share a forward pass."""
    carried_on = {(each.head, call) for each in passes if each.head for call in _reached(each)}
    terms, counts, reduced = defaultdict(list), Counter[LayerCall](), set[LayerCall]()
    for each in passes:
        own = {call for call in _reached(each) if (each, call) not in carried_on}
        each.gradients = {call: draft for call, draft in each.gradients.items() if call in own}
        counts.update(own)
        reduced.update(each.gradients)
        for (call, part), gradient in each.kept.items():
            if call in own:
                terms[call, part].append(gradient)
    if lost := {call for call in reduced if counts[call] > 1}:
        observer.warn(
            "sums",
            f"the gradients at {listing(sorted({call.layer for call in lost}))} are not recorded "
            "where several backward passes go through one forward pass, as adding them up would "
            "take too much memory. Add the losses, and call backward once.",
        )
        for each in passes:
            each.gradients = {c: draft for c, draft in each.gradients.items() if c not in lost}
    sums = BackwardPass(observer, None)
    for (call, part), (first, *rest) in terms.items():
        if call not in lost:
            with observer.guard(f"reading the gradient of {call.layer!r}"), torch.no_grad():
                sums.add_gradient(call, values_of(sum(rest, first)), part)
    return [sums, *passes] if terms else list(passes)


def _reached(backward: Differentiation) -> set[LayerCall]:
    return {*backward.gradients, *(call for call, _ in backward.kept)}
