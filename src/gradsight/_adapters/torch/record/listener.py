"""Turns backward passes and optimizer steps into events, for one observer."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gradsight._capture.events import NamedWeight, Update
from gradsight._capture.hook_set import HookSet, Listener
from gradsight._core.facts import WeightFacts
from gradsight._core.identity import IdentityMap
from gradsight._core.observer import MANUAL, Observer, StepHint
from gradsight._core.source import live_frames
from gradsight._core.tensors import TARGET
from .. import compat
from ..framework import TORCH
from ..ops.op_graph import TorchGraphBuilder
from ..ops.op_log import OpLog
from ..tensors import sharding
from ..tensors.norms import Norms
from ..tensors.values import as_number, copies_of, is_awaited
from . import autograd_graph, causes, resuming, running, targets
from .calls import Calls
from .examining import Examiner
from .forward_log import ForwardLog
from .functions import Functions
from .grad_accumulation import GradAccumulation
from .manual_updates import ManualUpdate
from .names import Names, is_keras_weight, living
from .optimizers import facts_of, parameters_of, rates_of, settings, wraps_another
from .passes import Differentiation, in_order, loss_of, with_heads
from .running import Backward, this_thread
from .step import Step
from .validation import Validation


class _Thread(threading.local):
    def __init__(self) -> None:
        self.passes: deque[Differentiation] = deque(maxlen=64)  # since its last step
        self.closure_step: Step | None = None
        self.has_evaluated = False  # the closure has run


class TorchListener(Listener):
    def __init__(
        self,
        observer: Observer,
        targets: Sequence[Any],
        optimizers: Sequence[Any],
        names: Names | None = None,
        replay: Callable[..., None] | None = None,
    ) -> None:
        super().__init__(observer, TORCH)
        self.names = names or Names(targets)
        self.names.go_on_to_model = self.steps.go_on_to_model
        self.examiner: Examiner = Examiner(
            self.steps, FORWARD_LOG, replay and partial(replay, self.names)
        )
        self.causes = causes.Causes(self.names, FORWARD_LOG)
        # Lightning and Accelerate hand out wrappers, which do not step by themselves.
        self._chosen = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]
        self._owners: IdentityMap[int] = IdentityMap()  # the id of each parameter's optimizer
        self._gradients = GradAccumulation(self.steps, self._wanted, self._owners)
        self.calls = Calls(
            self.steps, self.names, self.causes, self._gradients, self._begin_forward
        )
        self._manual: ManualUpdate | None = None
        self._begun: IdentityMap[Step] = IdentityMap()  # by optimizer
        self._inside_backward: IdentityMap[dict[str, Step]] = IdentityMap()  # by backward pass
        self._schedulers: IdentityMap[tuple[Callable[[], int], int]] = IdentityMap()
        self._this_thread = _Thread()
        self._validation = Validation(observer)
        self._splits_passes = False  # the loop has carried a pass on from a detached tensor
        self._clips_unmarked = False  # it has clipped, perhaps through `.data`
        self._is_under_deepspeed = False
        self._unheld_stay = False  # the weights that no optimizer holds were not moved by hand
        self._expected: IdentityMap[None] = IdentityMap()
        for optimizer in living(torch.optim.Optimizer):
            self.expect(optimizer)

    @property
    def is_awake(self) -> bool:
        """Whether calls of modules matter: one may be recorded, or may follow a step by hand."""
        return (self.steps.is_due or self._manual is not None) and not self._is_under_deepspeed

    def new_op_log(self) -> OpLog:
        return OpLog(HOOKS)

    def conclude(self) -> None:
        """Examine the batches after the last step, which were dropped or ended the program."""
        self._validation.log()
        for optimizer in list(self._expected):
            passes = self._gradients.attribute(parameters_of(optimizer)).attribution.candidates
            if self.observer.wants_incidents and self.examiner.may_have_dropped(passes):
                self._number_steps(optimizer)
                self.examiner.examine_dropped(optimizer, passes)

    def release(self) -> None:
        """Drop even our weak references to parameters, since `swap_tensors` refuses those."""
        self.names.forget()
        self._manual = None
        self._owners.clear()
        self._gradients.clear()

    def expect(self, optimizer: Any) -> None:
        if "param_groups" in vars(optimizer):  # a wrapper has none of its own
            self._owners.update((each, id(optimizer)) for each in parameters_of(optimizer))
            if self._follows(optimizer):
                self._expected[optimizer] = None
                self.steps.expect_optimizer(optimizer)

    def note_compiled_step(self, optimizer: Any) -> None:
        """Treat this optimizer's steps as steps by hand, since its hooks will not fire."""
        if self._follows(optimizer):
            self.steps.forget_optimizer(optimizer)
            for parameter in parameters_of(optimizer):
                self._owners.pop(parameter, None)
            self.observer.warn(
                "compiled step",
                f"{type(optimizer).__name__}.step runs inside torch.compile, where optimizer hooks "
                f"do not fire, so this step is not recorded. The later ones are, as steps of "
                f"{MANUAL!r}, if optimizer= is left out. Call step outside compiled code to have "
                "them all.",
            )

    def note_transform(self) -> None:
        self.causes.has_transforms = True
        self.steps.suspect(causes.TRANSFORM)

    # Backward passes.

    def begin_backward(self, backward: Backward) -> None:
        self._end_manual_step()
        if self._gradients.is_early and not self._is_under_deepspeed and causes.uses_deepspeed():
            self._is_under_deepspeed = True
            self.observer.warn("deepspeed", causes.DEEPSPEED)
        if self._is_under_deepspeed or self._is_reevaluating():
            return
        new = Differentiation(self.observer, backward, self.steps.is_due)
        with self.observer.guard("reading the loss"):
            self._find_loss(new, backward)
        if new.is_recorded or self._manual:
            with self.observer.guard("naming the weights"):
                if self.names.discovering:  # bare tensors and compiled code call no module in sight
                    self.names.discover(autograd_graph.leaves(backward.roots), self._owners.ids)
                self.names.refresh()
        self._this_thread.passes.append(new)
        self._this_thread.has_evaluated = True
        self._gradients.begin(backward, new, self.names.weights)
        if self.observer.wants_incidents and backward.noted:
            self.examiner.hold(new, backward.noted)
            if self._gradients.has_threads or backward.in_pipeline:
                self.examiner.obstacle = "other threads or pipeline stages train beside it"
        if new.is_recorded:
            new.forwards |= dict.fromkeys(self.calls.loose())
            self._read_graph(new, backward.roots)

    def _read_graph(self, new: Differentiation, roots: list[Any]) -> None:
        new.forwards[losses := targets.of_losses(roots, self.observer)] = None
        if not losses.calls and self.observer.wants_name(TARGET):
            targets.of_difference(new.works, losses)
        if self._gradients.is_early:
            nodes, new.has_penalty = autograd_graph.nodes_of(roots), targets.has_penalty(roots)
            self.causes.has_compiled_nodes |= any(map(autograd_graph.is_compiled, nodes))
            for name, facts in autograd_graph.wiring_of(nodes):
                self.steps.describe(name, facts)

    def _find_loss(self, new: Differentiation, backward: Backward) -> None:
        """Set the pass's loss, or its `head` if it carries on a pass from a detached tensor."""
        if backward.inputs is not None or self._splits_passes or self._gradients.is_early:
            ends = backward.inputs
            if ends is None:
                ends = autograd_graph.leaves(backward.roots)
            tensors = (each for each in ends if isinstance(each, torch.Tensor))
            new.cuts = [x.shape for x in tensors if not self.names.is_trained(x, self._owners)]
        if backward.in_pipeline:
            stage = compat.pipeline_stage(compat.running_pipeline())
            self.observer.describe("", pipeline_stage=stage)
        if backward.has_outside_seed:
            if backward.in_pipeline:
                return  # the loss is on the last stage's rank
            self._splits_passes, earlier = True, list(reversed(self._this_thread.passes))
            heads = (x for x in earlier if x.cuts is None or any(map(x.ends_at, backward.roots)))
            if head := next(heads, None):
                new.head, new.scale, new.scale_as_given = head, head.scale, head.scale_as_given
                return
        new.loss = loss_of(backward)

    def look_inside_compiled(self, backward: Backward) -> None:
        if (new := self._gradients.pass_of(backward)) and new.is_recorded:
            self.calls.inside_compiled.look(new, backward)

    def end_backward(self, backward: Backward, results: Any) -> None:
        reached = self._gradients.end(backward, results, self.names.withheld())
        for name, step in self._inside_backward.pop(backward, {}).items():
            self._apply(name, step, obstacle="its weights were updated inside the backward pass")
            self._report(name, step, step.parameters)
        unheld = [each for each in reached if each not in self._owners]
        if unheld and not self._chosen:
            earlier = self._manual.parameters if self._manual else []
            known = list({id(each): each for each in (*earlier, *unheld)}.values())
            self._manual = None  # so that there is one copy at a time
            self._manual = ManualUpdate(known, self._copies(known) if self.steps.is_due else None)
            if len(unheld) == len(reached):  # the update will be noticed only when it is over
                self._examine_by_hand(self._this_thread.passes[-1])

    def _examine_by_hand(self, latest: Differentiation) -> None:
        if self.observer.wants_incidents and not (latest.is_returned and latest.keeps_graph):
            self.steps.count_steps(MANUAL, MANUAL)
            self.examiner.examine_dropped(MANUAL, [])
            self.examiner.examine(MANUAL, [latest], latest.gradient_norm(), "")

    def _is_reevaluating(self) -> bool:
        """LBFGS calls its closure again after it has moved the weights. The first call counts."""
        step = self._this_thread.closure_step
        if not (step and self._this_thread.has_evaluated and is_stepping()):
            return False
        return list(map(compat.version, step.parameters[: len(step.versions)])) != step.versions

    # Updates.

    def begin_update(self, optimizer: Any, has_closure: bool = False) -> None:
        self._end_manual_step()
        own = [each for each in parameters_of(optimizer) if each.requires_grad]
        if self._is_under_deepspeed or not self._follows(optimizer):
            self._gradients.attribute(own)
            return
        if backward := running.backward_pass():
            self._begin_inside_backward(backward, optimizer, own)
            return
        self._number_steps(optimizer)
        self._validation.log()
        unheld = self._take_unheld()
        step = self._begun[optimizer] = Step([*own, *unheld], None, rates_of(optimizer))
        step.scaler = this_thread.scaler
        if self.steps.is_first_step(optimizer):
            step.facts = facts_of(optimizer)
            self.steps.describe_settings(optimizer, settings(optimizer))
        self._this_thread.closure_step, self._this_thread.has_evaluated = None, False
        if not has_closure:
            self._apply(optimizer, step)
        elif not wraps_another(optimizer):  # that applies what the closure's last call leaves
            step.versions, self._this_thread.closure_step = list(map(compat.version, own)), step
        if self.steps.wants_step(optimizer):
            self.names.discover(own, self._owners.ids)  # a closure has yet to call the model
            step.before = self._copies(step.parameters)
            for each in unheld:
                self.steps.describe(self.names.of(each) or "", WeightFacts(held=False))

    def end_closure(self, optimizer: Any) -> None:
        step = self._this_thread.closure_step
        if step and step is self._begun.get(optimizer) and step.applied is None:
            self._apply(optimizer, step)

    def _apply(self, optimizer: Any, step: Step, obstacle: str = "") -> None:
        """Attribute and examine a step, once its gradients are final and before weights move."""
        step.applied = applied = self._gradients.attribute(step.parameters)
        with self.observer.guard("taking the gradient's norm"):
            # Clipping through `.data` leaves no mark, so on some steps the values must tell.
            is_due = self._clips_unmarked or self.steps.is_due
            if is_due or not applied.is_as_left(step.parameters):
                gradients = {id(x): x.grad for x in step.parameters if x.grad is not None}
                applied.norms = Norms(gradients)
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                step.scale = as_number(scale)  # a fused optimizer divides by itself
        if self.observer.wants_incidents or not is_awaited(applied.awaited()):
            with self.observer.guard("examining a step"):
                found = applied.attribution
                passes = with_heads(found.passes or [])
                FORWARD_LOG.abandon()
                unused = [] if found.passes is None else set(found.candidates) - set(passes)
                self.examiner.examine_dropped(optimizer, in_order(unused))
                self.examiner.examine(
                    optimizer, passes, step.norm_scalars.get("grad_norm"), obstacle
                )
                self._clips_unmarked |= "clip_factor" in step.norm_scalars

    def report_replay(self, weights: list[Any]) -> None:
        """End a step that has taken its gradients, and updates nothing."""
        self._manual = None
        self.steps.count_steps(MANUAL, MANUAL)
        self._report(MANUAL, Step(weights, {id(x): x.detach() for x in weights}), weights)

    def end_update(self, optimizer: Any, skipped: Any) -> None:
        self._this_thread.closure_step = None
        if step := self._begun.pop(optimizer, None):
            self._report(optimizer, step, parameters_of(optimizer), skipped)

    def flush(self, may_wait: bool = True) -> None:
        """Report the pending step by hand, if its weights have moved or been replaced."""
        if manual := self._manual:
            has_moved = manual.has_moved(may_wait)
            successors = {} if has_moved else self.names.successors(manual.parameters)
            if has_moved or successors:
                self._unheld_stay = False
                self._manual, step = None, Step(manual.parameters, manual.before)
                step.applied = self._gradients.attribute(step.parameters, is_by_hand=True)
                step.successors = successors
                self.steps.count_steps(MANUAL, MANUAL)
                self._report(MANUAL, step, manual.parameters)
                self.names.hand_over(manual.parameters, successors)

    def _end_manual_step(self, may_wait: bool = True) -> None:
        if self._manual and self._manual.thread == threading.get_ident():
            with self.observer.guard("reading a step by hand"):
                self.flush(may_wait and (self.steps.is_due or not self._unheld_stay))

    def _begin_inside_backward(self, backward: Backward, optimizer: Any, own: list[Any]) -> None:
        """The optimizers of one class that step inside a backward pass take one step together."""
        self.steps.forget_optimizer(optimizer)
        name, steps = type(optimizer).__name__, self._inside_backward.setdefault(backward, {})
        if name not in steps:
            self.steps.count_steps(name, name, resuming.optimizer_step_count(optimizer))
            steps[name] = Step([], {} if self.steps.wants_step(name) else None)
            steps[name].scalars = rates_of(optimizer)
        steps[name].parameters += own
        self._gradients.note_applied(backward, own)
        if (before := steps[name].before) is not None:
            before |= self._copies(own)

    def _number_steps(self, optimizer: Any) -> None:
        """At an optimizer's first step, find the number that its steps start from."""
        if self.steps.is_counting(optimizer):
            if known := self._schedulers.pop(optimizer, None):
                self.observer.describe("", scheduler_counts_steps=known[0]() == known[1] + 1)
            return
        self.expect(optimizer)
        count: int | StepHint | None = None
        with self.observer.guard("finding the step's number"):
            self._validation.follow(trainer := resuming.running_trainer())
            count = resuming.optimizer_step_count(optimizer) or resuming.trainer_step_count(trainer)
            if count is None and (read := resuming.scheduler_step_count(optimizer)):
                self._schedulers[optimizer] = read, read()
                if read() > 1:  # some loops step it first
                    count = StepHint(read(), "its scheduler has been stepped that often")
        self.steps.count_steps(optimizer, type(optimizer).__name__, count)

    def _take_unheld(self) -> list[Any]:
        """The weights that got a gradient but are in no optimizer, to show that they stay put."""
        manual = self._manual
        if manual is None or manual.thread != threading.get_ident():
            return []
        self._manual, self._unheld_stay = None, True
        unheld = (each for each in manual.parameters if each not in self._owners)
        return [each for each in unheld if self.names.is_trained(each, self._owners)]

    def _begin_forward(self, module: Any | None) -> bool:
        """Whether to record an outermost call."""
        self._end_manual_step(may_wait=not this_thread.calls)
        if self.steps.is_due and module is not None:
            self.names.discover([module], self._owners.ids)
        return self.steps.is_due and not self._is_reevaluating()

    def _follows(self, optimizer: Any) -> bool:
        is_chosen = not self._chosen or any(optimizer is each for each in self._chosen)
        if not is_chosen or "param_groups" not in vars(optimizer):
            return False
        known = (self.names.of(each) is not None for each in parameters_of(optimizer))
        return self.names.discovering or any(known)

    def _wanted(self, parameter: Any) -> NamedWeight | None:
        weight = self.names.weight(parameter)
        if weight and compat.is_flattened(parameter):
            self.observer.warn(
                "flattened",
                "weights inside FullyShardedDataParallel are not recorded, since a rank's part "
                "cannot be told from the whole. Use fully_shard to see them.",
            )
            return None
        if weight and sharding.is_distributed(parameter):
            weight = weight._replace(gates=())  # they do not line up with the shards
            if facts := sharding.facts(parameter):
                self.steps.describe(weight.name, facts)
        return weight if weight and self.steps.wants_weight(weight) else None

    def _copies(self, parameters: list[Any]) -> dict[int, Any]:
        """Copies of the wanted weights, by id. Empty if memory runs out, and the step goes on."""
        with self.observer.guard("copying the weights"):
            wanted = list(filter(self._wanted, parameters))
            return dict(zip(map(id, wanted), copies_of(wanted), strict=True))
        return {}

    def _report(self, optimizer: Any, step: Step, held: list[Any], skipped: Any = 0) -> None:
        applied = step.applied = step.applied or self._gradients.attribute(step.parameters)
        update = Update(optimizer, [], scalars=step.scalars, why_unseen=self.causes.why_unseen)
        log = HOOKS.op_log
        with self.observer.guard("reading a training step"):
            step.fill(update, self.steps, self._wanted, skipped)
            # `zero_grad` never reaches what the optimizer was not given, which is another fault.
            if (leftover := applied.leftover(held)) is not None:
                step.scalars["leftover_gradient"] = as_number(leftover)
            if self.steps.is_first_step(optimizer):
                step.introduce(optimizer, self.steps, self._wanted)
                if any(map(is_keras_weight, step.parameters[:1])):
                    self.observer.warn("keras", causes.KERAS)
            if log:
                update.ops = TorchGraphBuilder(log, self.names, held).build
        self._this_thread.passes.clear()
        self.calls.forget_loose()
        try:
            self.steps.update(update)
        finally:
            self._gradients.note_step(step.parameters, applied)
            self.examiner.end_step(applied.attribution.candidates)
            if log:
                log.end_step()
            HOOKS.sync_op_recording()


HOOKS: HookSet[TorchListener] = HookSet()
FUNCTIONS = Functions(HOOKS.guard)
FORWARD_LOG = ForwardLog(
    HOOKS.guard,
    FUNCTIONS.leave,
    lambda loss: HOOKS.broadcast("noting a loss", lambda each: each.examiner.note_unused(loss)),
)


def wants_incidents() -> bool:
    return any(listener.observer.wants_incidents for listener in HOOKS.listeners)


def is_stepping() -> bool:
    """Whether an `optimizer.step` is on the stack. One that raises runs no closing hook."""
    return this_thread.step_frame is not None and this_thread.step_frame in live_frames()
