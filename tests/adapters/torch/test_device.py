"""The accelerator's way, taken by CPU tensors."""

import math
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gradsight as gs
from gradsight._adapters.torch.tensors import device, reduction, transfer
from gradsight._adapters.torch.tensors.device import Dense, Scattered
from gradsight._core import observer
from gradsight._core.tensors import Change, Tensor, dense
from gradsight._recording.draft import RecordDraft
from gradsight._recording.recorder import Recorder
from gradsight._recording.schedule import Schedule
from gradsight._recording.selection import Selection
from gradsight._stats import tallies
from gradsight._stats.summary import summarize
from tests.stats import twin

quick = settings(twin.quick, max_examples=60, suppress_health_check=list(HealthCheck))
rng = np.random.default_rng


@pytest.fixture(autouse=True)
def reduce_small_tensors_too(monkeypatch):
    monkeypatch.setattr(tallies, "SMALL", 0)


@pytest.fixture
def transfers(monkeypatch):
    """Whether each copy to the host was waited for."""
    seen, real = [], transfer.to_host
    monkeypatch.setattr(transfer, "to_host", lambda x, wait: seen.append(wait) or real(x, wait))
    return seen


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.counts[op.overloadpacket.__name__] += 1
            made = (x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            self.largest = max(self.largest, *made, 0)
        return result

    @property
    def waits(self):
        return sum(self.counts[x] for x in ("_local_scalar_dense", "nonzero", "masked_select"))


def on_device(values, kind="activation", **traits):
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.copy())
    values = Dense(values) if torch.is_tensor(values) else values
    return tallies.summarize_later(Tensor("x", kind, values, **traits), values)()


def new_draft(**options):
    return Recorder(Schedule(1), Selection(**options), None).draft()


def scattered(rows, values, shape):
    return Scattered(torch.as_tensor(rows), torch.as_tensor(values), shape)


