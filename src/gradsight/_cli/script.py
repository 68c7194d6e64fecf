"""Runs a user's script in this process, as `python script.py` or `python -m module` would."""

import builtins
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import click

from gradsight._core.errors import GradsightError

_SCRIPT = click.Argument(["script"])


@dataclass(frozen=True)
class Script:
    name: str  # a file's path, or a module's name
    args: Sequence[str]
    is_module: bool = False

    def run(self) -> None:
        """Return if the script succeeds. Else report as Python does, and raise its SystemExit.

        The script stays `__main__` afterwards, for its threads and exit handlers.
        """
        main = ModuleType("__main__")
        vars(main).update(__cached__=None, __builtins__=builtins)
        sys.modules["__main__"], sys.argv = main, [self.name, *self.args]
        try:
            exec(self._as_module(main) if self.is_module else self._as_file(main), vars(main))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        except (Exception, KeyboardInterrupt) as error:  # we stand in for Python here
            if isinstance(error, _NoModule):
                raise
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)

    def _as_file(self, main: ModuleType) -> CodeType:
        path = Path(self.name).absolute()
        vars(main).update(__file__=str(path), __loader__=SourceFileLoader("__main__", str(path)))
        _search_first(path.resolve().parent)
        return compile(path.read_bytes(), path, "exec", dont_inherit=True)

    def _as_module(self, main: ModuleType) -> CodeType:
        """The module's code. `runpy` would put the old `__main__` back after the last line."""
        _search_first(Path.cwd())
        spec = _spec(self.name)
        if spec.submodule_search_locations is not None:
            spec = _spec(f"{self.name}.__main__")
        vars(main).update(
            __file__=spec.origin, __spec__=spec, __loader__=spec.loader, __package__=spec.parent
        )
        sys.argv[0] = spec.origin
        return spec.loader.get_code(spec.name)


class _NoModule(GradsightError):
    def __init__(self, name: str) -> None:
        super().__init__(f"-m: there is no module {name!r}. Run from the folder that holds it.")


def _spec(name: str) -> Any:
    try:
        spec = None if name.startswith(".") else find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the package is there, and one of its imports is not
        spec = None
    if spec is None:
        raise _NoModule(name)
    return spec


def _search_first(folder: Path) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)


def script_command(function: Callable[..., None], takes_run: bool = False) -> click.Command:
    """A command that ends in SCRIPT [ARGS]. Whatever follows the script is the script's."""

    @click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
    @click.argument("script")
    @click.argument("args", nargs=-1, type=click.UNPROCESSED)
    @wraps(function)
    def command(script: str, args: tuple[str, ...], is_module: bool, **options: Any) -> None:
        if not (is_module or (takes_run and "://" in script)):
            click.Path(exists=True, dir_okay=takes_run).convert(
                script, _SCRIPT, click.get_current_context()
            )
        function(Script(script, args, is_module), **options)

    return click.command(context_settings={"allow_interspersed_args": False})(command)
