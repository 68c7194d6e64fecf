"""Loads each adapter when the program has imported its framework, and never sooner."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

import wrapt

from gradsight._core.adapter import Adapter, Ranks, Taps
from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from . import launchers

P = TypeVar("P")


class Entry(NamedTuple):
    module: str  # that has the adapter, as `ADAPTER`
    framework: str  # the module whose import brings it into play
    supported: str  # the framework's versions


ENTRIES = [
    Entry("gradsight._adapters.keras.backends.adapter", "keras", "3.16"),
    Entry("gradsight._adapters.tensorflow.session.adapter", "tensorflow", "2.18 to 2.22"),
    Entry("gradsight._adapters.tensorflow.tape.adapter", "tensorflow", "2.18 to 2.22"),
    Entry("gradsight._adapters.torch.adapter", "torch", "2.6 to 2.13"),
    Entry("gradsight._adapters.jax.adapter", "jax", "0.10"),
]
failures: dict[str, str] = {}  # why a framework cannot be watched, by its module


def _load(entry: Entry) -> Adapter | None:
    """None if the adapter cannot be imported, with the reason in `failures`."""
    framework = entry.framework
    try:
        return None if framework in failures else import_module(entry.module).ADAPTER
    except Exception as error:  # noqa: BLE001  # another version may lack or break anything
        found = getattr(sys.modules.get(framework), "__version__", "of an unknown version")
        failures[framework] = (
            f"version {version('gradsight')} cannot work with {framework} {found} "
            f"({type(error).__name__}: {error}), so nothing that {framework} trains is seen. "
            f"Install {framework} {entry.supported}, or a later gradsight."
        )
        return None


def offering(protocol: Callable[..., P]) -> list[P]:
    """The adapters in play that are declared to implement this protocol."""
    loaded: list[Any] = [_load(entry) for entry in ENTRIES if sys.modules.get(entry.framework)]
    return [adapter for adapter in loaded if protocol in type(adapter).__mro__]


def when_in_play(callback: Callable[[Adapter | None], None]) -> None:
    """Call back with each adapter as soon as the program has imported its framework.

    Importing it ourselves would come before the environment variables that a script sets for it.
    """
    for entry in ENTRIES:
        wrapt.register_post_import_hook(lambda _, e=entry: callback(_load(e)), entry.framework)
    for keras in ("keras", "tf_keras"):  # each imports TensorFlow halfway through its own import
        wrapt.register_post_import_hook(_follow_keras, keras)


def _follow_keras(_: object) -> None:
    if install := sys.modules.get("gradsight._adapters.tensorflow.tape.install"):
        install.follow_keras(install.HOOKS.patches)


def for_target(target: object) -> Adapter | None:
    """The adapter that claims the target. None if that may be one that did not load."""
    adapter = next((adapter for adapter in offering(Adapter) if adapter.claims(target)), None)
    if adapter is None and not failures:
        raise GradsightError(
            f"Cannot watch a {type(target).__name__}. Pass an nn.Module, a Keras or Flax model, a "
            "tf.Module, variables, a list of these, or a tf.compat.v1 session. Or pass nothing."
        )
    return adapter


def refusal(message: str) -> GradsightError:
    """The error for a call that no adapter took, with the reasons why any did not load."""
    return GradsightError(" ".join([message, *(f"gradsight {why}" for why in failures.values())]))


def launch() -> Launch:
    """This process's place in its job."""
    asked = (adapter.rank_and_world_size() for adapter in offering(Ranks))
    return launchers.launch(next(filter(None, asked), None))


def tap(value: Any, name: str) -> Any:
    if sys.modules.get("torch") and sys.modules["torch"].compiler.is_compiling():
        _note_compiled_tap(name)
        return value
    for adapter in offering(Taps):
        if (marked := adapter.tap(value, name)) is not None:
            value = marked
    return value


def _note_compiled_tap(name: str) -> None:
    if forward := sys.modules.get("gradsight._adapters.torch.record.forward"):
        forward.note_compiled_tap(name)


# torch.compile calls a function with this mark while it traces, and does not look inside.
vars(_note_compiled_tap)["_dynamo_marked_constant"] = True
