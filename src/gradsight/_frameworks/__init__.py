"""One adapter a framework. An adapter is imported only once the user has imported its framework."""

import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, cast

from gradsight._core.errors import GradsightError
from gradsight._core.launch import Launch
from gradsight._core.observer import Adapter
from gradsight._core.snapshot import Objective
from gradsight._frameworks import launchers

# Each adapter's folder, with the module that brings it into play.
_FRAMEWORKS = {
    "keras_backends": "keras",
    "tf_graph": "tensorflow",
    "tf_eager": "tensorflow",
    "pytorch": "torch",
}


def _load(folder: str) -> Adapter:
    return cast(Adapter, import_module(f"{__name__}.{folder}"))


def in_play() -> Iterator[Adapter]:
    return (_load(folder) for folder, module in _FRAMEWORKS.items() if module in sys.modules)


def tap(value: Any, name: str) -> None:
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        # torch.compile follows an import statement, and would break its graph at `in_play`.
        from gradsight._frameworks.pytorch.forward import note_compiled_tap

        note_compiled_tap(name)
        return
    for adapter in in_play():
        adapter.tap(value, name)


def for_target(target: object) -> Adapter:
    for adapter in in_play():
        if adapter.claims(target):
            return adapter
    raise GradsightError(
        f"Cannot watch a {type(target).__name__}. Pass a Keras model, a tf.Module, an nn.Module, "
        "variables, a list of these, or a tf.compat.v1 session."
    )


def launch() -> Launch:
    """This process's place in its job. An adapter may offer `rank_and_world_size()`."""
    asked = (getattr(adapter, "rank_and_world_size", lambda: None)() for adapter in in_play())
    return launchers.launch(next(filter(None, asked), None))


def objectives_in_graph(graph_or_op: Any) -> list[Objective] | None:
    """Read without running anything. None for what is not a graph or a part of one."""
    if "tensorflow" not in sys.modules:
        return None
    return import_module(f"{__name__}.tf_graph").objectives(graph_or_op)


def gradients_in_graph(loss: Any, tensors: Sequence[Any]) -> list[Any | None]:
    if "tensorflow" not in sys.modules:
        raise GradsightError("gs.gradients is for a TensorFlow graph. Use gs.snapshot elsewhere.")
    return import_module(f"{__name__}.tf_graph").gradients(loss, tensors)


def when_in_play(callback: Callable[[Adapter], None]) -> None:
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
    if tf_eager := sys.modules.get(f"{__name__}.tf_eager"):
        tf_eager.follow_keras()
