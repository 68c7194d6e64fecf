"""`gradsight export`."""

from importlib import import_module
from pathlib import Path

import click

from gradsight._core.errors import GradsightError

# Each module has a function `export`.
FORMATS = {"tensorboard": "_export.tensorboard", "csv": "_export.csv", "html": "_viewer.page"}


@click.command()
@click.argument("dir", type=click.Path(path_type=Path))
@click.option("--to", required=True, type=click.Choice(list(FORMATS)), help="The format.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="A folder; for html, a file. For csv, a name ending in .csv gets the statistics alone.",
)
def export(dir: Path, to: str, output: Path) -> None:
    """Write a run in another format."""
    from gradsight._store.reader import Reader

    reader = Reader(dir)
    try:
        written = import_module(f"gradsight.{FORMATS[to]}").export(reader, output)
    except OSError as error:
        raise GradsightError(f"Cannot write to '{output}' ({error}). Choose another -o.") from None
    for path in written:
        click.echo(f"Wrote {click.format_filename(path)}")
