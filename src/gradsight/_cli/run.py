"""`gradsight run`."""

import atexit
import os
import sys
import time
from contextlib import ExitStack
from typing import Any

import click

from .script import run_script, script_command
from .verdict import print_report

_WAIT_FOR_RANKS = 10  # seconds, after which the table says which ranks it lacks


def _patterns(flag: str, help: str) -> Any:
    return click.option(flag, multiple=True, metavar="PATTERN", help=f"{help} May be repeated.")


@script_command
@click.option("--dir", metavar="DIR", help="The run's folder, by default a new one under runs/.")
@click.option(
    "--every",
    default="auto",
    metavar="N",
    help="A stride in steps. By default every step up to 64, then ever fewer, down to 1 in 128.",
)
@_patterns("--include", "Record only these names, and all below them.")
@_patterns("--exclude", "Leave out these names, and all below them.")
@_patterns("--elements", "Record single weights as curves, as in 'out/kernel[2, 0]'.")
@_patterns("--tensors", "Store these tensors whole.")
@click.option("--tensorboard", is_flag=True, help="Also write event files, in DIR/tensorboard.")
@click.option(
    "--start-step",
    type=click.IntRange(0),
    metavar="N",
    help="The first step's number, for a resumed job whose optimizer has not kept count.",
)
@click.option(
    "--incidents",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    metavar="N",
    help="How many steps that went non-finite or spiked to keep whole, with their batch.",
)
@click.option(
    "--inside-compiled",
    is_flag=True,
    help="Also record the layers inside torch.compile, from an eager side pass.",
)
def run(script: str, args: tuple[str, ...], every: str, **options: Any) -> None:
    """Record an unmodified script, then print the layer table and the findings.

    Arguments after SCRIPT go to the script, and its exit status is this command's.
    """
    from gradsight._adapters.stored_facts import read_facts
    from gradsight._api.watch import is_first_rank, watch_program
    from gradsight._rules.judge_run import report_on
    from gradsight._store.reader import Reader
    from .table import is_sweep, print_layers

    watcher = watch_program(every=int(every) if every.isdecimal() else every, **options)
    process, succeeded = os.getpid(), False

    # At exit, because a script's threads and exit handlers may train after its last line.
    @atexit.register
    def report() -> None:
        if os.getpid() != process:
            return
        watcher.close()
        if is_first_rank(watcher):
            reader, end = Reader(watcher.dir), time.monotonic() + _WAIT_FOR_RANKS
            while succeeded and reader.awaits_ranks() and time.monotonic() < end:
                time.sleep(0.1)
            try:
                click.echo()
                found = None if is_sweep(reader) else report_on(reader, read_facts)
                print_layers(reader, report=found, repeat_warnings=False)
                if found is not None:
                    click.echo()
                    print_report(found)
            except (BrokenPipeError, SystemExit):  # as after `| head`, where rich would exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    with ExitStack() as on_failure:
        on_failure.enter_context(watcher)
        run_script(script, args)
        succeeded = True
        on_failure.pop_all()
