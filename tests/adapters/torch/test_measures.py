"""Attention by head and load by expert, against the same worked out by hand."""

import copy

import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax
from scipy.stats import entropy
from torch import nn
from torch.nn import functional as F

import gradsight as gs

X = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0))
LATER = torch.ones(6, 6, dtype=torch.bool).triu(1)
TINY = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def record(folder, model, loss):
    """One step, which must leave the weights as an unwatched one does."""
    twin = copy.deepcopy(model)

    def step(each):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        loss(each).backward()
        optimizer.step()

    step(twin)
    with gs.watch(model, dir=folder):
        step(model)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    return gs.load(folder)


def assert_heads(table, logits):
    logits = logits.detach().double().numpy()
    np.testing.assert_allclose(table["max_logit"], logits.max(axis=(0, 2, 3)), rtol=1e-5)
    by_query = entropy(softmax(logits, axis=-1), axis=-1)
    np.testing.assert_allclose(table["entropy"], by_query.mean(axis=(0, 2)), rtol=1e-5)


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.query, self.key, self.attend = nn.Linear(8, 8), nn.Linear(8, 8), attend

    def forward(self, x):
        return self.attend(heads(self.query(x)), heads(self.key(x)), heads(x))


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q / 2, k, v, ~LATER, scale=1),
        lambda q, k, v: (q @ k.mT / 2).masked_fill(LATER, -1e9).softmax(-1) @ v,
    ],
    ids=["causal", "masked", "by hand"],
)
def test_heads_of_attention_in_a_module(tmp_path, attend):
    model = nn.Sequential(layer := Attention(attend))
    logits = (heads(layer.query(X)) @ heads(layer.key(X)).mT / 2).masked_fill(LATER, -torch.inf)
    table = record(tmp_path, model, lambda each: each(X).square().mean()).attention()
    assert table[["step", "name", "head"]].values.tolist() == [[0, "0", 0], [0, "0", 1]]
    assert_heads(table, logits)


def test_heads_of_torchs_own_layer(tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    projected = F.linear(X, model.self_attn.in_proj_weight, model.self_attn.in_proj_bias)
    query, key, _ = map(heads, projected.chunk(3, -1))
    run = record(tmp_path, model, lambda each: each(X, LATER).square().mean())
    assert_heads(run.attention("self_attn"), (query @ key.mT / 2).masked_fill(LATER, -torch.inf))


def test_a_published_architecture_with_shared_keys_and_experts(tmp_path):
    config = transformers.MixtralConfig(
        **TINY, num_attention_heads=2, num_key_value_heads=1, num_local_experts=4,
        initializer_range=0.5,
    )  # fmt: skip
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(16, (3, 6))
    (eager := copy.deepcopy(model)).set_attn_implementation("eager")
    with torch.no_grad():
        seen = eager(ids, output_attentions=True, output_router_logits=True)
    run = record(tmp_path, model, lambda each: each(ids, labels=ids).loss)
    expected = entropy(seen.attentions[0].double(), axis=-1).mean(axis=(0, 2))
    np.testing.assert_allclose(run.attention()["entropy"], expected, rtol=1e-4)
    chosen = seen.router_logits[0].topk(2).indices.flatten()
    assert run.experts()["tokens"].tolist() == chosen.bincount(minlength=4).tolist()
    assert run.experts()["load"].sum() == pytest.approx(1)


def test_a_long_sequence_is_sampled(tmp_path):
    model = nn.Sequential(layer := Attention(F.scaled_dot_product_attention))
    x = torch.randn(2, 512, 8)
    logits = (heads(layer.query(x)) @ heads(layer.key(x)).mT / 2).detach()
    table = record(tmp_path, model, lambda each: each(x).square().mean()).attention()
    assert (table["max_logit"] <= logits.amax((0, 2, 3)).numpy() + 1e-5).all()
    whole = entropy(logits.softmax(-1), axis=-1).mean(axis=(0, 2))
    np.testing.assert_allclose(table["entropy"], whole, rtol=0.01)


def test_a_softmax_over_classes_is_no_attention_and_its_argmax_no_router(tmp_path):
    class Tagger(nn.Linear):
        def forward(self, x):
            odds = super().forward(x).softmax(-1)
            return odds, odds.argmax(-1)

    run = record(tmp_path, Tagger(8, 6), lambda each: each(X)[0].square().mean())
    assert run.attention().empty
    assert run.experts().empty
