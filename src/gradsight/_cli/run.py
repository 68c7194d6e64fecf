"""`gradsight run`."""

import atexit
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import click

from gradsight._core.errors import GradsightError
from gradsight._export.text import printable
from .script import Script, script_command
from .verdict import print_report

_WAIT_FOR_RANKS = 10  # seconds, after which the table says which ranks it lacks


def _patterns(flag: str, help: str) -> Any:
    return click.option(flag, multiple=True, metavar="PATTERN", help=f"{help} May be repeated.")


@script_command
@click.option("--dir", metavar="DIR", help="A folder or URL, by default a new one under runs/.")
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
@click.option(
    "--log-to",
    multiple=True,
    type=click.Choice(["wandb", "mlflow"]),
    help="Also log to the run that the script opens there. May be repeated.",
)
def run(script: Script, every: str, **options: Any) -> None:
    """Record an unmodified script, then print the layer table and the findings.

    The script may train with TensorFlow, Keras, PyTorch or JAX (Flax, optax or plain pytrees).

    Arguments after SCRIPT go to the script, and its exit status is this command's. Warnings and
    errors are also printed as they are found. The workers that the script starts are recorded too.
    """
    from gradsight import _workers
    from gradsight._api.outputs import folder
    from .program import ProgramWatch

    options["every"] = int(every) if every.isdecimal() else every
    options["dir"] = options["dir"] and str(folder(options["dir"], "--dir"))
    process, succeeded = os.getpid(), False
    scratch = Path(tempfile.gettempdir(), f"gradsight-{uuid.uuid4().hex}")
    _workers.follow(options, str(scratch))
    watch = ProgramWatch(options, scratch)
    watch.require_folder()

    # At exit, because a script's threads and exit handlers may train after its last line.
    @atexit.register
    def report() -> None:
        if os.getpid() != process:
            return
        try:
            if succeeded:
                _join_workers()
            for dir in watch.finish(complain=succeeded):
                _print_run(dir, waits=succeeded)
        except (BrokenPipeError, SystemExit):  # as after `| head`, where rich would exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except GradsightError as error:
            click.echo(f"gradsight: {printable(str(error))}", err=True)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    script.run()
    succeeded = True


def _join_workers() -> None:
    for worker in multiprocessing.active_children():
        if not worker.daemon:  # Python itself is about to wait for it
            worker.join()


def _print_run(dir: str, waits: bool) -> None:
    from gradsight._adapters.stored_facts import read_facts
    from gradsight._rules.judge_run import report_on
    from gradsight._store.reader import Reader
    from .table import is_sweep, print_layers

    reader, end = Reader(Path(dir)), time.monotonic() + _WAIT_FOR_RANKS
    while waits and reader.awaits_ranks() and time.monotonic() < end:
        time.sleep(0.1)
    click.echo()
    found = None if is_sweep(reader) else report_on(reader, read_facts)
    print_layers(reader, report=found, repeat_warnings=False)
    if found is not None:
        click.echo()
        print_report(found)
