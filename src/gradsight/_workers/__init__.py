"""Follows the processes that a script starts, and watches those that train.

A data loader's worker runs this too. So until a process shows that it trains, it imports no
heavy module, and nothing is hooked but a few functions that only training calls.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial, reduce, wraps
from importlib import import_module
from typing import Any

import wrapt

from gradsight._adapters.launchers import SIGNS_OF_TRAINING

VARIABLE = "GRADSIGHT_RUN"  # the options of the `gradsight run` above this process
_undo: list[Callable[[], None]] = []
_is_waiting = False


def follow(options: dict[str, Any], scratch: str) -> None:
    """Have this process's children wait for training. New interpreters run our `sitecustomize`."""
    stop_waiting()  # this command may itself have been started by one
    os.environ[VARIABLE] = json.dumps({"options": options, "scratch": scratch})
    site = os.path.join(os.path.dirname(__file__), "site")  # noqa: PTH118, PTH120
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=wait_for_training)


def wait_for_training() -> None:
    """Wrap each framework's `SIGNS_OF_TRAINING`, so that the first call starts the watch."""
    global _is_waiting
    if not _is_waiting:
        _is_waiting = True
        for name, signs in SIGNS_OF_TRAINING.items():
            wrapt.register_post_import_hook(partial(_hook, signs), name)


def stop_waiting() -> None:
    global _is_waiting
    _is_waiting = False
    while _undo:
        _undo.pop()()


def _hook(signs: list[str], module: Any) -> None:
    for *path, name in (sign.split(".") for sign in signs):
        owner = reduce(lambda found, part: getattr(found, part, None), path, module)
        if _is_waiting and hasattr(owner, name):
            _wrap(owner, name)


def _wrap(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _is_waiting or _is_importing_main():
            return original(*args, **kwargs)
        stop_waiting()
        _start_watch()
        return getattr(owner, name)(*args, **kwargs)  # which the watch may now have hooked

    def undo() -> None:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    _undo.append(undo)


def _is_importing_main() -> bool:
    """Whether a spawned process is rerunning the script's top level, which may make optimizers."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def _start_watch() -> None:
    given = json.loads(os.environ.get(VARIABLE, "null"))
    try:
        if given:
            import_module("gradsight._cli.program").watch_worker(given["options"], given["scratch"])
    except Exception as error:  # noqa: BLE001  # the worker must train all the same
        print(f"gradsight: process {os.getpid()} is not watched ({error}).", file=sys.stderr)
