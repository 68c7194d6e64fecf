"""`gradsight show`."""

from pathlib import Path

import click


@click.command()
@click.argument("dir", type=click.Path(path_type=Path))
@click.option("--step", type=int, metavar="N", help="A recorded step, by default the last.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def show(dir: Path, step: int | None, as_json: bool) -> None:
    """Print the layer table of a run."""
    from gradsight._export.layer_table import layer_table
    from gradsight._export.terminal import print_table
    from gradsight._export.text import strict_json
    from gradsight._store.reader import Reader

    table = layer_table(Reader(dir), step)
    if as_json:
        click.echo(strict_json(table))
    else:
        print_table(table)
