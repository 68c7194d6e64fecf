"""Reads commands until one lets training go on."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from rich.text import Text

from gradsight._core.errors import GradsightError, nearest
from . import control, gradients, listing, sources, structure, tensors  # noqa: F401
from .commands import View, command, commands
from .heading import show_heading
from .stop import Resume, Stop

PROMPT = "gradsight> "

_FLAG = r"(?:-[ash]|--all|--help|--numeric_summary|(?:-w|--write_path)\s+\S+)"
_EVAL = re.compile(rf"((?:{_FLAG}(?:\s+|$))*)(.*?)((?:\s+{_FLAG})*)", re.DOTALL)


class Prompt:
    """The command line at each stop. A debugger keeps one, so that the history lasts."""

    def interact(self, stop: Stop) -> Resume:
        view = View(stop)
        with _showing_errors(view):
            show_heading(view)
        while True:
            line = self._read(view)
            with _showing_errors(view):
                if resume := execute(view, line):
                    return resume

    def _read(self, view: View) -> str:
        try:
            if sys.stdin.isatty() and sys.stdout.isatty():
                # In a thread, since the script may be running an event loop of its own.
                return self._session.prompt(PROMPT, completer=Names(view), in_thread=True)
            return _read_plainly(view)
        except KeyboardInterrupt:
            return ""
        except (EOFError, OSError):  # input that cannot be read has ended too
            return "exit"

    @cached_property
    def _session(self) -> PromptSession[str]:
        return PromptSession(complete_while_typing=False)


def _read_plainly(view: View) -> str:
    click.echo(PROMPT, nl=False)
    line = sys.stdin.readline() or "exit"
    view.show(line.rstrip("\r\n"))
    return line


@contextmanager
def _showing_errors(view: View) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        view.show("", "Interrupted.")
    except click.ClickException as error:
        _complain(view, error.format_message())
    except GradsightError as error:
        _complain(view, str(error))
    except Exception as error:  # noqa: BLE001
        _complain(view, f"{type(error).__name__}: {error}")


def _complain(view: View, message: str) -> None:
    view.show(Text.assemble(("Error: ", "bold red"), message))


def execute(view: View, line: str) -> Resume | None:
    """Carry out one line."""
    if not line.strip() or line.lstrip().startswith("#"):
        return None
    name, *rest = line.strip().split(maxsplit=1)
    chosen = _find(name)
    text = "".join(rest)
    arguments = _expression(text) if chosen.name == "eval" else _words(text)
    try:
        with chosen.make_context(name, arguments, obj=view) as context:
            resume: Resume | None = chosen.invoke(context)
    except click.exceptions.Exit:  # -h has printed the help
        return None
    return resume


def _find(name: str) -> click.Command:
    if name not in commands.commands:
        offer = nearest(name, commands.commands)
        raise GradsightError(f"{name!r} is not a command. {offer} Type help for all.")
    return commands.commands[name]


def _words(text: str) -> list[str]:
    """Split as a shell does, but backslashes stay for patterns, and `x[0, :]` is one word."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    words: list[str] = []
    try:
        for word in lexer:
            if words and words[-1].count("[") > words[-1].count("]"):
                words[-1] += f" {word}"
            else:
                words.append(word)
    except ValueError:
        raise GradsightError("A quotation mark is not closed.") from None
    return words


def _expression(text: str) -> list[str]:
    """Split `eval`'s arguments. The expression is one word, with or without tfdbg's quotes."""
    found = _EVAL.fullmatch(text)
    assert found
    before, code, after = found.groups()
    if code[:1] in ("'", '"') and code.find(code[0], 1) == len(code) - 1:
        code = code[1:-1]
    return [*_words(f"{before} {after}"), "--", *filter(None, [code])]


@command("help", "h")
@click.argument("name", required=False)
def help_(view: View, name: str | None) -> None:
    """List the commands, or explain one."""
    if name:
        chosen = _find(name)
        view.show(chosen.get_help(click.Context(chosen, None, name, **chosen.context_settings)))
        return
    spellings: dict[click.Command, list[str]] = {}
    for spelling, each in commands.commands.items():
        spellings.setdefault(each, []).append(spelling)
    lines = (
        Text.assemble((f"{', '.join(names):20}", "bold"), each.get_short_help_str(100))
        for each, names in spellings.items()
    )
    view.show(*lines, "", "Type help COMMAND for its options.")


class Names(Completer):
    """Completes a command, and after it options, filters and the step's names."""

    def __init__(self, view: View) -> None:
        self._view = view

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        start = max(map(text.rfind, " `'\"")) + 1
        typed = text[start:]
        for name in self._choices(text[:start].split(), typed):
            if name.startswith(typed):
                yield Completion(name, -len(typed))

    def _choices(self, before: list[str], typed: str) -> list[str]:
        if not before or before[0] in ("help", "h"):
            return sorted(commands.commands)
        if before[-1] == "-f":
            return list(self._view.stop.filters)
        if typed.startswith("-") and (chosen := commands.commands.get(before[0])):
            return [spelling for parameter in chosen.params for spelling in parameter.opts]
        return self._view.names if self._view.stop.snapshot else []
