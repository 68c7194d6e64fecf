"""`gradsight diagnose`."""

from pathlib import Path

import click

from .verdict import conclude, ignore_option, json_option


@click.command()
@click.argument("dir", type=click.Path(path_type=Path))
@json_option
@ignore_option
def diagnose(dir: Path, as_json: bool, ignore: tuple[str, ...]) -> None:
    """Say what is wrong with a run, where, and what to do.

    Exits 0 if no finding is an error, 1 if one is, and 2 if the run cannot be read.
    """
    from gradsight._api import runs

    conclude(runs.diagnose(dir, ignore=ignore), as_json)
