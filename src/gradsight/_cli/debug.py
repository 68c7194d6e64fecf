"""`gradsight debug`."""

from functools import partial
from pathlib import Path

import click

from .script import Script, script_command
from .sizes import size

# Parses `debug DIR --step N`, where the option would otherwise count as the script's argument.
_AFTER_FOLDER = click.Command(None, params=[click.Option(["--step"], type=int)])


@click.option(
    "--memory",
    type=size,
    default="2GiB",
    show_default=True,
    help="What a step's values may take. Of those that do not fit, statistics are kept.",
)
@click.option("--step", type=int, metavar="N", help="With a run's folder: the incident to open.")
@partial(script_command, takes_run=True)
def debug(script: Script, memory: int, step: int | None) -> None:
    """Stop an unmodified script after its first training step, at a prompt.

    Commands can be piped in. Arguments after SCRIPT go to the script. Given a run's folder in its
    place, the prompt opens on that run's first incident.
    """
    from gradsight._api.attachments import WHATEVER_TRAINS
    from gradsight._debugger.api import Debugger
    from gradsight._debugger.stored import open_incident

    if not script.is_module and (Path(script.name).is_dir() or "://" in script.name):
        step_after = _AFTER_FOLDER.make_context("debug DIR", list(script.args)).params["step"]
        open_incident(Path(script.name), step if step_after is None else step_after)
        return
    if step is not None:
        raise click.UsageError("--step picks an incident of a run's folder, and this is a script.")
    with Debugger(WHATEVER_TRAINS, None, memory):
        script.run()
