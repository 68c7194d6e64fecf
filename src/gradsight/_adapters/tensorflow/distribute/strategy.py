"""Makes one step of the replicas' steps, under MirroredStrategy and its multi-worker form.

Each replica's step outputs wait until `strategy.run` ends, and are then sent as one. No collective
is added: local gradients are summed on the host, and those of other workers are read from the
all-reduce that training makes anyway.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.errors import GradsightError
from ..tape import compat, functions, hook_set
from ..tape.hook_set import HOOKS
from ..tape.step_outputs import BackwardNote, Place, SparsePlace, StepOutput, UpdateNote
from .replicas import Reduction, StrategyRun, this_thread

ONE_REPLICA = (
    "snapshot, check and debug cannot look inside the replicas of a tf.distribute strategy. Build "
    "the model and take its step without the strategy, or record the run with watch."
)


def install(patches: Patches) -> None:
    hook_set.hook(patches, *compat.RUN_REPLICAS, _run)
    hook_set.hook(patches, tf.distribute.StrategyExtended, "batch_reduce_to", _reduce)


def refuse(patches: Patches) -> None:
    """Raise before several replicas take a step."""

    def run(original: Original, strategy: Any, *args: Any) -> Any:
        require_one_replica(strategy)
        return original(strategy, *args)

    hook_set.hook(patches, *compat.RUN_REPLICAS, run)


def require_one_replica(strategy: Any) -> None:
    if strategy.num_replicas_in_sync > 1:
        raise GradsightError(ONE_REPLICA)


def spans_workers(strategy: Any) -> bool:
    in_sync = strategy.num_replicas_in_sync
    return in_sync > 1 and in_sync > len(strategy.extended.worker_devices)


def _run(
    original: Original, strategy: Any, step: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if hook_set.out_of_reach() or not isinstance(strategy.extended, compat.MirroredExtended):
        return original(strategy, step, args, kwargs)
    if HOOKS.wants_ops():
        raise GradsightError(ONE_REPLICA)
    outer = this_thread.run
    run = StrategyRun(
        functions.current_graph(),
        [[] for _ in strategy.extended.worker_devices],
        strategy.num_replicas_in_sync,
        is_part_of_update=bool(outer and (outer.updating or outer.is_part_of_update)),
    )

    def replica(*args: Any, **kwargs: Any) -> Any:
        this_thread.run, this_thread.replica = run, compat.local_replica()
        return step(*args, **kwargs)

    with temporarily(this_thread, run=run):
        result = original(strategy, compat.unconverted(replica), args, kwargs)
    with HOOKS.guard("putting the replicas' steps together"), compat.stop_recording():
        for step_output in _joined(run):
            functions.send(step_output)
    return result


def _reduce(
    original: Original,
    extended: Any,
    reduce_op: Any,
    value_destination_pairs: Any,
    options: Any = None,
) -> Any:
    pairs = list(value_destination_pairs)
    results = original(extended, reduce_op, pairs, options)
    run = this_thread.run
    if run and functions.current_graph() is run.graph:
        with HOOKS.guard("reading an all-reduce"):
            is_mean = getattr(reduce_op, "value", reduce_op).upper() == "MEAN"
            local = tf.distribute.get_strategy().experimental_local_results
            for (values, _), result in zip(pairs, results, strict=True):
                given = local(values)[0]
                given = given.values if isinstance(given, tf.IndexedSlices) else given
                run.reductions.setdefault(id(given), Reduction(given, local(result)[0], is_mean))
    return results


def _joined(run: StrategyRun) -> list[StepOutput]:
    """The first replica's step outputs, each with its counterparts from the others."""
    if len({tuple(map(_subject, step_outputs)) for step_outputs in run.step_outputs}) > 1:
        hook_set.warn(
            "replicas: unlike",
            "the replicas of one strategy.run take different gradients, so they cannot be matched "
            "up and that step is not recorded. Let every replica train the same weights.",
        )
        return []
    updates = (each.note for each in run.step_outputs[0] if isinstance(each.note, UpdateNote))
    applied = {id(weight) for update in updates for weight in update.weights}
    joined = []
    totalled: set[int] = set()  # the weights whose whole gradient is known from the tapes
    for alike in zip(*run.step_outputs, strict=True):
        # A note may belong to a trace, and so to later runs too.
        first, *others = (
            replace(step_output, note=replace(step_output.note)) for step_output in alike
        )
        first.others = others
        if isinstance(note := first.note, BackwardNote):
            _total_backward(run, first, note, applied)
            totalled |= _with_gradients(note)
        else:
            _total_update(run, first, note, totalled)
        joined.append(first)
    return joined


def _subject(step_output: StepOutput) -> tuple[object, ...]:
    return type(step_output.note), *map(id, step_output.note.weights)


def _with_gradients(note: BackwardNote | UpdateNote) -> set[int]:
    pairs = zip(note.weights, note.gradients, strict=False)
    return {id(weight) for weight, place in pairs if place is not None}


def _total_backward(
    run: StrategyRun, step_output: StepOutput, note: BackwardNote, applied: set[int]
) -> None:
    note.over_replicas = "sum"
    for index, place in enumerate(note.gradients):
        if reduction := _reduction_of(run, step_output, place):
            _set_total(step_output, index, step_output.put(reduction.result))
            note.over_replicas = "mean" if reduction.is_mean else note.over_replicas
        elif run.spans_workers or id(note.weights[index]) not in applied:
            _set_total(step_output, index, None)  # what the optimizer is handed will have to tell


def _total_update(
    run: StrategyRun, step_output: StepOutput, note: UpdateNote, totalled: set[int]
) -> None:
    handed = _with_gradients(note) - totalled
    for index, place in enumerate(note.gradients):
        if not note.sums_replicas:
            _set_total(step_output, index, place)
        elif reduction := _reduction_of(run, step_output, place):
            _set_total(step_output, index, step_output.put(reduction.result))
        elif run.spans_workers:
            _set_total(step_output, index, None)
    if run.spans_workers:
        known = _with_gradients(note)
        _report_unknown([weight for weight in note.weights if id(weight) in handed - known])
        # Unscaling changes them, but not what they mean.
        if "loss_scale" not in step_output.scalars:
            _report_changed([weight for weight in note.weights if id(weight) in handed & known])


def _reduction_of(
    run: StrategyRun, step_output: StepOutput, place: Place | None
) -> Reduction | None:
    if place is None:
        return None
    given = step_output.tensors[place.values if isinstance(place, SparsePlace) else place]
    return run.reductions.get(id(given))


def _set_total(step_output: StepOutput, index: int, total: Place | None) -> None:
    """Let `total` stand for one weight's gradient, in place of the sum of the replicas' own."""
    for part in step_output.replicas():
        if gradients := list(part.note.gradients):
            gradients[index] = total if part is step_output else None
            part.note.gradients = gradients


def _report_unknown(weights: Sequence[Any]) -> None:
    if weights:
        hook_set.warn(
            "workers: no total",
            "weight_grad is not recorded, because the optimizer changes each worker's gradients "
            "before they are summed, so that no worker has their true total. Keras 3 does so to "
            "clip, to scale the loss and to accumulate. Record on one worker to see it.",
            weights,
        )


def _report_changed(weights: Sequence[Any]) -> None:
    if weights:
        hook_set.warn(
            "workers: changed",
            "the gradients are changed between the tape and their sum over the workers, so "
            "weight_grad is the total that the optimizer is handed, after any clipping of yours. "
            "To see it unclipped, all-reduce the tape's gradients first.",
            weights,
        )
