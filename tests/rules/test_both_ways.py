"""Faults that `check` and `diagnose` both find, with the same severity, and their likenesses."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import gradsight as gs

IDS = torch.randint(12, (6, 10), generator=torch.Generator().manual_seed(0))
X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
CLASSES = X[:, :3].argmax(1)
TINY = {
    "vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
    "num_attention_heads": 2, "max_position_embeddings": 10,
}  # fmt: skip


def stepper(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-2)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return model, step


class Reader(nn.Module):
    def __init__(self, mixer, mix):
        super().__init__()
        self.tokens, self.mixer, self.mix, self.head = (
            nn.Embedding(12, 8),
            mixer,
            mix,
            nn.Linear(8, 12),
        )

    def forward(self, ids):
        return self.head(self.mix(self.mixer, self.tokens(ids)))


def reading(mixer, mix, shift=1):
    model = Reader(mixer, mix)
    return stepper(model, lambda: F.cross_entropy(model(IDS[:, :8]).mT, IDS[:, shift : 8 + shift]))


def attending(causal=True, shift=1):
    mask = nn.Transformer.generate_square_subsequent_mask(8) if causal else None
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return reading(layer, lambda layer, x: layer(x, mask), shift)


def recurrent(both_ways=False, shift=1):
    layer = nn.GRU(8, 4 if both_ways else 8, batch_first=True, bidirectional=both_ways)
    return reading(layer, lambda layer, x: layer(x)[0], shift)


def llama(shift=0):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
    return stepper(model, lambda: model(IDS[:, :8], labels=IDS[:, shift : 8 + shift]).loss)


def encoder_as_a_language_model():
    model = transformers.BertLMHeadModel(transformers.BertConfig(**TINY))
    return stepper(model, lambda: model(IDS, labels=IDS).loss)


def prompt_that_sees_itself():
    mask = nn.Transformer.generate_square_subsequent_mask(8)
    mask[:3, :3] = 0
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, labels = Reader(layer, lambda layer, x: layer(x, mask)), IDS[:, 1:9].clone()
    labels[:, :2] = -100
    return stepper(model, lambda: F.cross_entropy(model(IDS[:, :8]).mT, labels))


def encoder_that_copies():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**TINY))
    return stepper(model, lambda: model(IDS, labels=IDS).loss)


def unused_pooler():
    model = transformers.BertModel(transformers.BertConfig(**TINY))
    return stepper(model, lambda: F.cross_entropy(model(IDS)[0][:, 0], IDS[:, 0] % 8))


def network(*middle, units=3):
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.ReLU(), nn.Linear(16, units))


def classifying(model, x=X, optimizer=None):
    return stepper(model, lambda: F.cross_entropy(model(x).float(), CLASSES), optimizer)


def half(rate):
    model = network().bfloat16()
    return classifying(model, X.bfloat16(), torch.optim.Adam(model.parameters(), rate))


def in_eval(layer):
    return classifying(network(layer).eval())


def frozen_statistics():
    model = network(nn.BatchNorm1d(16), nn.Dropout())
    model(X)
    model[1].eval()
    return classifying(model)


def regression(scale):
    model = network(units=1)
    return stepper(model, lambda: F.mse_loss(model(X), scale * (X[:, :1] + 3)))


def scaled(scales_loss=True, unscales=True):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 256)

    def step():
        optimizer.zero_grad()
        scaled_loss = scaler.scale(loss := F.cross_entropy(model(X), CLASSES))
        (scaled_loss if scales_loss else loss).backward()
        if unscales:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()

    return model, step


def starting_at(value, model, *layers):
    for place in layers:
        for parameter in model[place].parameters():
            nn.init.constant_(parameter, value)
    return classifying(model)


def equal_rows_of_an_embedding():
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    nn.init.zeros_(model[0].weight)
    return stepper(model, lambda: F.cross_entropy(model(IDS[:, 0]), (IDS[:, 0] + 1) % 12))


def one_example_at_a_time():
    model = network(units=1)
    return stepper(model, lambda: torch.stack([(model(x) - x.sum()) ** 2 for x in X[:4]]).sum())


FAULTS = {
    "labels not shifted": (partial(attending, shift=0), "target-leak", "warning"),
    "no causal mask": (partial(attending, causal=False), "target-leak", "warning"),
    "labels shifted twice": (partial(llama, 1), "target-leak", "warning"),
    "BERT with no causal mask": (encoder_as_a_language_model, "target-leak", "warning"),
    "a GRU's labels not shifted": (partial(recurrent, shift=0), "target-leak", "warning"),
    "a GRU that reads both ways": (partial(recurrent, True), "target-leak", "warning"),
    "untrained statistics": (partial(in_eval, nn.BatchNorm1d(16)), "eval-mode", "warning"),
    "dropout that is off": (partial(in_eval, nn.Dropout()), "eval-mode", "note"),
    "pure bfloat16": (partial(half, 1e-5), "updates-rounded-away", "warning"),
    "huge targets": (partial(regression, 1e5), "unscaled-targets", "warning"),
    "a scale that stays in": (partial(scaled, unscales=False), "loss-scale-mismatch", "error"),
    "a scale that never came": (partial(scaled, scales_loss=False), "loss-scale-mismatch", "error"),
    "inputs off centre": (lambda: classifying(network(), 8 + X / 4), "unscaled-inputs", "warning"),
    "equal neurons": (lambda: starting_at(0.1, network(), 0, 2), "identical-neurons", "error"),
    "an unused pooler": (unused_pooler, "no-gradient", "note"),
}  # fmt: skip
HEALTHY = {
    "causal attention": attending,
    "a prompt that sees itself": prompt_that_sees_itself,
    "a GRU": recurrent,
    "llama": llama,
    "an encoder that copies": encoder_that_copies,
    "chosen layers frozen": frozen_statistics,
    "bfloat16 at a brisk rate": partial(half, 3e-2),
    "targets in the tens": partial(regression, 3),
    "loss scaling": scaled,
    "one layer of zeros": lambda: starting_at(0, nn.Sequential(nn.Linear(4, 3)), 0),
    "an embedding of zeros": equal_rows_of_an_embedding,
    "one example at a time": one_example_at_a_time,
}


def reports(make, folder):
    torch.manual_seed(0)
    model, step = make()
    checked = gs.check(step)
    with gs.watch(model, dir=folder, incidents=0):
        for _ in range(12):
            step()
    found = checked, gs.diagnose(folder)
    assert not [x for report in found for x in report.unchecked if "the rule failed" in x]
    return found


@pytest.mark.parametrize("fault", FAULTS)
def test_both_name_the_fault_first(fault, tmp_path):
    make, *expected = FAULTS[fault]
    for report in reports(make, tmp_path):
        assert [report.findings[0].code, report.findings[0].severity] == expected, report


@pytest.mark.parametrize("likeness", HEALTHY)
def test_neither_finds_fault_with_a_healthy_likeness(likeness, tmp_path):
    codes = {code for _, code, _ in FAULTS.values()}
    for report in reports(HEALTHY[likeness], tmp_path):
        assert not [f for f in report.findings if f.severity != "note" or f.code in codes], report


@pytest.mark.parametrize(("left", "codes"), [(1, ["target-leak"]), (2, [])])
def test_check_sees_a_convolution_reach_ahead(left, codes):
    def mix(layer, x):
        return layer(F.pad(x.mT, (left, 2 - left))).mT.relu()

    _, step = reading(nn.Conv1d(8, 8, 3), mix)
    assert [finding.code for finding in gs.check(step).findings] == codes
