"""The benchmark's training runs. Each file in the folder of a set adds some."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

# Stands where `gs.watch(target)` would, with a folder chosen and every other option at its default.
Watch = Callable[[Any], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Case:
    """`train(watch, faulty)` trains, and returns an error on held-out data.

    That error is lower for a better model, and is measured alike for a fault and its repaired twin.
    """

    name: str
    train: Callable[..., float]
    code: str | None = None  # of the planted fault. None for a healthy run, which has no twin
    place: str | None = None  # a pattern that the finding's name should match, if there is one
    is_certain: bool = False  # from the structure alone, so the twin need not do better
    repair: str = ""  # words for what the twin does, which the printed fix should have


_cases: dict[str, Case] = {}


def faulty(code: str, place: str | None = None, **traits: Any) -> Callable[..., Any]:
    """For a function `train(watch, faulty)`."""
    return lambda train: _register(train, code=code, place=place, **traits)


def healthy(train: Callable[[Watch], float]) -> Callable[..., float]:
    """For a function `train(watch)`."""
    return _register(train)


def _register(train: Callable[..., float], **traits: Any) -> Callable[..., float]:
    group, file = train.__module__.split(".")[-2:]
    name = f"{group}.{file}.{train.__name__}"
    _cases[name] = Case(name, train, **traits)
    return train


def files(group: str) -> list[str]:
    return sorted(path.stem for path in (Path(__file__).parent / group).glob("[a-z]*.py"))


def cases_in(group: str, file: str) -> list[Case]:
    import_module(f"benchmarks.diagnosis.{group}.{file}")
    return [case for name, case in _cases.items() if name.startswith(f"{group}.{file}.")]
