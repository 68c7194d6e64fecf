"""The ways of training the reference network. Each file in modes/ adds some."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

MODES = {}


@dataclass
class Mode:
    """`train(watch)` runs the reference's steps from its initial weights inside `watch(target)`.

    It returns the weights by the reference's names, before the first step and after each, with
    None where it cannot look.
    """

    train: Callable
    names: dict[str, str] = field(default_factory=dict)  # where they differ from the reference's
    exact: bool = False  # no compiler stands between a watched run and an unwatched one
    micro_batches: int = 1
    tolerance: float = 1e-5


def mode(name, **traits):
    def register(train):
        MODES[name] = Mode(train, **traits)
        return train

    return register


def all_modes():
    for file in sorted((Path(__file__).parent / "modes").glob("*.py")):
        # Keras has one backend a process. See tests/adapters/keras for the others.
        if (file.stem == "keras_backends") == (os.environ["KERAS_BACKEND"] != "tensorflow"):
            import_module(f"tests.conformance.modes.{file.stem}")
    return MODES
