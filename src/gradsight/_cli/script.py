"""Runs a user's script in this process, as `python script.py args` would."""

import builtins
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import click


def script_command(function: Callable[..., None], dir_okay: bool = False) -> click.Command:
    """A command that ends in SCRIPT [ARGS]. Whatever follows the script is the script's."""
    command: Any = click.argument("script", type=click.Path(exists=True, dir_okay=dir_okay))(
        click.argument("args", nargs=-1, type=click.UNPROCESSED)(function)
    )
    return click.command(context_settings={"allow_interspersed_args": False})(command)


def run_script(script: str, args: Sequence[str]) -> None:
    """Return if the script succeeds. Else report as Python does, and raise its SystemExit.

    The script stays `__main__` afterwards, for its threads and exit handlers.
    """
    path = Path(script).absolute()
    main = ModuleType("__main__")
    vars(main).update(
        __file__=str(path),
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", str(path)),
    )
    sys.modules["__main__"] = main
    sys.argv = [script, *args]
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001  # we stand in for Python here
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
