"""tf.distribute, against one process's reference on the whole batch.

Logical devices and clusters must be set up before TensorFlow starts, so the training is done in
processes of its own, once for all the tests.
"""

import json
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gradsight as gs
from tests.conformance import reference
from tests.conformance.reference import INITIAL, LAYERS, STEPS, X, Y

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[4]
RIGHT_ON_BOTH = [
    *("function", "eager", "command", "averaged"),
    *("tf_keras_fit", "tf_keras_scaled", "tf_keras_two_steps", "tf_keras_clipped"),
]
RIGHT_ON_ONE_WORKER = [
    *("keras_fit", "keras_scaled", "keras_clipped", "clipped_by_user"),
]


class Job:
    def __init__(self, folder, kind, environments):
        self.folder = folder
        module = "tests.adapters.tensorflow.tape.distributed.cases"
        with ExitStack() as stack:
            log = stack.enter_context((folder / "log").open("w"))
            processes = []
            for environment in environments:
                command = [sys.executable, "-m", module, folder, kind]
                options = {"env": os.environ | environment, "stdout": log, "stderr": log}
                processes.append(
                    stack.enter_context(subprocess.Popen(command, cwd=ROOT, **options))
                )
                stack.callback(processes[-1].kill)
            codes = [process.wait(timeout=400) for process in processes]
        assert not any(codes), (folder / "log").read_text()

    def outcome(self, case, rank=0):
        """What the case returned, and our warnings."""
        result, said, failure = pickle.loads((self.folder / f"{case}.{rank}.pickle").read_bytes())
        assert failure is None, failure
        return result, said

    def run(self, case, **options):
        return gs.load(self.folder / case, **options)


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("mirrored"), "mirrored", [{}])


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    environments = [{"TF_CONFIG": json.dumps(x), "WORKER": str(i)} for i, x in enumerate(configs)]
    return Job(tmp_path_factory.mktemp("workers"), "workers", environments)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


def assert_statistics(row, values):
    assert row["count"] == values.size
    expected = values.mean(), values.std(), values.min(), values.max(), np.linalg.norm(values)
    assert_close(row[["mean", "std", "min", "max", "norm"]].astype(float), expected)


@pytest.mark.parametrize(
    ("kind", "case"),
    [("mirrored", case) for case in RIGHT_ON_BOTH + RIGHT_ON_ONE_WORKER]
    + [("workers", case) for case in RIGHT_ON_BOTH],
)
def test_replicas_add_up_to_one_process_on_the_whole_batch(request, kind, case):
    job = request.getfixturevalue(kind)
    (history, said), run = job.outcome(case), job.run(case)
    assert said == []
    assert run.steps() == list(run.scalars("loss").step) == list(range(STEPS))
    assert set(run.names("weight")) == set(INITIAL)
    stats = run.stats().set_index(["step", "name", "kind"])
    assert stats.index.is_unique
    assert {0, 2} <= set(history)
    for step in set(history) - {STEPS}:
        loss, tensors = reference.training_step(history[step], X[step], Y[step])
        assert_close(run.scalars("loss").value[step], loss)
        for name in INITIAL if step + 1 in history else ():
            tensors[name, "update"] = history[step + 1][name].astype(float) - history[step][name]
        for layer in LAYERS if case == "averaged" else ():  # each replica has its own mean loss
            tensors[layer, "activation_grad"] *= 2
        for (name, tensor_kind), expected in tensors.items():
            assert_statistics(stats.loc[step, name, tensor_kind], expected)
            if step == 2 and name.startswith("hidden2"):
                assert_close(run.tensor(name, tensor_kind, step), expected)


@pytest.mark.parametrize("kind", ["mirrored", "workers"])
@pytest.mark.parametrize("case", ["function", "command"])
def test_training_is_unchanged_bit_for_bit(request, kind, case):
    job = request.getfixturevalue(kind)
    np.testing.assert_equal(job.outcome(case)[0], job.outcome("unwatched")[0])


def test_the_loss_is_recorded_between_strides(mirrored):
    assert mirrored.run("stride").steps() == [0, 2]
    losses = (mirrored.run(case).scalars("loss").value for case in ("stride", "function"))
    pd.testing.assert_series_equal(*losses)


def test_embeddings_and_recurrent_states_equal_those_of_one_device(mirrored):
    assert mirrored.outcome("sequences")[1] == []
    many, one = (mirrored.run(f"sequences/{name}") for name in ("many", "one"))
    assert many.names("state_grad") == ["gru"]
    for tables in ((many.stats(), one.stats()), (many.timesteps("gru"), one.timesteps("gru"))):
        alike = (table.drop(columns="optimizer") for table in tables)
        pd.testing.assert_frame_equal(*alike, rtol=1e-4, atol=1e-7)


def test_a_replica_may_get_no_examples(mirrored):
    assert mirrored.outcome("short_last_batch")[1] == []
    counts = mirrored.run("short_last_batch").stats("out", "activation")["count"]
    assert list(counts) == [8 * 3, 1 * 3]


def test_a_traced_loop_inside_a_replica_is_reported(mirrored):
    history, said = mirrored.outcome("inner_loop")
    assert "inside strategy.run" in said[0]
    run = mirrored.run("inner_loop")
    assert run.names("activation") == []
    _, tensors = reference.training_step(history[1], X[1], Y[1])
    assert_close(run.tensor("out/bias", "weight_grad", 1), 2 * tensors["out/bias", "weight_grad"])


def test_an_update_by_hand_is_reported(mirrored):
    [warning] = mirrored.outcome("by_hand")[1]
    assert "updated by hand" in warning


def test_snapshot_check_and_debug_refuse_and_change_nothing(mirrored):
    (errors, weights), _ = mirrored.outcome("refusals")
    assert len(errors) == 7
    assert all("cannot look inside the replicas" in error for error in errors), errors
    np.testing.assert_equal(weights, INITIAL)


def test_each_rank_has_its_own_examples_and_the_whole_gradient(workers):
    _, tensors = reference.training_step(INITIAL, X[0], Y[0])
    for rank, rows in enumerate(np.split(tensors["out", "activation"], 2)):
        run = workers.run("function", rank=rank)
        assert_close(run.tensor("out", "activation", 0), rows)
        assert_close(run.tensor("out/bias", "weight_grad", 0), tensors["out/bias", "weight_grad"])


def test_a_total_that_no_worker_has_is_left_out_and_reported(workers):
    [warning] = workers.outcome("keras_clipped")[1]
    assert "no worker has their true total" in warning
    run = workers.run("keras_clipped")
    assert run.names("weight_grad") == []
    assert set(run.names("update")) == set(INITIAL)


def test_gradients_clipped_before_they_are_summed_are_reported(workers):
    [warning] = workers.outcome("clipped_by_user")[1]
    assert "after any clipping of yours" in warning
    run = workers.run("clipped_by_user")
    applied = -run.tensor("out/bias", "update", 0) / reference.LEARNING_RATE
    np.testing.assert_allclose(run.tensor("out/bias", "weight_grad", 0), applied, atol=1e-5)


def test_one_rank_may_record_alone(workers):
    (first, said), (second, _) = (workers.outcome("uneven_ranks", rank) for rank in range(2))
    np.testing.assert_equal(first, second)
    assert said == []
    assert workers.run("uneven_ranks", rank=0).steps() == [0, 2]


def test_a_step_that_other_workers_have_traced_is_not_traced_again(workers):
    (first, said), (second, _) = (workers.outcome("late_on_one_rank", rank) for rank in range(2))
    np.testing.assert_equal(first, second)
    [warning] = said
    assert "all-reduces would no longer match" in warning
