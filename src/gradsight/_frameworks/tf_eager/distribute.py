"""Makes one step of the replicas' steps, under MirroredStrategy and its multi-worker form.

Each replica's parcels wait until `strategy.run` ends, and then travel as one. Nothing is added to
what the replicas say to one another: local gradients are summed on the host, and those of other
workers are read from the all-reduce that training makes anyway.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradsight._core.errors import GradsightError
from gradsight._core.patches import Patches
from gradsight._frameworks.tf_eager import audience, functions, private
from gradsight._frameworks.tf_eager.parcels import Backward, Parcel, Place, SparsePlace, Update
from gradsight._frameworks.tf_eager.replicas import Reduction, Round, this_thread

ONE_REPLICA = (
    "snapshot, check and debug cannot look inside the replicas of a tf.distribute strategy. Build "
    "the model and take its step without the strategy, or record the run with watch."
)


def install(patches: Patches) -> None:
    audience.hook(patches, *private.RUN_REPLICAS, _run)
    audience.hook(patches, tf.distribute.StrategyExtended, "batch_reduce_to", _reduce)


def refuse(patches: Patches) -> None:
    """Raise before several replicas take a step."""

    def run(original: Callable[..., Any], strategy: Any, *args: Any) -> Any:
        require_one_replica(strategy)
        return original(strategy, *args)

    audience.hook(patches, *private.RUN_REPLICAS, run)


def require_one_replica(strategy: Any) -> None:
    if strategy.num_replicas_in_sync > 1:
        raise GradsightError(ONE_REPLICA)


def spans_workers(strategy: Any) -> bool:
    in_sync = strategy.num_replicas_in_sync
    return in_sync > 1 and in_sync > len(strategy.extended.worker_devices)


def _run(
    original: Callable[..., Any], strategy: Any, step: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    if audience.out_of_reach() or not isinstance(strategy.extended, private.MirroredExtended):
        return original(strategy, step, args, kwargs)
    if audience.wants_ops():
        raise GradsightError(ONE_REPLICA)
    outer = this_thread.round
    this = Round(
        functions.current_graph(),
        [[] for _ in strategy.extended.worker_devices],
        strategy.num_replicas_in_sync,
        is_part_of_update=bool(outer and (outer.updating or outer.is_part_of_update)),
    )

    def replica(*args: Any, **kwargs: Any) -> Any:
        this_thread.round, this_thread.replica = this, private.local_replica()
        return step(*args, **kwargs)

    this_thread.round = this
    try:
        result = original(strategy, private.unconverted(replica), args, kwargs)
    finally:
        this_thread.round = outer
    with audience.guard("putting the replicas' steps together"), private.stop_recording():
        for parcel in _joined(this):
            functions.send(parcel)
    return result


def _reduce(
    original: Callable[..., Any],
    extended: Any,
    reduce_op: Any,
    value_destination_pairs: Any,
    options: Any = None,
) -> Any:
    pairs = list(value_destination_pairs)
    results = original(extended, reduce_op, pairs, options)
    this = this_thread.round
    if this and functions.current_graph() is this.graph:
        with audience.guard("reading an all-reduce"):
            is_mean = getattr(reduce_op, "value", reduce_op).upper() == "MEAN"
            local = tf.distribute.get_strategy().experimental_local_results
            for (values, _), result in zip(pairs, results, strict=True):
                given = local(values)[0]
                given = given.values if isinstance(given, tf.IndexedSlices) else given
                this.reductions.setdefault(id(given), Reduction(given, local(result)[0], is_mean))
    return results


def _joined(this: Round) -> list[Parcel]:
    """The first replica's parcels, each with its like from the others."""
    if len({tuple(map(_subject, parcels)) for parcels in this.parcels}) > 1:
        audience.warn(
            "replicas: unlike",
            "the replicas of one strategy.run take different gradients, so they cannot be matched "
            "up and that step is not recorded. Let every replica train the same weights.",
        )
        return []
    applied = {id(w) for x in this.parcels[0] if isinstance(x.note, Update) for w in x.note.weights}
    joined = []
    totalled: set[int] = set()  # the weights whose whole gradient is known from the tapes
    for alike in zip(*this.parcels, strict=True):
        # A note may belong to a trace, and so to later rounds too.
        first, *others = (replace(parcel, note=replace(parcel.note)) for parcel in alike)
        first.others = others
        if isinstance(note := first.note, Backward):
            _total_backward(this, first, note, applied)
            totalled |= _with_gradients(note)
        else:
            _total_update(this, first, note, totalled)
        joined.append(first)
    return joined


def _subject(parcel: Parcel) -> tuple[object, ...]:
    return type(parcel.note), *map(id, parcel.note.weights)


def _with_gradients(note: Backward | Update) -> set[int]:
    pairs = zip(note.weights, note.gradients, strict=False)
    return {id(weight) for weight, place in pairs if place is not None}


def _total_backward(this: Round, parcel: Parcel, note: Backward, applied: set[int]) -> None:
    note.over_replicas = "sum"
    for index, place in enumerate(note.gradients):
        if reduction := _reduction_of(this, parcel, place):
            _set_total(parcel, index, parcel.put(reduction.result))
            note.over_replicas = "mean" if reduction.is_mean else note.over_replicas
        elif this.spans_workers or id(note.weights[index]) not in applied:
            _set_total(parcel, index, None)  # what the optimizer is handed will have to tell


def _total_update(this: Round, parcel: Parcel, note: Update, totalled: set[int]) -> None:
    handed = _with_gradients(note) - totalled
    for index, place in enumerate(note.gradients):
        if not note.sums_replicas:
            _set_total(parcel, index, place)
        elif reduction := _reduction_of(this, parcel, place):
            _set_total(parcel, index, parcel.put(reduction.result))
        elif this.spans_workers:
            _set_total(parcel, index, None)
    if this.spans_workers:
        known = _with_gradients(note)
        _report_unknown([weight for weight in note.weights if id(weight) in handed - known])
        if "loss_scale" not in parcel.scalars:  # unscaling changes them, but not what they mean
            _report_changed([weight for weight in note.weights if id(weight) in handed & known])


def _reduction_of(this: Round, parcel: Parcel, place: Place | None) -> Reduction | None:
    if place is None:
        return None
    given = parcel.tensors[place.values if isinstance(place, SparsePlace) else place]
    return this.reductions.get(id(given))


def _set_total(parcel: Parcel, index: int, total: Place | None) -> None:
    """Let this stand for one weight's gradient, in place of the sum of the replicas' own."""
    for part in parcel.replicas():
        if gradients := list(part.note.gradients):
            gradients[index] = total if part is parcel else None
            part.note.gradients = gradients


def _report_unknown(weights: Sequence[Any]) -> None:
    if weights:
        audience.warn(
            "workers: no total",
            "weight_grad is not recorded, because the optimizer changes each worker's gradients "
            "before they are summed, so that no worker has their true total. Keras 3 does so to "
            "clip, to scale the loss and to accumulate. Record on one worker to see it.",
            weights,
        )


def _report_changed(weights: Sequence[Any]) -> None:
    if weights:
        audience.warn(
            "workers: changed",
            "the gradients are changed between the tape and their sum over the workers, so "
            "weight_grad is the total that the optimizer is handed, after any clipping of yours. "
            "To see it unclipped, all-reduce the tape's gradients first.",
            weights,
        )
