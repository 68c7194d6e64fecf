"""Commands on the lines of the user's code that made a step's ops."""

import linecache
from collections import defaultdict
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from gradsight._core.errors import GradsightError, listing, nearest
from gradsight._core.ops import Op, OpGraph
from gradsight._core.source import Frame
from .commands import View, command, regex


def quoted(frame: Frame) -> str:
    """The place, and the code that stands there."""
    return f"{frame}  {linecache.getline(frame.file, frame.line).strip()}".rstrip()


@command("list_source", "ls")
@click.option("-p", "--path_filter", default="", help="Only files that match this regex.")
@click.option("-n", "--node_name_filter", default="", help="Only ops that match this regex.")
def list_source(view: View, path_filter: str, node_name_filter: str) -> None:
    """List your files that made the step's ops."""
    paths, names = regex("-p", path_filter), regex("-n", node_name_filter)
    table = Table("File", "Ops", "Tensors", "First line", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for file, lines in sorted(_made_at(view.ops).items()):
        found = [(line, op) for line, ops in lines.items() for op in ops if names.match(op.name)]
        if found and paths.search(file):
            ops = {op for _, op in found}
            counts = len(ops), sum(len(op.outputs) for op in ops), min(line for line, _ in found)
            table.add_row(file, *map(str, counts))
    view.show(table if table.rows else "No file of yours made such an op.")


@command("print_source", "ps")
@click.argument("file")
@click.option("-t", "--tensors", is_flag=True, help="Name tensors in place of ops.")
@click.option(
    "-m",
    "--max_elements_per_line",
    "most",
    type=click.IntRange(0),
    default=10,
    help="Names to show under a line. 10 by default.",
)
@click.option("-b", "--line_begin", type=click.IntRange(1), default=1, help="The first line.")
def print_source(view: View, file: str, tensors: bool, most: int, line_begin: int) -> None:
    """Print a file, with the ops that each line made."""
    made = _made_at(view.ops)
    path = _choose(file, list(made))
    if not (code := linecache.getlines(path)):
        raise GradsightError(f"The code of {path} cannot be read. ni gives an op's line number.")
    if line_begin > len(code):
        raise GradsightError(f"{path} has only {len(code)} lines. Give -b a smaller number.")
    shown = [Text(path, "bold")]
    for number, text in enumerate(code[line_begin - 1 :], line_begin):
        shown.append(Text.assemble((f"L{number:<5}", "dim"), text.rstrip().expandtabs()))
        ops = made[path].get(number, [])
        names = [name for op in ops for name in (op.outputs if tensors else [op.name])]
        if len(names) > most:
            names[most:] = [f"... and {len(names) - most} more; raise -m to see them"]
        shown += [Text(f"        > {name}", "cyan") for name in names]
    view.show(*shown)


def _made_at(ops: OpGraph) -> dict[str, dict[int, list[Op]]]:
    """By file and line. In each file of its stack, an op belongs to the innermost line."""
    made: dict[str, dict[int, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for op in ops.ops.values():
        for file, line in {frame.file: frame.line for frame in op.stack}.items():
            made[file][line].append(op)
    return made


def _choose(typed: str, files: list[str]) -> str:
    """By its path, or by the end of it."""
    path = Path(typed).expanduser()
    found = [file for file in files if Path(file).resolve() == path.resolve()]
    found = found or [file for file in files if Path(file).parts[-len(path.parts) :] == path.parts]
    if len(found) > 1:
        raise GradsightError(f"{typed!r} could mean {listing(found)}. Give more of its path.")
    if not found:
        offer = nearest(path.name, [Path(file).name for file in files])
        raise GradsightError(f"No op was made in {typed!r}. {offer} Type ls for the files.")
    return found[0]
