"""One adapter a framework. An adapter is imported only once the user has imported its framework."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any, cast

from gradsight._adapters import launchers
from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from gradsight._core.observer import Adapter
from gradsight._core.snapshot import Objective

# Each adapter's folder, with the module that brings it into play.
_FRAMEWORKS = {
    "keras.backends.adapter": "keras",
    "tensorflow.session.adapter": "tensorflow",
    "tensorflow.tape.adapter": "tensorflow",
    "torch.adapter": "torch",
}
_SUPPORTED = {"keras": "3.16", "tensorflow": "2.18 to 2.22", "torch": "2.6 to 2.13"}

failures: dict[str, str] = {}  # why a framework cannot be watched, by its module


def _load(folder: str) -> Adapter | None:
    """None if the adapter cannot be imported, with the reason in `failures`."""
    framework = _FRAMEWORKS[folder]
    if framework in failures:
        return None
    try:
        return cast(Adapter, import_module(f"{__name__}.{folder}"))
    except Exception as error:  # noqa: BLE001  # another version may lack or break anything
        found = getattr(sys.modules.get(framework), "__version__", "of an unknown version")
        failures[framework] = (
            f"version {version('gradsight')} cannot work with {framework} {found} "
            f"({type(error).__name__}: {error}), so nothing that {framework} trains is seen. "
            f"Install {framework} {_SUPPORTED[framework]}, or a later gradsight."
        )
        return None


def in_play() -> list[Adapter]:
    imported = (folder for folder, module in _FRAMEWORKS.items() if sys.modules.get(module))
    return list(filter(None, map(_load, imported)))


def refusal(message: str) -> GradsightError:
    """For what no adapter has taken, which may be because the right one did not load."""
    return GradsightError(" ".join([message, *(f"gradsight {why}" for why in failures.values())]))


def tap(value: Any, name: str) -> None:
    if sys.modules.get("torch") and sys.modules["torch"].compiler.is_compiling():
        _note_compiled_tap(name)
        return
    for adapter in in_play():
        adapter.tap(value, name)


def _note_compiled_tap(name: str) -> None:
    if pytorch := sys.modules.get(f"{__name__}.torch.adapter"):
        pytorch.note_compiled_tap(name)


# torch.compile calls a function with this mark while it traces, and does not look inside.
vars(_note_compiled_tap)["_dynamo_marked_constant"] = True


def for_target(target: object) -> Adapter | None:
    """None if it may belong to an adapter that did not load."""
    adapter = next((adapter for adapter in in_play() if adapter.claims(target)), None)
    if adapter is None and not failures:
        raise GradsightError(
            f"Cannot watch a {type(target).__name__}. Pass a Keras model, a tf.Module, an "
            "nn.Module, variables, a list of these, or a tf.compat.v1 session."
        )
    return adapter


def launch() -> Launch:
    """This process's place in its job. An adapter may offer `rank_and_world_size()`."""
    asked = (getattr(adapter, "rank_and_world_size", lambda: None)() for adapter in in_play())
    return launchers.launch(next(filter(None, asked), None))


def objectives_in_graph(graph_or_op: Any) -> list[Objective] | None:
    """Read without running anything. None for what is not a graph or a part of one."""
    if "tensorflow" not in sys.modules or not _load("tensorflow.session.adapter"):
        return None
    return import_module(f"{__name__}.tensorflow.session.adapter").objectives(graph_or_op)


def gradients_in_graph(loss: Any, tensors: Sequence[Any]) -> list[Any | None]:
    if "tensorflow" not in sys.modules or not _load("tensorflow.session.adapter"):
        raise refusal("gs.gradients is for a TensorFlow graph. Use gs.snapshot elsewhere.")
    return import_module(f"{__name__}.tensorflow.session.adapter").gradients(loss, tensors)


def when_in_play(callback: Callable[[Adapter | None], None]) -> None:
    """Call back with each adapter as soon as the program has imported its framework.

    Importing it ourselves would come before the environment variables that a script sets for it.
    """
    import wrapt

    def hook(folder: str) -> Callable[[object], None]:
        return lambda _: callback(_load(folder))

    for folder, module in _FRAMEWORKS.items():
        wrapt.register_post_import_hook(hook(folder), module)
    for keras in ("keras", "tf_keras"):  # either may finish loading after TensorFlow does
        wrapt.register_post_import_hook(_follow_keras, keras)


def _follow_keras(_: object) -> None:
    if tf_eager := sys.modules.get(f"{__name__}.tensorflow.tape.adapter"):
        tf_eager.follow_keras()