@quick
@given(twin.tensors(), st.integers(0, 3), st.sampled_from([1, 5, 1000]))
def test_any_tensor_on_any_axis_in_any_pieces(monkeypatch, array, axis, piece):
    monkeypatch.setattr(reduction, "PIECE", max(piece, array.size // 8))
    axis %= max(array.ndim, 1)
    summary = on_device(array, feature_axis=axis)
    assert (summary.neurons is None) == (array.ndim == 0)
    twin.assert_summary(summary, array, axis)
    twin.assert_summary(on_device(array, "weight"), array)


HARD = [(0, 1), (0, 1e-30), (0, 1e30), (1e6, 1), (-1e30, 1e25), (3, 0), (0, 5e37)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_hard_magnitudes_in_a_tensor_that_is_not_contiguous(dtype):
    for mean, spread in HARD:
        tensor = torch.from_numpy(mean + spread * rng(0).normal(size=(3, 40))).to(dtype).T[::2]
        twin.assert_summary(on_device(tensor), tensor.double().numpy())


@pytest.mark.parametrize(("mean", "spread"), HARD)
def test_a_device_without_float64_gives_six_digits(monkeypatch, mean, spread):
    monkeypatch.setattr(reduction, "WITHOUT_FLOAT64", {"cpu"})
    array = (mean + spread * rng(0).normal(size=(300, 2))).astype(np.float32)
    array[:2, 0] = math.nan, -math.inf
    for kind in ("weight", "activation"):
        found, expected = on_device(array, kind).moments._asdict(), twin.moments(array)
        assert found.pop("mean") == pytest.approx(expected.pop("mean"), abs=1e-6 * spread)
        assert found == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_large_tensor_has_the_same_histogram_as_on_the_host():
    tensor = torch.from_numpy(rng(0).normal(size=(90, 70))).T
    found = on_device(tensor, scale=transfer.Result(torch.tensor(1024.0)))
    expected = summarize(Tensor("x", "activation", tensor.numpy(), scale=1024.0))
    np.testing.assert_equal(found.histogram, expected.histogram)
    twin.assert_moments(found.moments, tensor.numpy() / 1024)
    twin.assert_neurons(found.neurons, tensor.numpy() / 1024)


@pytest.mark.parametrize("finite", [0, 1, 2, 50_000])
def test_a_histogram_counts_the_finite_elements_though_the_sample_misses_them(finite):
    array = np.full(100_000, math.nan, np.float32)
    array[:finite] = np.arange(1, finite + 1)
    edges, counts = twin.bins(on_device(array, "weight"))
    assert counts.sum() == finite
    assert not finite or (edges[0], edges[-1]) == (1, finite)


@pytest.mark.parametrize("mask", [None, np.arange(5) < np.array([[4], [2], [1]])])
def test_states(mask):
    states = rng(0).normal(size=(3, 5, 4)) * 1e-200
    states[0, 1, 0], states[0, 2, :2], states[2, 3, 3] = math.inf, (math.inf, math.nan), math.nan
    found = on_device(Dense(torch.from_numpy(states)), "state", mask=mask)
    expected = summarize(Tensor("x", "state", states, mask=mask)).profile
    twin.assert_summary(found, states if mask is None else states[mask])
    np.testing.assert_equal(found.profile.time, expected.time)
    np.testing.assert_allclose(found.profile.norm, expected.norm, rtol=1e-12)


@pytest.mark.parametrize("rows", [[], [4, 1, 4], [0, 1, 2, 3, 4, 5, 5, 0]])
def test_a_sparse_gradient_whose_rows_repeat(rows):
    values, whole = rng(0).normal(size=(len(rows), 3)), np.zeros((6, 3))
    np.add.at(whole, np.array(rows, int), values)
    sparse = scattered(np.array([rows], int), values, whole.shape)
    for kind in ("weight_grad", "activation_grad"):
        twin.assert_summary(on_device(sparse, kind), whole)
    places = np.array([0, 4, 5, 13, 17])
    np.testing.assert_equal(sparse.pick(places)(), whole.take(places))
    np.testing.assert_equal(dense(sparse), whole)


def test_a_sparse_tensor_with_two_sparse_axes():
    sparse = scattered([[1, 0, 1], [2, 1, 2]], [1.0, 2.0, 4.0], (2, 3))
    twin.assert_summary(on_device(sparse, "weight_grad"), np.array([[0, 2, 0], [0, 0, 5.0]]))


@pytest.mark.parametrize("small", [0, 4096])
def test_a_draft_takes_all_it_needs_at_once_and_fetches_it_in_one_copy(
    monkeypatch, transfers, small
):
    monkeypatch.setattr(tallies, "SMALL", small)
    before, after, first, second = rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    tensors = [torch.tensor(x) for x in (before, after, first, second)]
    draft, later = (new_draft(elements="w[1, :]", tensors="*") for _ in range(2))
    with Ops() as ops:
        scale = transfer.Result(torch.tensor(4.0))
        draft.add(Tensor("h", "activation_grad", Dense(tensors[2]), scale=scale))
        draft.add(Tensor("w", "update", Dense(tensors[1], tensors[0])))
        later.add(Tensor("g", "activation_grad", Dense(tensors[3]), scale=scale))
        draft.absorb(later, lambda name: {"g": "h"}.get(name, name))
    storages = [weakref.ref(x.zero_().untyped_storage()) for x in tensors]
    del tensors
    assert not any(storage() for storage in storages)
    assert (ops.waits, transfers) == (0, [])

    hidden, update = (*draft.records("activation_grad"), *draft.records("update"))
    assert len(transfers) == 1
    batches = np.concatenate([first, second]) / 4
    twin.assert_summary(hidden.summary, batches)
    np.testing.assert_equal(hidden.whole, batches)
    twin.assert_summary(update.summary, dense(Change(before, after)))
    np.testing.assert_equal(update.element_value, after[1].astype(float) - before[1])


def test_no_op_needs_a_value():
    """Tensors on the meta device have none."""
    tensor, mask = torch.empty(50, 40, 6, device="meta"), np.tri(50, 40, dtype=bool)
    sparse = Scattered(torch.empty(1, 50, dtype=torch.int64, device="meta"), tensor, (99, 40, 6))
    draft = new_draft(elements="w[0, 0, 0]", tensors="*")
    draft.add(Tensor("w", "weight_grad", sparse))
    draft.add(Tensor("w", "update", Dense(tensor, tensor)))
    draft.add(Tensor("h", "state", Dense(tensor), mask=mask))
    assert len(draft._awaited) == 3  # a failure would have been a warning


def test_scratch_memory_and_launches_are_bounded(monkeypatch):
    values = Dense(torch.ones(40, 50, 60).permute(2, 0, 1))
    with Ops() as ops:
        values.reduce(1)
    assert ops.counts.total() <= 17
    monkeypatch.setattr(reduction, "PIECE", 10_000)
    for axis in (None, 0, 2):
        with Ops() as ops:
            values.reduce(axis)
        assert ops.largest <= 10_000


class Stream:
    """Stands in for a CUDA stream and its events: work is done when the test says so."""

    def __init__(self):
        self.recorded = self.done = self.waits = 0

    def record_event(self):
        self.recorded += 1
        turn = self.recorded

        def synchronize():
            self.waits += self.done < turn
            self.done = max(self.done, turn)

        return SimpleNamespace(query=lambda: self.done >= turn, synchronize=synchronize)


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(transfer, "stream_of", lambda _: stream)
    return stream


@pytest.fixture
def incidents():
    return 0


@pytest.fixture
def loop(monkeypatch, tmp_path, incidents):
    """A watched model with a sparse gradient, whose steps 0 and 5 are recorded."""
    monkeypatch.setattr(device, "CPU_IS_HOST", False)
    monkeypatch.setattr(observer, "PATIENCE", math.inf)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 2))
    optimizer, losses, reported = torch.optim.SGD(model.parameters(), 0.1), [], []

    def step():
        optimizer.zero_grad()
        loss = model(torch.tensor([1, 5, 1])).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    real = Recorder.on_step
    monkeypatch.setattr(Recorder, "on_step", lambda *args: reported.append(args[2]) or real(*args))
    with gs.watch(model, dir=tmp_path, every=5, incidents=incidents) as watcher:
        yield SimpleNamespace(
            step=step, model=model, watcher=watcher, losses=losses, reported=reported
        )


def test_each_step_makes_one_copy_and_only_a_recorded_one_waits(stream, transfers, loop):
    for step in range(7):
        with Ops() as ops:
            loop.step()
        assert (ops.waits, transfers) == (0, [False] * (step + 1))
        assert stream.waits == 1 + step // 5
        assert loop.reported == list(range(step // 5 * 5 + 1))
    loop.watcher.close()
    assert loop.reported == list(range(7))


@pytest.mark.parametrize("incidents", [3])
def test_to_look_for_incidents_each_step_waits_once(stream, loop):
    for step in range(7):
        with Ops() as ops:
            loop.step()
        assert (ops.waits, stream.waits) == (0, step + 1)
    loop.watcher.close()
    run = gs.load(loop.watcher.dir)
    assert (loop.reported, run.steps()) == (list(range(7)), [0, 5])
    assert run.scalars("loss")["value"].tolist() == [loss.item() for loss in loop.losses]


def test_steps_are_reported_in_order_once_ready_and_logs_keep_their_step(stream, loop):
    for step in range(5):
        if step == 4:
            stream.done = 3
        loop.step()
        loop.watcher.log("mine", 10 * step)
    assert (loop.reported, stream.waits) == ([0, 1, 2], 1)
    loop.watcher.flush()
    run = gs.load(loop.watcher.dir)
    assert run.scalars("mine")[["step", "value"]].values.tolist() == [[n, 10 * n] for n in range(5)]
    assert run.scalars("loss")["value"].tolist() == [loss.item() for loss in loop.losses]


def test_without_streams_losses_wait_on_the_device_until_one_is_overdue(
    monkeypatch, transfers, loop
):
    now = [0.0]
    monkeypatch.setattr(observer, "PATIENCE", 1.0)
    monkeypatch.setattr(observer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for now[0] in (0, 0.1, 0.5, 0.9):
        loop.step()
    assert (loop.reported, len(transfers)) == ([0], 1)
    now[0] = 1.2
    loop.step()
    assert (loop.reported, len(transfers)) == ([0, 1, 2, 3, 4], 2)


def test_a_snapshot_holds_the_devices_values(loop):
    model = loop.model
    snapshot = gs.snapshot(loop.step)
    loop.step()
    np.testing.assert_allclose(
        snapshot["0.weight", "weight_grad"], model[0].weight.grad.to_dense(), rtol=1e-6
    )


def test_a_packed_lstm_under_autocast_is_recorded_as_on_the_host(monkeypatch, transfers, tmp_path):
    def record(on_host):
        monkeypatch.setattr(device, "CPU_IS_HOST", on_host)
        torch.manual_seed(0)
        model = torch.nn.ModuleList([torch.nn.LSTM(2, 3), torch.nn.Linear(3, 2)])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batch = torch.nn.utils.rnn.pack_sequence([torch.randn(4, 2), torch.randn(2, 2)])
        with gs.watch(model, dir=tmp_path / str(on_host), incidents=0) as watcher:
            states = model[0](batch)[0].data
            with torch.autocast("cpu"):
                loss = model[1](states).float().square().sum()
            loss.backward()
            optimizer.step()
            assert len(transfers) == (0 if on_host else 1)
        return gs.load(watcher.dir)

    expected, found = record(on_host=True), record(on_host=False)
    assert_frame_equal(found.stats(), expected.stats(), rtol=1e-9, atol=1e-15)
    assert_frame_equal(found.timesteps("0"), expected.timesteps("0"), rtol=1e-9, atol=0)


@pytest.fixture
def reduced(monkeypatch):
    """The name and kind of each tensor that is read."""
    seen, real = Counter(), RecordDraft.add
    monkeypatch.setattr(
        RecordDraft, "add", lambda draft, x: seen.update([(x.name, x.kind)]) or real(draft, x)
    )
    return seen


def two_layers():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def accumulate(model, optimizer, micro_batches, clip):
    """Returns the norm of the first weight's gradient."""
    optimizer.zero_grad()
    for _ in range(micro_batches):
        model(torch.randn(5, 3)).square().sum().backward()
    norm = model[0].weight.grad.norm().item()
    clip(model.parameters(), 0.01)
    optimizer.step()
    return norm


@pytest.mark.parametrize("on_host", [True, False])
def test_a_gradient_is_reduced_once_a_step_also_in_a_short_one(
    monkeypatch, tmp_path, reduced, on_host
):
    monkeypatch.setattr(device, "CPU_IS_HOST", on_host)
    (model, optimizer), norms, counts = two_layers(), [], []
    with gs.watch(model, dir=tmp_path):
        for micro_batches in (4, 4, 2, 2, 4):
            norms.append(accumulate(model, optimizer, micro_batches, clip_grad_norm_))
            counts.append(reduced.pop(("0.weight", "weight_grad")))
    assert counts == [4, 1, 1, 1, 3]
    found = gs.load(tmp_path).stats("0.weight", "weight_grad")
    assert found["norm"].tolist() == pytest.approx(norms, rel=1e-6)


def test_a_loop_that_clips_values_has_its_gradients_read_after_each_micro_batch(tmp_path):
    model, optimizer = two_layers()
    with gs.watch(model, dir=tmp_path):
        norms = [accumulate(model, optimizer, n, clip_grad_value_) for n in (4, 4, 2)]
    found = gs.load(tmp_path).stats("0.weight", "weight_grad")
    assert found["norm"].tolist() == pytest.approx(norms, rel=1e-6)


def test_a_short_step_that_is_the_first_to_clip_values_lacks_them_and_says_so(tmp_path):
    model, optimizer = two_layers()
    with pytest.warns(gs.GradsightWarning, match="fewer micro"), gs.watch(model, dir=tmp_path):
        accumulate(model, optimizer, 4, clip_grad_norm_)
        for micro_batches in (2, 4, 2):
            accumulate(model, optimizer, micro_batches, clip_grad_value_)
    assert gs.load(tmp_path).stats("0.weight", "weight_grad")["step"].tolist() == [0, 2, 3]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_module_is_reduced_once(tmp_path, reduced, reentrant):
    model, optimizer = two_layers()
    with gs.watch(model, dir=tmp_path):
        x = torch.randn(5, 3, requires_grad=True)
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
        optimizer.step()
    assert reduced["0", "activation"] == reduced["0", "activation_grad"] == 1


def test_weights_outside_the_optimizer_do_not_make_unrecorded_steps_wait(
    monkeypatch, stream, tmp_path
):
    monkeypatch.setattr(device, "CPU_IS_HOST", False)
    monkeypatch.setattr(observer, "PATIENCE", math.inf)
    model, _ = two_layers()
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)

    def step():
        for _ in range(2):
            model(torch.randn(5, 3)).sum().backward()
        optimizer.step()

    with gs.watch(model, dir=tmp_path, every=9, incidents=0):
        step()
        waits = stream.waits
        with Ops() as ops:
            step()
        assert (ops.waits, ops.counts["allclose"], stream.waits) == (0, 0, waits)
