"""`gradsight view`."""

import os
import sys
import threading
import webbrowser
from pathlib import Path

import click

from gradsight._core.errors import counted


@click.command()
@click.argument("dirs", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Whoever can reach it can read the runs.",
)
@click.option("--port", type=click.IntRange(0, 65535), help="By default 6116, or else a free one.")
def view(dirs: tuple[Path, ...], host: str, port: int | None) -> None:
    """Look at runs in a browser, also while they are written.

    A folder that holds runs stands for all of them, and for those that are yet to come.
    """
    from gradsight._viewer import launch
    from gradsight._viewer.runs import Runs

    runs = Runs(dirs)
    with launch.listen(host, port) as listener:
        url = launch.address(listener)
        click.echo(f"Viewing {counted(len(runs.current()), 'run')} at {url} (Ctrl+C stops)")
        if sys.stdout.isatty() and _has_display():
            # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        launch.serve(runs, host, listener)


def _has_display() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    if sys.platform in ("darwin", "win32"):
        return "SSH_CONNECTION" not in os.environ
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
