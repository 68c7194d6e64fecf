"""Which replica of a `strategy.run` this thread is, and what the replicas have to say so far."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from ..tape import hook_set
from ..tape.step_outputs import StepOutput, UpdateNote


class Reduction(NamedTuple):
    """An all-reduce that training itself made."""

    given: Any  # by the first replica, and kept so that its id stays its own
    result: Any
    is_mean: bool


@dataclass
class StrategyRun:
    """One `strategy.run`. Each local replica has a thread, and they take turns."""

    graph: Any | None
    step_outputs: list[list[StepOutput]]  # of each local replica
    in_sync: int  # the number of replicas on all workers
    is_part_of_update: bool  # a loss-scaling optimizer runs the replicas again, for its inner one
    updating: set[int | None] = field(default_factory=set)  # the replicas inside an optimizer
    reductions: dict[int, Reduction] = field(default_factory=dict)  # by the id of what was given

    @property
    def spans_workers(self) -> bool:
        return self.in_sync > len(self.step_outputs)


class _Thread(threading.local):
    run: StrategyRun | None = None
    replica: int | None = None  # None on the thread that runs the replicas, and merges for them


this_thread = _Thread()


def under_way() -> StrategyRun | None:
    """The `strategy.run` that this thread takes part in, if it has several replicas."""
    run = this_thread.run
    return run if run and run.in_sync > 1 else None


def is_first() -> bool:
    """Whether this thread speaks for the weights, which are the same in every replica."""
    return not this_thread.replica


def has_uncounted_update() -> bool:
    """Whether this replica has made an update that the listeners have yet to count."""
    run, replica = under_way(), this_thread.replica
    waiting = run.step_outputs[replica] if run and replica is not None else []
    return any(isinstance(step_output.note, UpdateNote) for step_output in waiting)


def hold(step_output: StepOutput, graph: Any | None, calls_back: bool) -> bool:
    """Keep a replica's step output for the run's end. False if it is to travel as usual."""
    run, replica = under_way(), this_thread.replica
    if run is None:
        return False
    if replica is not None and graph is run.graph:
        run.step_outputs[replica].append(step_output)
    elif replica is not None and not calls_back:
        return False  # it comes here again, out of the function that is being traced
    else:
        hook_set.warn(
            "replicas: control flow",
            "gradients are taken or applied in a tf.while_loop, tf.cond or merge_call inside "
            "strategy.run, where the replicas cannot be matched up, so that is not recorded. Put "
            "the loop around strategy.run, or unroll it with a Python loop.",
            step_output.note.weights,
        )
    return True


def out_of_reach() -> bool:
    """Whether this is one of several replicas of a strategy that we cannot follow."""
    strategy = tf.distribute.get_strategy()
    unknown = (
        strategy.num_replicas_in_sync > 1
        and this_thread.run is None
        and not tf.distribute.in_cross_replica_context()
    )
    if unknown:
        hook_set.warn(
            "replicas",
            f"training under {type(strategy).__name__} with several replicas is not recorded. Use "
            "MirroredStrategy or MultiWorkerMirroredStrategy, and call watch outside strategy.run.",
        )
    return unknown
