"""Keeps each backward pass until a step applies its gradients, or they are zeroed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from gradsight._adapters.torch import compat
from gradsight._adapters.torch.record import backward, scalars, targets
from gradsight._adapters.torch.record.backward import Backward
from gradsight._adapters.torch.record.calls import Call, Forward, repeat_mark
from gradsight._adapters.torch.record.weights import Weights
from gradsight._adapters.torch.tensors import sharding
from gradsight._adapters.torch.tensors.values import values_of
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import Draft, Observer
from gradsight._core.tensors import TARGET, Tensor

_PASSES_TO_SEE_THE_STRUCTURE = 12  # by then each model of a GAN has had its turn

Mark = tuple[int, ...] | None  # tells one state of a parameter's `.grad` from another


@dataclass(eq=False)
class Pass:
    loss: Any | None
    scale: Any
    draft: Draft | None  # of the targets. None on a step that is not recorded
    forwards: dict[Forward, None] = field(default_factory=dict)
    gradients: dict[Call, Draft] = field(default_factory=dict)
    # Whole gradients, where another pass may add to them, or a recurrent layer needs them.
    kept: dict[Call, dict[str, Any]] = field(default_factory=dict)
    # The norms of gradients that it found as a step had left them, by the parameters' ids.
    leftovers: dict[int, Any] = field(default_factory=dict)
    turn: int = field(default_factory=count().__next__)


@dataclass
class GradHistory:
    """The passes whose sum is one parameter's gradient."""

    passes: list[Pass] = field(default_factory=list)
    mark: Mark = None
    gradient: Draft | None = None  # taken after the last of them, and so before any clipping
    leftover: Any | None = None  # the norm of what the first of them was added to


