"""`gradsight debug`."""

import re

import click

from .script import run_script, script_command


def size(text: str) -> int:
    """Bytes, from the likes of 500MB or 2GiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    if not found:
        raise click.BadParameter(f"{text!r} is not a size. Write it as in 500MB or 2GiB.")
    power = " KMGT".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@click.option(
    "--memory",
    type=size,
    default="2GiB",
    show_default=True,
    help="What a step's values may take. Of those that do not fit, statistics are kept.",
)
@script_command
def debug(script: str, args: tuple[str, ...], memory: int) -> None:
    """Stop an unmodified script after its first training step, at a prompt.

    Commands can be piped in. Arguments after SCRIPT go to the script.
    """
    from gradsight._api.attachments import WHATEVER_TRAINS
    from gradsight._debugger.api import Debugger

    with Debugger(WHATEVER_TRAINS, None, memory):
        run_script(script, args)
