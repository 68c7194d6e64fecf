"""Runs a jaxpr that has marks, so that it also gives their events."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from gradsight._core.tensors import Array
from . import compat, device
from .harvest import Event, Harvest, Loop

MOST_STACKED = 2**30  # bytes of tensors, from all the steps of one call


class _TooLong(Exception):
    """Ends a trace."""


class _Slot(NamedTuple):
    """Where a vector lies among all the numbers of a run."""

    start: int
    shape: tuple[int, ...]


@jax.tree_util.register_static
@dataclass(eq=False)
class _Plan:
    """Passes through `jit`. In its events, slots and places stand for numbers and tensors."""

    events: list[tuple[Event, tuple[int, ...]]]  # in order, each with its turn in every scan

    @cached_property
    def updates(self) -> int:
        return sum(event.what == "apply" for event, _ in self.events)


@dataclass(eq=False)
class Report:
    """What one run of a program gave. To read its events is to wait for the device."""

    plan: _Plan
    numbers: Any  # one array, since each further result makes a call slower
    tensors: Sequence[Any]
    is_recorded: bool
    origin: Any = None  # by which it can be taken again

    def is_ready(self) -> bool:
        return isinstance(self.numbers, np.ndarray) or self.numbers.is_ready()

    def events(self) -> Iterator[Event]:
        numbers: Array = np.asarray(self.numbers, np.float64)
        for event, turns in self.plan.events:
            vector = None
            if slot := event.numbers:
                end = slot.start + math.prod(slot.shape)
                vector = numbers[slot.start : end].reshape(slot.shape)[turns]
            tensors = [_turn_of(self.tensors[place], turns) for place in event.tensors]
            yield Event(event.note, event.what, vector, tensors)


def _turn_of(stacked: Any, turns: tuple[int, ...]) -> Any:
    if not turns:
        return stacked
    return (stacked if device.on_device(stacked) else np.asarray(stacked))[turns]


def packed(events: list[Event | Loop]) -> tuple[_Plan, Any, list[Any]]:
    """The events as results of a jitted function: a plan, all numbers, and all tensors."""
    vectors: list[Any] = [np.zeros(1, np.float32)]
    tensors: list[Any] = []

    def placed(each: Event | Loop) -> list[tuple[Event, tuple[int, ...]]]:
        if isinstance(each, Loop):
            inner = [pair for event in each.events for pair in placed(event)]
            return [(event, (turn, *turns)) for turn in each.turns for event, turns in inner]
        slot, places = None, range(len(tensors), len(tensors) + len(each.tensors))
        if each.numbers is not None:
            slot = _Slot(sum(vector.size for vector in vectors), each.numbers.shape)
            vectors.append(each.numbers.ravel())
        tensors.extend(each.tensors)
        return [(Event(each.note, each.what, slot, places), ())]

    plan = _Plan([pair for each in events for pair in placed(each)])
    return plan, jnp.concatenate(vectors) if vectors[1:] else vectors[0], tensors


class Program:
    """A jitted function's jaxpr. Each of its forms is compiled when it is first needed."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.jaxpr, self.name = options["jaxpr"], options["name"]
        self.donated = tuple(
            i for i, is_donated in enumerate(options["donated_invars"]) if is_donated
        )
        self.hidden: set[str] = set()  # the primitives inside which it takes a step
        self.is_too_long = False  # it takes so many steps that their tensors would not fit
        self.updates = 1  # in one run, once that is known
        self._options = options
        self._forms: dict[tuple[bool, bool], Any] = {}

    def run(
        self, args: Sequence[Any], is_recorded: bool, donates: bool = True
    ) -> tuple[list[Any], Report]:
        is_recorded &= not self.is_too_long
        if (key := (is_recorded, donates and bool(self.donated))) not in self._forms:
            self._forms[key] = self._jitted(*key)
        try:
            outputs, *harvested = self._forms[key](*args)
        except _TooLong:
            self.is_too_long = True
            return self.run(args, False, donates)
        self.updates = max(harvested[0].updates, 1)
        return outputs, Report(harvested[0], harvested[1], harvested[2], is_recorded)

    def _jitted(self, is_recorded: bool, donates: bool) -> Any:
        def step(*args: Any) -> Any:
            harvest = Harvest(is_recorded, self.hidden)
            outputs = harvest.evaluate(self.jaxpr.jaxpr, self.jaxpr.consts, args)
            plan, numbers, tensors = packed(harvest.events(outputs))
            if plan.updates > 1 and sum(4 * jnp.size(each) for each in tensors) > MOST_STACKED:
                raise _TooLong
            return outputs, plan, numbers, tensors

        step.__name__ = step.__qualname__ = self.name
        options: dict[str, Any] = {"compiler_options": dict(self._options["compiler_options_kvs"])}
        if any(given := compat.shardings(self._options["in_shardings"])):
            options["in_shardings"] = tuple(given)
        if any(given := compat.shardings(self._options["out_shardings"])):
            options["out_shardings"] = given, None, None, None
        return jax.jit(step, donate_argnums=self.donated if donates else (), **options)
