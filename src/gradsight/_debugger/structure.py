"""Commands on how a step's ops are joined."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
from rich.text import Text

from gradsight._core.ops import Op, OpGraph
from .commands import View, command
from .sources import quoted


class Link(NamedTuple):
    """An edge to a neighbouring op."""

    name: str  # to show: the tensor's for an input, else the op's
    op: Op
    is_control: bool = False


Links = Callable[[Op], list[Link]]


@command("node_info", "ni")
@click.argument("name")
@click.option("-a", "--attributes", is_flag=True, help="Also its attributes.")
@click.option("-d", "--dumps", is_flag=True, help="Also what was kept of its outputs.")
@click.option("-t", "--traceback", is_flag=True, help="Also the calls that led to it.")
def node_info(view: View, name: str, attributes: bool, dumps: bool, traceback: bool) -> None:
    """Show an op's type, layer, inputs, recipients and source line."""
    ops, op = view.ops, view.op(name)
    forward = ops.ops.get(op.differentiates or "")
    stack = forward.stack if forward and forward.stack else op.stack
    facts = {
        "Op": op.type,
        "Layer": op.layer and op.layer + (f" ({op.layer_type})" if op.layer_type else ""),
        "Gradient of": forward and f"[{forward.type}] {forward.name}",
        "Source": quoted(stack[-1]) if stack else "not known",
    }
    lines = [f"  {label}: {fact}" for label, fact in facts.items() if fact]
    for noun, links in (("input", _inputs(ops)(op)), ("recipient", _recipients(ops)(op))):
        data = [f"[{x.op.type}] {x.name}" for x in links if not x.is_control]
        lines += _section(f"{noun}(s)", data)
        if controls := [f"[{x.op.type}] {x.name}" for x in links if x.is_control]:
            lines += _section(f"control {noun}(s)", controls)
    if attributes:
        lines += _section("attribute(s)", [f"{k}: {v}".strip() for k, v in op.attributes.items()])
    if dumps:
        lines += _section("output(s)", [_what_is_kept(ops, output) for output in op.outputs])
    if traceback:
        lines += _section("call(s), the innermost last", [quoted(frame) for frame in stack])
    view.show(Text(f"Node {op.name}", "bold"), *lines)


def _section(title: str, entries: list[str]) -> list[str]:
    return ["", f"  {len(entries)} {title}:", *(f"    {entry}" for entry in entries)]


def _what_is_kept(ops: OpGraph, name: str) -> str:
    kept = "no value"
    if name in ops.iterations:
        kept = f"{len(ops.iterations[name])} iterations kept"
    elif name in ops.values:
        kept = "value kept"
    elif name in ops.summaries:
        kept = "statistics only"
    spec = ops.specs[name]
    gradient = ", has a gradient" if ops.gradients.get(name) else ""
    shape = "of unknown shape" if spec.shape is None else spec.shape
    return f"{name}: {spec.dtype} {shape}, {kept}{gradient}"


def _tree_options(function: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option("-t", "--op_type", is_flag=True, help="Show the ops' types."),
        click.option("-c", "--control", is_flag=True, help="Follow control dependencies too."),
        click.option(
            "-d", "--depth", type=click.IntRange(1), help="Levels to show. With -r alone, 20."
        ),
        click.option("-r", "--recursive", is_flag=True, help="Go on past the nearest ops."),
        click.argument("name"),
    ):
        function = decorate(function)
    return function


@command("list_inputs", "li")
@_tree_options
def list_inputs(view: View, name: str, **options: Any) -> None:
    """Show what an op is computed from, as a tree."""
    _show_tree(view, "Inputs to", view.op(name), _inputs(view.ops), **options)


@command("list_outputs", "lo")
@_tree_options
def list_outputs(view: View, name: str, **options: Any) -> None:
    """Show the ops that take an op's outputs, as a tree."""
    _show_tree(view, "Recipients of", view.op(name), _recipients(view.ops), **options)


def _inputs(ops: OpGraph) -> Links:
    return lambda op: [
        *(Link(name, ops.producers[name]) for name in op.inputs if name in ops.producers),
        *(Link(name, ops.ops[name], is_control=True) for name in op.controls if name in ops.ops),
    ]


def _recipients(ops: OpGraph) -> Links:
    waiting: dict[str, list[Link]] = {}
    for op in ops.ops.values():
        for name in op.controls:
            waiting.setdefault(name, []).append(Link(op.name, op, is_control=True))

    def links(op: Op) -> list[Link]:
        users = dict.fromkeys(user for output in op.outputs for user in ops.consumers[output])
        return [*(Link(user.name, user) for user in users), *waiting.get(op.name, ())]

    return links


def _show_tree(
    view: View,
    title: str,
    root: Op,
    links: Links,
    recursive: bool,
    depth: int | None,
    control: bool,
    op_type: bool,
) -> None:
    def followed(op: Op) -> list[Link]:
        return [link for link in links(op) if control or not link.is_control]

    lines = []
    for indent, link, note in _tree(root, followed, depth or (20 if recursive else 1)):
        mark = "(Ctrl) " if link.is_control else ""
        kind = f"[{link.op.type}] " if op_type else ""
        lines.append(f"{indent}{mark}{kind}{link.name}{note}")
    view.show(Text(f"{title} {root.name}:", "bold"), *(lines or ["  none"]))


def _tree(root: Op, links: Links, depth: int) -> Iterator[tuple[str, Link, str]]:
    """Each line's indent, link and note. An op is opened once, where it is nearest the root."""
    opened_under: dict[Op, tuple[Op, int] | None] = {root: None}
    level = [root]
    for _ in range(depth - 1):
        below = ((link.op, (op, i)) for op in level for i, link in enumerate(links(op)))
        level = [op for op, place in below if opened_under.setdefault(op, place) is place]
        if not level:
            break

    def branches(op: Op, indent: str) -> list[tuple[str, Link, tuple[Op, int], bool]]:
        found = links(op)
        return [(indent, link, (op, i), i == len(found) - 1) for i, link in enumerate(found)][::-1]

    pending = branches(root, "")  # a stack, since a chain of ops can outrun Python's recursion
    while pending:
        indent, link, place, is_last = pending.pop()
        op, note = link.op, ""
        if opened_under.get(op) == place:
            pending += branches(op, indent + ("   " if is_last else "|  "))
        elif depth > 1 and links(op):
            note = " (expanded elsewhere)" if op in opened_under else " ..."
        yield indent + ("`- " if is_last else "|- "), link, note
