"""`gradsight show`."""

from pathlib import Path

import click


@click.command()
@click.argument("dir", type=click.Path(path_type=Path))
@click.option("--step", type=int, metavar="N", help="A recorded step, by default the last.")
@click.option("--optimizer", metavar="NAME", help="Only this optimizer's layers.")
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Open groups to this level.")
@click.option(
    "--include",
    multiple=True,
    metavar="PATTERN",
    help="Only these layers, and all below them. May be repeated.",
)
@click.option("--all", "everything", is_flag=True, help="A row for every layer.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every layer.")
def show(
    dir: Path,
    step: int | None,
    optimizer: str | None,
    depth: int | None,
    include: tuple[str, ...],
    everything: bool,
    as_json: bool,
) -> None:
    """Print the layer table of a run. A large model's has one row for each block."""
    from gradsight._export.folded_table import Choice
    from gradsight._export.layer_table import layer_table
    from gradsight._export.text import strict_json
    from gradsight._store.reader import Reader
    from .table import print_layers

    if everything and depth:
        raise click.UsageError("--all opens every group, so leave out --depth.")
    reader = Reader(dir, optimizer)
    if as_json:
        click.echo(strict_json(layer_table(reader, step)))
    else:
        print_layers(reader, step, Choice(depth, include, everything))
