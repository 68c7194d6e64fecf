"""The benchmark's training runs. Each file in `tuning/` and `held_out/` adds some."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

# Stands where `gs.watch(target)` would, with a folder chosen and every other option at its default.
Watch = Callable[[Any], AbstractContextManager[Any]]
HALVES = ("tuning", "held_out")


@dataclass(frozen=True)
class Case:
    """`train(watch, faulty)` seeds itself, trains, and returns an error on held-out data.

    That error is lower for a better model, and is measured alike for a fault and its repaired twin.
    """

    name: str
    half: str
    train: Callable[..., float]
    code: str | None = None  # of the planted fault. None for a healthy run, which has no twin
    place: str | None = None  # a pattern that the finding's name should match, if there is one
    is_certain: bool = False  # from the structure alone, so the twin need not do better


_cases: dict[str, Case] = {}


def faulty(code: str, place: str | None = None, is_certain: bool = False) -> Callable[..., Any]:
    """For a function `train(watch, faulty)`."""
    return lambda train: _register(train, code=code, place=place, is_certain=is_certain)


def healthy(train: Callable[[Watch], float]) -> Callable[..., float]:
    """For a function `train(watch)`."""
    return _register(train)


def _register(train: Callable[..., float], **traits: Any) -> Callable[..., float]:
    half, file = train.__module__.split(".")[-2:]
    name = f"{half}.{file}.{train.__name__}"
    _cases[name] = Case(name, half, train, **traits)
    return train


def files(half: str) -> list[str]:
    return sorted(path.stem for path in (Path(__file__).parent / half).glob("[a-z]*.py"))


def cases_in(half: str, file: str) -> list[Case]:
    import_module(f"benchmarks.diagnosis.{half}.{file}")
    return [case for name, case in _cases.items() if name.startswith(f"{half}.{file}.")]
