"""`gradsight compare`."""

import sys

import click

from gradsight._export.text import printable, strict_json
from .verdict import json_option


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    metavar="X",
    help="The relative error at which they part. By default, more than rounding explains.",
)
@json_option
def compare(a: str, b: str, rtol: float | None, as_json: bool) -> None:
    """Find the first step and tensor at which two runs part.

    Exits 0 if they agree, 1 if they part, and 2 if they cannot be compared.
    """
    from gradsight._api.compare import compare

    found = compare(a, b, rtol=rtol)
    if as_json:
        verdict = {"ok": found.ok, "first": found.first, "message": found.verdict}
        tables = {x: getattr(found, x).to_dict("records") for x in ("table", "ranking")}
        click.echo(strict_json(verdict | {"unpaired": found.unpaired} | tables))
    else:
        click.echo("\n".join(map(printable, str(found).split("\n"))))
    if found.ok:
        sys.exit(0)
    sys.exit(1 if found.first else 2)
