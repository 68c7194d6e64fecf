"""Turns the calls of one backward pass into named tensors, and says which layers are missing."""

from collections import Counter
from collections.abc import Iterator

from gradsight._core.errors import listing
from gradsight._core.observer import Draft, Observer
from gradsight._core.tensors import INPUT, OUTPUT, TARGET, Tensor
from gradsight._frameworks.keras import layers
from gradsight._frameworks.tf_eager.names import Names
from gradsight._frameworks.tf_eager.parcels import Backward, Call, Output, Parcel


def draft_of(parcel: Parcel, note: Backward, names: Names, observer: Observer) -> Draft:
    draft = observer.draft()
    scale = float(parcel.scalars.get("scale", 1))
    named: dict[int, str] = {}
    for name, call, output in _in_forward_order(note, names):
        named[id(output)] = name
        if not observer.wants_name(name):
            continue
        axis = output.feature_axis
        draft.add(Tensor(name, "activation", parcel.get(output.value), axis))
        if output.gradient is not None:
            draft.add(Tensor(name, "activation_grad", parcel.get(output.gradient), axis, scale))
        if call is not None:
            facts = (
                call.facts if isinstance(call.subject, str) else layers.layer_facts(call.subject)
            )
            inputs = [named[id(feed)] for feed in call.fed_by if id(feed) in named]
            observer.describe(name, **facts, inputs=inputs)
    _report_missing(note, names, observer)
    return draft


def _in_forward_order(note: Backward, names: Names) -> Iterator[tuple[str, Call | None, Output]]:
    """A model's call ends after those of its layers, so its input is moved ahead of them."""
    calls: Counter[str] = Counter()
    losses = sum(call.subject is TARGET for call in note.calls)
    waiting: list[tuple[str, Call | None, Output]] = []
    for call in note.calls:
        name = call.subject if isinstance(call.subject, str) else names.of(call.subject)
        if name is None:
            continue
        calls[name] += 1
        repeat = f"#{calls[name]}" if calls[name] > 1 else ""
        outputs = [out for out in call.outputs if _is_worth_a_name(out, call)]
        if names.is_root(call.subject):
            yield from ((name + INPUT + repeat + x.part, None, x) for x in call.inputs)
            name += OUTPUT
        elif call.subject is TARGET and losses > 1:
            repeat = f":{calls[name] - 1}"
        waiting += [(name + repeat + output.part, call, output) for output in outputs]
        if call.outermost or names.is_root(call.subject):
            yield from waiting
            waiting = []
    yield from waiting


def _is_worth_a_name(output: Output, call: Call) -> bool:
    """Logits belong to the head, and only where the loss has read them in place of its output."""
    if not output.is_logits:
        return True
    return output.gradient is not None and not layers.is_model(call.subject)


def _report_missing(note: Backward, names: Names, observer: Observer) -> None:
    reached = {
        names.of(call.subject)
        for call in note.calls
        if not isinstance(call.subject, str)
        and any(output.gradient is not None for output in call.outputs)
    }
    trained = [w for w, g in zip(note.weights, note.gradients, strict=True) if g is not None]
    missing = [name for name in map(names.owner, trained) if name not in reached]
    missing += [name if isinstance(name, str) else names.of(name) for name in note.hidden]
    wanted = [name for name in dict.fromkeys(missing) if name and observer.wants_name(name)]
    if new := [name for name in wanted if name not in names.reported]:
        names.reported.update(new)
        observer.warn(
            f"not captured: {new}",
            f"the activations of {listing(new, 20)} are not captured, or not their gradients. "
            "A layer is out of the tape's sight inside tf.while_loop, tf.cond, tf.recompute_grad "
            "or a tf.function of its own, and when its weights are used without calling it. "
            "Weights and their gradients are still recorded. Call the layer directly under the "
            "tape, or mark its result with gs.tap.",
        )