class Passes:
    def __init__(self, observer: Observer, weights: Weights) -> None:
        self._observer, self._weights = observer, weights
        self._recorded = count()
        self.histories: IdentityMap[GradHistory] = IdentityMap()
        self._applied: IdentityMap[Mark] = IdentityMap()  # each `.grad` as its last step left it
        self._current: tuple[Backward, Pass, list[tuple[Any, Mark]]] | None = None

    def begin(self, news: Backward, parameters: Sequence[Any], full: bool) -> Pass:
        is_loss = not (news.is_weighted or any(map(sharding.is_partial, news.roots)))
        terms = [sharding.local(root.detach()) for root in news.roots if is_loss]
        loss = sum(terms[1:], terms[0]).squeeze() / news.scale if terms else None
        new = Pass(loss, news.scale, self._targets(news) if full else None)
        marks = [(each, _mark(each)) for each in parameters]
        for parameter, mark in marks if full and news.inputs is None else ():
            # Zeroing through `.data` leaves the mark as it was, so the values must tell.
            if mark is not None and mark == self._applied.get(parameter):
                new.leftovers[id(parameter)] = sharding.local(parameter.grad.detach()).norm()
        self._current = news, new, marks
        return new

    def note_gradient(self, forward: Forward, call: Call, part: str | None, gradient: Any) -> None:
        if not self._current or self._current[0] is not backward.under_way:
            return  # a gradient of something else than the loss
        news, current, _ = self._current
        current.forwards[forward] = None
        if part is None or current.draft is None:
            return
        if news.keeps_graph or forward.passes or call.loop:
            current.kept.setdefault(call, {})[part] = gradient.detach() / current.scale
        else:
            draft = current.gradients.setdefault(call, self._observer.draft())
            _add_gradient(draft, call, part, gradient, current.scale)

    def end(self, news: Backward, results: Any, withheld: Sequence[Any]) -> list[Any]:
        """Returns the parameters that it reached. The `withheld` get their gradients later."""
        if not self._current or self._current[0] is not news:
            return []
        (_, current, marks), self._current = self._current, None
        given = dict(zip(map(id, news.inputs or ()), results or (), strict=False))
        reached, waiting = [], set(map(id, withheld))
        for parameter, before in marks:
            after, gradient = _mark(parameter), given.get(id(parameter))
            if gradient is None and after == before and id(parameter) not in waiting:
                continue
            history = self.histories.get(parameter)
            if history is None or history.mark != before:
                history = self.histories[parameter] = GradHistory()  # it has been zeroed since
                history.leftover = current.leftovers.get(id(parameter))
            history.passes.append(current)
            history.mark, history.gradient = after, None
            gradient = parameter.grad if gradient is None else gradient
            if current.draft is not None and gradient is not None:
                history.gradient = self._weights.of_gradient(parameter, gradient, current.scale)
            reached.append(parameter)
        for forward in current.forwards:
            forward.passes += 1
        for call, gradients in current.kept.items():
            if call.loop:
                self._through_time(current, call, gradients)
        return reached

    def leftover(self, parameters: Sequence[Any]) -> Any | None:
        """The norm of one gradient that an earlier step applied, and this step's was added to."""
        histories = (self.histories[each] for each in parameters if each in self.histories)
        return next(
            (history.leftover for history in histories if history.leftover is not None), None
        )

    def take(self, parameters: Sequence[Any]) -> tuple[list[Pass], dict[int, Draft]]:
        """The passes behind these parameters' gradients, and those gradients by parameter."""
        histories = {
            id(each): self.histories.pop(each) for each in parameters if each in self.histories
        }
        for each in parameters:
            self._applied[each] = _mark(each)
        passes = {each for history in histories.values() for each in history.passes}
        gradients = {
            key: history.gradient for key, history in histories.items() if history.gradient
        }
        return sorted(passes, key=lambda each: each.turn), gradients

    def fill(self, draft: Draft, passes: Sequence[Pass]) -> set[str]:
        """Add the passes' activations and their gradients. Returns the names of their calls."""
        added: set[Call] = set()
        for current in passes:
            for call, rename in _numbered(current):
                if call not in added:
                    added.add(call)
                    draft.absorb(call.draft, rename)
                    draft.absorb(self._summed(call, passes), rename)
                if call in current.gradients:
                    draft.absorb(current.gradients[call], rename)
            if current.draft:
                draft.absorb(current.draft)
        return {call.stem for call in added}

    def _summed(self, call: Call, passes: Sequence[Pass]) -> Draft:
        """Several losses of one forward pass may each have had a backward pass."""
        draft = self._observer.draft()
        kept = [each.kept[call] for each in passes if call in each.kept]
        for part in call.axes:
            if terms := [gradients[part] for gradients in kept if part in gradients]:
                _add_gradient(draft, call, part, sum(terms[1:], terms[0]), 1.0)
        return draft

    def _through_time(self, current: Pass, call: Call, gradients: dict[str, Any]) -> None:
        with self._observer.guard(f"following {call.stem!r} through time"):
            draft = current.gradients.setdefault(call, self._observer.draft())
            arriving = [gradients.get(part) for part in call.axes]
            for tensor in call.loop.tensors(call.stem + call.repeat, arriving, 1.0, self._observer):
                draft.add(tensor)

    def _targets(self, news: Backward) -> Draft:
        draft, found = self._observer.draft(), list(targets.targets(news.roots))
        if next(self._recorded) < _PASSES_TO_SEE_THE_STRUCTURE:
            for name, function in targets.applied_next(news.roots):
                self._observer.describe(name, then=function)
        for place, (target, facts) in enumerate(found):
            name = f"{TARGET}:{place}" if len(found) > 1 else TARGET
            if self._observer.wants_name(name):
                draft.add(Tensor(name, "activation", values_of(target)))
                self._observer.describe(name, **facts)
        return draft


def _numbered(current: Pass) -> Iterator[tuple[Call, Callable[[str], str]]]:
    """A model that is called twice for one loss is `name#2` the second time."""
    counts: Counter[str] = Counter()
    calls = (call for forward in current.forwards for call in forward.calls)
    for call in sorted(calls, key=lambda call: call.turn):
        counts[call.stem] += 1
        own, final = call.stem + call.repeat, call.stem + repeat_mark(counts[call.stem])
        yield call, partial(_renamed, own, final)


def _renamed(old: str, new: str, name: str) -> str:
    """For a call's name and all its parts."""
    return new + name.removeprefix(old)


def _add_gradient(draft: Draft, call: Call, part: str, gradient: Any, scale: Any) -> None:
    name, values = call.stem + call.repeat + part, values_of(gradient)
    draft.add(Tensor(name, "activation_grad", values, call.axes[part], scalars.as_scale(scale)))


def _mark(parameter: Any) -> Mark:
    gradient = parameter.grad
    if gradient is None:
        return None
    # `fully_shard` adds to the local tensor, which counts its versions apart.
    return id(gradient), compat.version(gradient), compat.version(sharding.local(gradient))
