"""Records the layers inside compiled modules from side passes, and says where those fall short."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from gradsight._capture.assembler import StepAssembler
from gradsight._capture.events import LayerCall, next_turn
from gradsight._core.errors import GradsightError
from gradsight._core.facts import TensorFacts
from . import autograd_graph
from .compiled import CompiledCall, edges_behind
from .forward_log import tensors_in
from .passes import Differentiation, Forward
from .running import Backward

Within = Callable[[Forward, str], AbstractContextManager[None]]


class InsideCompiled:
    """In `within(forward, name)`, the calls of modules count as made by that one, in that pass."""

    def __init__(self, steps: StepAssembler, within: Within) -> None:
        self._steps, self._observer, self._within = steps, steps.observer, within

    def begin(
        self, forward: Forward, name: str, module: Any, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        """Hold a compiled module's call. Returns what to call with its result, or None."""
        with self._warning_of_refusal(name):
            if forward.is_replica:
                raise GradsightError("nn.DataParallel runs it")
            call, seen = CompiledCall(name, module, args, kwargs, next_turn()), len(forward.calls)
            for tensor in tensors_in((args, kwargs)):
                if maker := forward.makers.get(tensor):
                    call.makers.append((call.copies[id(tensor)], maker))

            def end(result: Any) -> None:
                if result is not None and len(forward.calls) == seen:  # else it ran eagerly
                    call.end(result, self._observer.guard("holding a gradient for a side pass"))
                    forward.compiled.append(call)

            return end
        return None

    def look(self, new: Differentiation, backward: Backward) -> None:
        """Call as a backward pass ends, while it still takes the gradients of layers."""
        edges = cache(lambda: edges_behind(backward.roots))
        for forward in [each for each in new.forwards if isinstance(each, Forward)]:
            while forward.compiled:
                call, obstacle = forward.compiled.pop(0), ""
                if backward.keeps_graph:
                    obstacle = "its graph is kept for a further backward pass. Add the losses"
                elif call.has_other_exits(edges()):
                    obstacle = "the loss uses a tensor that it does not return. Return them all"
                with self._warning_of_refusal(call.name):
                    self._run(forward, call, new, obstacle)

    def _run(
        self, forward: Forward, call: CompiledCall, new: Differentiation, obstacle: str
    ) -> None:
        seen, is_done = len(forward.calls), False
        forward.makers.update(call.makers)
        try:
            with self._within(forward, call.name):
                difference = call.run(not obstacle, self._describe_graph)
                is_done = True
        finally:
            forward.makers.clear()
            if not is_done:
                for each in forward.calls[seen:]:
                    new.gradients.pop(each, None)
                    forward.loops.pop(each, None)
                del forward.calls[seen:]
        self._mark(forward.calls[seen:], call.turn)
        if obstacle:
            self._observer.warn(
                f"side pass: {obstacle}",
                f"the layers inside {_title(call.name)} have activations but no gradients, since "
                f"{obstacle} to have both.",
            )
        if difference:
            self._observer.warn(
                "side pass differs",
                f"the side pass of {_title(call.name)} gives outputs that are {difference:.2g} of "
                "their size from the compiled ones, which is more than rounding. So its layers' "
                "rows show a like pass, and not the one that trained. Compiled dropout draws other "
                "numbers, and your own hooks are left out.",
            )

    def _mark(self, calls: list[LayerCall], turn: int) -> None:
        for call in calls:
            call.turn = turn  # where the real call was, and in their own order
            for name in (call.layer + part for part in call.axes):
                if self._observer.wants_name(name):
                    self._steps.describe(name, TensorFacts(side_pass=True))

    def _describe_graph(self, roots: list[Any]) -> None:
        for name, facts in autograd_graph.wiring_of(autograd_graph.nodes_of(roots)):
            self._steps.describe(name, facts)

    @contextmanager
    def _warning_of_refusal(self, name: str) -> Iterator[None]:
        try:
            yield
        except GradsightError as cause:
            self._observer.warn(
                f"no side pass: {cause}",
                f"{_title(name)} gets no side pass, since {cause}. Leave it uncompiled to see "
                "inside it.",
            )


def _title(name: str) -> str:
    return f"the compiled {name!r}" if name else "the compiled model"
