"""Notes what each layer, tap and loss gives on a recorded step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradsight._adapters.keras import layers
from gradsight._adapters.keras.backends import compat
from gradsight._adapters.keras.backends.notes import Call, Output
from gradsight._adapters.keras.compat import shared_calls
from gradsight._core.tensors import TARGET

if TYPE_CHECKING:
    from gradsight._adapters.keras.backends.capture import Capture


class Forward:
    def __init__(self, capture: "Capture", wants: Callable[[Any], bool]) -> None:
        self._capture, self._wants = capture, wants
        self._open = [Call(None)]  # the calls under way, below one that gathers the outermost
        # By `id`. Each entry holds its tensor, so that no other can take that id.
        self._makers: dict[int, tuple[Any, Output]] = {}
        self._logits: dict[int, tuple[Any, Output]] = {}

    def hook(self) -> None:
        self._capture.hook(*compat.layer_call(), self._call_layer)
        self._capture.hook(compat.keras().Loss, "__call__", self._call_loss)
        for function in compat.squashing_functions():
            self._capture.hook(*function, self._squash)

    def take(self) -> list[Call]:
        """The outermost calls since the last time."""
        calls, self._open[0].calls = self._open[0].calls, []
        self._makers, self._logits = {}, {}
        return calls

    def tap(self, value: Any, name: str) -> None:
        call = Call(name)
        self._open[-1].calls.append(call)
        if self._capture.is_differentiating() and self._wants(name):
            self._note_outputs(call, value, None)

    def _call_layer(
        self, original: Callable[..., Any], layer: Any, /, *args: Any, **kw: Any
    ) -> Any:
        if layers.is_opaque(self._open[-1].subject):
            with self._capture.aside():
                return original(layer, *args, **kw)
        call = Call(layer)
        self._open[-1].calls.append(call)
        self._open.append(call)
        try:
            result = original(layer, *args, **kw)
        finally:
            self._open.pop()
        with self._capture.observer.guard(f"capturing the output of {layer.name!r}"):
            _number_as_written(call)
            if self._capture.is_differentiating() and self._wants(layer):
                given = args[0] if args else next(iter(kw.values()), None)
                if layers.is_model(layer):
                    call.inputs = self._values(given)
                return self._note_outputs(call, result, given)
        return result

    def _squash(self, original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        """Logits are followed before it is known whether they are a head's."""
        layer, logits = self._open[-1].subject, None
        with self._capture.observer.guard("capturing logits"):
            is_activation = "activation" in layers.layer_facts(layer) and not layers.is_opaque(
                layer
            )
            if is_activation and self._capture.is_differentiating() and self._wants(layer):
                x, logits = self._follow(":logits", x)
        result = original(x, *args, **kwargs)
        if logits:
            self._logits[id(result)] = result, logits
        return result

    def _call_loss(self, original: Callable[..., Any], loss: Any, /, *args: Any, **kw: Any) -> Any:
        with self._capture.observer.guard("capturing the targets"):
            if len(self._open) == 1 and self._capture.is_differentiating():
                given = dict(zip(("y_true", "y_pred"), args, strict=False)) | kw
                call = Call(TARGET, facts=layers.loss_facts(loss))
                call.outputs = self._values(given.get("y_true"))
                call.fed_by = self._makers_of(given.get("y_pred"))
                for output in call.fed_by:
                    output.read_as_probability |= "crossentropy" in call.facts["loss"].lower()
                self._open[0].calls.append(call)
        return original(loss, *args, **kw)

    def _note_outputs(self, call: Call, result: Any, given: Any) -> Any:
        call.fed_by = self._makers_of(given)
        ranks = [tensor.ndim for tensor in _parts(given).values()][:1]
        followed = {}
        for part, tensor in _parts(result).items():
            onward, output = self._follow(part, tensor)
            _, maker = self._makers.get(id(tensor), (None, output))
            inherits = call.fed_by and ranks == [tensor.ndim]
            axis = call.fed_by[0].feature_axis if inherits else -1
            if call.calls and maker is not output:  # it hands on what a sublayer made
                axis = maker.feature_axis
            output.feature_axis = layers.feature_axis(call.subject, axis) if tensor.ndim > 2 else -1
            _, output.logits = self._logits.pop(id(tensor), (None, None))
            self._makers[id(onward)] = onward, maker if layers.is_model(call.subject) else output
            call.outputs.append(output)
            if onward is not tensor:
                followed[id(tensor)] = onward
        if not followed:
            return result
        return compat.keras().tree.map_structure(lambda x: followed.get(id(x), x), result)

    def _follow(self, part: str, tensor: Any) -> tuple[Any, Output]:
        output = Output(part, self._capture.box(tensor), self._capture.box())
        return self._capture.follow(tensor, output.gradient), output

    def _values(self, structure: Any) -> list[Output]:
        box = self._capture.box
        return [Output(part, box(tensor), box()) for part, tensor in _parts(structure).items()]

    def _makers_of(self, structure: Any) -> list[Output]:
        known = (self._makers.get(id(tensor)) for tensor in _parts(structure).values())
        return [entry[1] for entry in known if entry]


def _number_as_written(model: Call) -> None:
    """A Functional model may run a shared layer's second call before its first."""
    for layer, places in shared_calls(model.subject):
        slots = [slot for slot, call in enumerate(model.calls) if call.subject is layer]
        if len(slots) == len(places):
            written = [model.calls[slots[places.index(place)]] for place in sorted(places)]
            for slot, call in zip(slots, written, strict=True):
                model.calls[slot] = call


def _parts(structure: Any) -> dict[str, Any]:
    keras = compat.keras()
    parts = {
        "".join(f":{key}" for key in path): leaf
        for path, leaf in keras.tree.flatten_with_path(structure)
        if keras.ops.is_tensor(leaf)
    }
    is_single = len(parts) == 1 and not isinstance(structure, dict)
    return {"": parts.popitem()[1]} if is_single else parts
