"""Watching keeps little alive, and forbids the program nothing."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

import gradsight as gs
from gradsight._adapters.torch.tensors import device

X = torch.randn(8, 6)


def step(model, x=X):
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def peak_bytes(work):
    """By the allocator's own account."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def test_the_peak_of_a_checkpointed_bert_rises_by_its_weights_and_a_tenth(watch):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=100, num_hidden_layers=8, **sizes)
    model, ids = transformers.BertForMaskedLM(config).train(), torch.randint(100, (16, 64))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(watching):
        with watching():
            for _ in range(2):
                model(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    bare = peak_bytes(partial(train, nullcontext))
    watched = peak_bytes(partial(train, partial(watch, model, tensors=())))
    assert watched <= 1.1 * bare + sum(each.nbytes for each in model.parameters())
    assert watch.run().steps() == [0, 1]


def test_an_input_can_be_resized(watch):
    model, buffer = nn.Linear(6, 1), torch.empty(1, 6)
    with watch(model):
        for size in (4, 8):
            step(model, buffer.resize_(size, 6).copy_(X[:size]))
    assert watch.run().stats(":input", "activation")["count"].tolist() == [24, 48]


def test_parameters_can_be_swapped_during_a_watch_and_after(watch):
    model = nn.Linear(6, 1)
    with watch(model) as watcher:
        step(model)
        torch.utils.swap_tensors(model.bias, nn.Parameter(torch.full((1,), 7.0)))
        step(model)
    torch.utils.swap_tensors(model.bias, nn.Parameter(torch.zeros(1)))
    assert gs.load(watcher.dir).stats("bias", "weight")["mean"].tolist()[1] == 7


@pytest.mark.parametrize("on_host", [True, False])
def test_selective_checkpointing_sees_none_of_our_ops(on_host, watch, monkeypatch):
    monkeypatch.setattr(device, "CPU_IS_HOST", on_host)
    model, seen = nn.Sequential(nn.Linear(6, 999), nn.Tanh(), nn.Linear(999, 1)), []

    def policy(_, op, *args, **kwargs):
        seen.append(op)
        return checkpoint.CheckpointPolicy.MUST_SAVE

    def train():
        seen.clear()
        contexts = partial(checkpoint.create_selective_checkpoint_contexts, policy)
        checkpoint.checkpoint(model, X, use_reentrant=False, context_fn=contexts).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return list(seen)

    expected = train()
    with watch(model):
        assert train() == expected
    assert watch.run().stats("1", "activation_grad")["count"].tolist() == [8 * 999]


def test_nothing_is_read_while_a_cuda_graph_is_captured(watch, monkeypatch):
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(gs.GradsightWarning, match="CUDA graph"), watch(model):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        model(X).sum().backward()
        optimizer.step()
    assert watch.run().steps() == []


def test_a_sweeps_finished_models_are_freed(tmp_path):
    storages, models = [], []
    with gs.watch(dir=tmp_path):
        for _ in range(3):
            model = nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300))
            step(model)
            storages.append(StorageWeakRef(model[1].weight.untyped_storage()))
            models.append(weakref.ref(model))
        del model
        gc.collect()
        assert all(each.expired() for each in storages) and not any(each() for each in models)
