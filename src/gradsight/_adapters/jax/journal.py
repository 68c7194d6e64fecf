"""Keeps the arguments of recent runs, so that a step that went wrong can be taken again.

Arrays never change, so to hold them costs nothing. But a donated one is gone after the call. Those
are copied now and then, and otherwise made again by running the calls since.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import numpy as np

from gradsight._core.tensors import INPUT, TARGET, Array
from . import compat
from .programs import Program, Report

_LONGEST_CHAIN = 64  # calls between two copies
_MOST_BYTES = 2**30  # of donated arguments that are copied, and of batches that are held


class _Made(NamedTuple):
    """Stands for a donated argument, which an earlier call returned."""

    by: "Call"
    place: int  # among its outputs


@dataclass(eq=False)
class Call:
    """One run of a program, with its arguments."""

    program: Program
    _args: list[Any]
    depth: int = 0  # calls since the last copy
    nbytes: int = 0  # that it and the calls before it hold

    def given(self) -> list[Any]:
        """The arguments that it holds as they were."""
        return [each for each in self._args if not isinstance(each, _Made)]

    def arguments(self) -> list[Any]:
        """New arrays for the donated ones, so that the caller may donate them."""
        chain = [self]
        while source := next((x.by for x in chain[-1]._args if isinstance(x, _Made)), None):
            chain.append(source)
        outputs: list[Any] = []
        for call in reversed(chain):
            args = [outputs[x.place] if isinstance(x, _Made) else x for x in call._args]
            args = _with_copies(args, call.program.donated)
            outputs = [] if call is self else call.program.run(args, False)[0]
        return args


class Journal:
    def __init__(self) -> None:
        self._latest: Call | None = None
        self._outputs: Sequence[Any] = ()  # of the latest call, which keeps their ids theirs

    def before(self, program: Program, args: Sequence[Any]) -> Call | None:
        """Note a call that is about to run. None if there is too much to copy."""
        kept = [x.copy() if type(x) is np.ndarray else x for x in args]  # a loader may reuse it
        call, latest = Call(program, kept), self._latest
        if not program.donated:
            return call
        places = {id(each): place for place, each in enumerate(self._outputs)}
        goes_on = latest and latest.depth < _LONGEST_CHAIN and latest.nbytes < _MOST_BYTES
        carried = [i for i in program.donated if id(args[i]) in places] if goes_on else []
        if latest and carried:
            for place in carried:
                kept[place] = _Made(latest, places[id(args[place])])
            call.depth = latest.depth + 1
            call.nbytes = latest.nbytes + sum(getattr(x, "nbytes", 0) for x in kept)
        if len(carried) < len(program.donated):
            others = [i for i in program.donated if not isinstance(kept[i], _Made)]
            if sum(getattr(args[i], "nbytes", 0) for i in others) > _MOST_BYTES:
                return None
            kept[:] = _with_copies(kept, others)
        return call

    def after(self, call: Call | None, outputs: Sequence[Any]) -> None:
        if call is None or call.program.donated:
            self._latest, self._outputs = call, outputs if call else ()


def _with_copies(args: list[Any], places: Sequence[int]) -> list[Any]:
    chosen = [place for place in places if isinstance(args[place], jax.Array)]
    copies = dict(
        zip(chosen, jax.device_put([args[i] for i in chosen], may_alias=False), strict=True)
    )
    return [copies.get(place, each) for place, each in enumerate(args)]


def batch_of(report: Report, call: Call) -> dict[str, Array]:
    """What the model and the loss were given. What those lack is sought among the arguments."""
    given = [each for each in report.events() if each.what == "given"]
    batch = {x.note.call.path + x.note.part: np.array(x.tensors[0]) for x in given}
    passes = sum(event.what == "end" for event, _ in report.plan.events)
    if (TARGET in batch and len(batch) > 1) or passes > 1:
        return batch
    found = _last_of_one_length(call.given())
    if batch:
        first = next(iter(batch.values()))
        alike = (each for each in found if len(each) == len(first))
        found = [first, *(x for x in alike if not np.array_equal(x, first, equal_nan=True))]
    return dict(zip((INPUT, TARGET), map(np.array, found), strict=False)) | batch


def _last_of_one_length(args: list[Any]) -> list[Any]:
    """Up to two arrays. A step usually takes its state first, and its batch last."""
    arrays = [each for each in args if np.ndim(each) and not compat.is_key(each)]
    return list(takewhile(lambda x: len(x) == len(arrays[-1]), reversed(arrays)))[:2][::-1]
