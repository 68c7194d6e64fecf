"""Puts the hooks in place, and sends each jaxpr that has marks, and each eager mark, on its way."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import wrapt

from gradsight._capture.hook_set import HookSet
from gradsight._capture.patches import Original, Patches, temporarily
from gradsight._core.errors import listing
from gradsight._core.guard import is_own_code
from . import compat, marks, optimizers, passes
from .harvest import Harvest, marks_in
from .journal import Journal
from .listener import JaxListener
from .marks import OF_THE_STEP, What
from .programs import Program, Report, packed

HOOKS: HookSet[JaxListener] = HookSet()
_MOST_PROGRAMS = 64  # kept compiled. A loop may make a new jitted function at each step
_programs: dict[Any, Program] = {}  # by jaxpr and options, the latest last


class _Thread(threading.local):
    is_ours = False  # we are running a program, or reading a report
    eager_pass: bool | None = None  # while one is under way: whether it is recorded
    donates = True

    def __init__(self) -> None:
        self.journal = Journal()


this_thread = _Thread()


def install(patches: Patches) -> None:
    patches.wrap(*compat.VJP, partial(passes.differentiate, HOOKS))
    patches.wrap(*compat.RUN_JAXPR, _run)
    patches.replace(marks, "on_eager_mark", [_note_eagerly])
    patches.callback(_programs.clear)
    patches.callback(this_thread.__init__)  # type: ignore[misc]
    is_open = [True]
    patches.callback(is_open.clear)

    def hook_optax(optax: Any) -> None:
        if is_open:
            optimizers.hook(HOOKS, patches, optax)
            passes.hook_losses(patches, optax)

    def hook_equinox(equinox: Any) -> None:
        if is_open:
            patches.wrap(equinox, "apply_updates", partial(optimizers.apply, HOOKS))

    wrapt.register_post_import_hook(hook_optax, "optax")
    wrapt.register_post_import_hook(hook_equinox, "equinox")
    if compat.has_started():
        jax.clear_caches()  # what was traced before has no marks, or is called past our hook


def _run(original: Original, *args: Any, **options: Any) -> Any:
    """In the place of the function by which JAX runs a jitted function's jaxpr."""
    found = marks_in(options["jaxpr"].jaxpr)
    if not found or this_thread.is_ours or is_own_code():
        return original(*args, **options)
    is_wanted = found & OF_THE_STEP or this_thread.eager_pass is not None
    if not (is_wanted and HOOKS.listeners):
        return compat.as_result(original(*args, **options)[0])
    with temporarily(this_thread, is_ours=True):
        program = _program_for(options)
        is_recorded, call = _wants_recording(program.updates), None
        if any(x.observer.wants_incidents or x.observer.wants_ops() for x in HOOKS.listeners):
            with HOOKS.guard("keeping a step's arguments"):
                call = this_thread.journal.before(program, args)
        try:
            outputs, report = program.run(args, is_recorded, this_thread.donates)
        except Exception as error:
            if any(isinstance(each, jax.Array) and each.is_deleted() for each in args):
                raise
            result = original(*args, **options)  # an error of the user's comes again
            with HOOKS.guard(f"running {program.name!r} with its tensors as results"):
                raise error
            return result
        this_thread.journal.after(call, outputs)
        report.origin = call
        _warn_of_what_is_left_out(program)
        HOOKS.broadcast("reading a training step", lambda listener: listener.receive(report))
    return compat.as_result(outputs)


def _program_for(options: Mapping[str, Any]) -> Program:
    key = tuple(options[x] for x in ("jaxpr", "donated_invars", "in_shardings", "out_shardings"))
    program = _programs[key] = _programs.pop(key) if key in _programs else Program(options)
    if len(_programs) > _MOST_PROGRAMS:
        del _programs[next(iter(_programs))]
    return program


def _warn_of_what_is_left_out(program: Program) -> None:
    if program.is_too_long:
        HOOKS.warn(
            f"too long: {program.name}",
            f"{program.name!r} takes {program.updates} steps in one call, whose tensors exceed "
            "1 GiB, so only their scalars are recorded. Take fewer steps in a call.",
        )
    if program.hidden:
        HOOKS.warn(
            f"hidden: {program.name}",
            f"{program.name!r} takes a gradient or an update inside {listing(program.hidden)}, "
            "which is not recorded. Use jit with shardings for several devices, and scan or a "
            "Python loop for several steps.",
        )


def _wants_recording(updates: int) -> bool:
    if this_thread.eager_pass is not None:
        return this_thread.eager_pass
    wanted: list[bool] = []
    HOOKS.broadcast("reading a training step", lambda x: wanted.append(x.wants_recording(updates)))
    return any(wanted)


def _note_eagerly(note: Any, what: What, values: Sequence[Any]) -> None:
    """Outside any jit, each mark is a report of its own."""
    if this_thread.is_ours or (what not in OF_THE_STEP and not this_thread.eager_pass):
        return
    with temporarily(this_thread, is_ours=True), HOOKS.guard("reading a training step"):
        if what in ("begin", "optimizer", "apply"):
            this_thread.eager_pass = None  # an earlier pass may have ended in an exception
        is_recorded = _wants_recording(1)
        if what in ("begin", "end"):
            this_thread.eager_pass = is_recorded if what == "begin" else None
        harvest = Harvest(is_recorded, set())
        harvest.note(note, what, values)
        plan, numbers, tensors = packed(harvest.events([]))
        if what == "end":  # the loop may donate these gradients before the update
            tensors = jax.device_put(tensors, may_alias=False)
        report = Report(plan, numbers, tensors, is_recorded)
        HOOKS.broadcast("reading a training step", lambda listener: listener.receive(report))
