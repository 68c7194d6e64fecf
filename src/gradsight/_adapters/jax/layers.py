"""Marks what Flax's modules give, and what is tapped, while a loss is being traced."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import numpy as np

from gradsight._adapters.settings import settings_of
from gradsight._adapters.vocabulary import class_facts
from gradsight._capture.names import parts_of
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.guard import Guard
from gradsight._core.source import live_frames, locals_of
from gradsight._core.tensors import INPUT, OUTPUT
from gradsight._core.walk import reachable
from .compat import GRAD_FRAME, is_float, is_key
from .marks import CallNote, PartNote, Root, mark, path_of


class _Thread(threading.local):
    marker: "Marker | None" = None


this_thread = _Thread()


class Marker:
    """Names and marks the modules' calls of one differentiation."""

    def __init__(self, guard: Callable[[str], Guard]) -> None:
        self.guard = guard
        self._open: list[tuple[Root, str, Any]] = []  # the calls under way, with their modules
        self._makers: dict[int, tuple[PartNote, Any]] = {}  # by the id of a marked output
        self._places: dict[int, tuple[Root, str, Any]] = {}  # by the id of an NNX module
        self._calls: Counter[tuple[Root, str]] = Counter()
        self._latest: tuple[Root, str] | None = None

    @contextmanager
    def active(self, patches: Patches) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(temporarily(this_thread, marker=self))
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(self._call_linen))
            if nnx := sys.modules.get("flax.nnx"):  # it has no interceptors
                for each in reachable([nnx.Module], type.__subclasses__):
                    if "__call__" in vars(each) and not patches.has(each, "__call__"):
                        patches.wrap(each, "__call__", _call_nnx)
            yield

    def outputs(self, note: CallNote, result: Any) -> Any:
        """The result, with each of its floats marked."""
        marked = {}
        for part, value in parts_of(result, _as_float).items():
            [marked[id(value)]] = mark(part_note := PartNote(note, part), "output", value)
            maker = self._makers.get(id(value), (part_note,))[0]  # it may only hand a result on
            self._makers[id(marked[id(value)])] = maker, marked[id(value)]
        return jax.tree.map(lambda leaf: marked.get(id(leaf), leaf), result) if marked else result

    def makers_of(self, given: Any) -> list[PartNote]:
        arrays = parts_of(given, _as_array).values()
        return [self._makers[id(each)][0] for each in arrays if id(each) in self._makers]

    def call(self, place: tuple[Root, str, Any], run: Callable[[], Any], given: Any) -> Any:
        root, path, module = place
        if not path and not self._open:
            with self.guard("marking a model's input"):
                note = CallNote(INPUT, root)
                for part, value in parts_of([x for x in given if x is not None], _as_array).items():
                    mark(part_note := PartNote(note, part), "given", value)
                    self._makers[id(value)] = part_note, value
        self._latest = None
        with temporarily(self, _open=[*self._open, place]):
            result = run()
        if self._latest == (root, path):  # it wraps another call of itself, which has been marked
            return result
        self._latest = root, path
        self._calls[root, path] += 1
        with self.guard(f"marking the output of {path!r}"):
            facts = class_facts(module.__class__, ("flax.",), "__call__", None)
            known = vars(module)
            note = CallNote(path or OUTPUT, root, facts, settings_of(known), self.makers_of(given))
            if facts.role == "batch_norm":
                note.settings["decay"] = known.get("momentum")
            return self.outputs(note, result)
        return result

    def _call_linen(self, run: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, place = context.module, None
        is_call = context.method_name == "__call__" or not self._open
        if is_call and context.method_name != "setup" and module.scope is not None:
            with self.guard("naming a module"):
                is_root = not (self._open and module.path) and not self._is_inside(module)
                root = _linen_root(module) if is_root else self._open[-1][0]
                place = root, "/".join(module.path), module
        call = partial(run, *args, **kwargs)
        return self.call(place, call, [*args, *kwargs.values()]) if place else call()

    def _is_inside(self, module: Any) -> bool:
        """A root's method may call another of its own, and a lifted transform calls a copy."""
        return bool(self._open) and isinstance(self._open[-1][2], type(module))

    def place_of(self, module: Any) -> tuple[Root, str, Any]:
        if id(module) not in self._places:
            self._adopt(*(self._original_of(module) or _nnx_root(module)))
        return self._places[id(module)]

    def _adopt(self, top: Any, root: Root, start: str) -> None:
        for path, each in sys.modules["flax.nnx"].iter_modules(top):
            name = "/".join(filter(None, [start, *map(str, path)]))
            self._places.setdefault(id(each), (root, name, each))

    def _original_of(self, module: Any) -> tuple[Any, Root, str] | None:
        """A transform calls a copy. It stands for a module like it, below the open call.

        That is a stacked one, of which a scan takes slices, or else the least called so far.
        """
        if not self._open:
            return None
        (root, outer, _), own, ranks = self._open[-1], _nnx_shapes(module), {}
        for its_root, path, each in self._places.values():
            if its_root is root and path.startswith(outer) and type(each) is type(module):
                shapes = {x: root.weights.get(f"{path}/{x}", ()) for x in own}
                if all(shapes[x][len(shapes[x]) - len(own[x]) :] == own[x] for x in own):
                    ranks[path] = shapes == own, self._calls[root, path]
        return (module, root, min(ranks, key=ranks.__getitem__)) if ranks else None


def _call_nnx(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    call, place = partial(original, module, *args, **kwargs), None
    if marker := this_thread.marker:
        with marker.guard("naming a module"):
            place = marker.place_of(module)
    return marker.call(place, call, [*args, *kwargs.values()]) if marker and place else call()


def _linen_root(module: Any) -> Root:
    return Root(type(module).__name__, _shapes(module.variables.get("params", {})))


def _nnx_root(module: Any) -> tuple[Any, Root, str]:
    """The largest module on the stack that holds this one. A loss may call a model's parts."""
    nnx = sys.modules["flax.nnx"]
    frames = takewhile(lambda frame: frame.f_code.co_name != GRAD_FRAME, live_frames())
    held = {id(x): x for frame in frames for x in locals_of(frame).values()}
    models = (x for x in [module, *held.values()] if isinstance(x, nnx.Module))
    members = [(x, [each for _, each in nnx.iter_modules(x)]) for x in models]
    holders = (pair for pair in members if any(each is module for each in pair[1]))
    top = max(holders, key=lambda pair: len(pair[1]))[0]
    return top, Root(type(top).__name__, _nnx_shapes(top)), ""


def _nnx_shapes(module: Any) -> dict[str, tuple[int, ...]]:
    nnx = sys.modules["flax.nnx"]
    return _shapes(nnx.state(module, nnx.Param))


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    return {path_of(path): jax.numpy.shape(x) for path, x in jax.tree.leaves_with_path(tree)}


def _as_array(thing: Any) -> Any | None:
    is_array = isinstance(thing, jax.Array | np.ndarray) and thing.ndim
    return thing if is_array and not is_key(thing) else None


def _as_float(thing: Any) -> Any | None:
    return thing if isinstance(thing, jax.Array) and is_float(thing) else None


def tap(value: Any, name: str) -> Any:
    marker = this_thread.marker
    if marker is None or _as_float(value) is None:
        return value
    return marker.outputs(CallNote(name), value)
