"""Healthy transformers, mixtures of experts and recurrent networks, from scratch."""

import math
from functools import partial

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.variety._loops import (
    Experts,
    Writer,
    characters,
    classifying,
    digits,
    next_character,
    train,
)

SMALL = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2,
}  # fmt: skip


def continuing(model):
    return lambda: model(**dict.fromkeys(["input_ids", "labels"], characters()[0])).loss


@healthy
def one_block(watch):
    return train(watch, model := Writer(1), next_character(model))


@healthy
def six_blocks_with_a_cosine_schedule(watch):
    def schedule(step):
        return min((step + 1) / 30, (1 + math.cos(math.pi * step / 200)) / 2)

    return train(watch, model := Writer(6), next_character(model), 5e-3, 200, schedule, clip=1)


@healthy
def under_autocast(watch):
    loss = torch.autocast("cpu", torch.bfloat16)(next_character(model := Writer(1)))
    return train(watch, model, loss, steps=150)


@healthy
def switch_of_four_experts(watch):
    loss = next_character(model := Writer(feed=Experts))
    return train(watch, model, lambda: loss() + 0.01 * model.imbalance(), steps=200)


@healthy
def two_of_eight_experts(watch):
    loss = next_character(model := Writer(1, feed=partial(Experts, count=8, chosen=2)))
    return train(watch, model, lambda: loss() + 0.02 * model.imbalance(), steps=200)


@healthy
def llama(watch):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=1))
    return train(watch, model, continuing(model), steps=200, clip=1)


@healthy
def mixtral(watch):
    config = hf.MixtralConfig(
        **SMALL, num_key_value_heads=2, num_local_experts=4, output_router_logits=True,
        router_aux_loss_coef=0.02,
    )  # fmt: skip
    return train(watch, model := hf.MixtralForCausalLM(config), continuing(model), steps=150)


@healthy
def masked_language_model(watch):
    model = hf.BertForMaskedLM(hf.BertConfig(**SMALL, initializer_range=0.2))

    def loss():
        ids = characters(64, 8)[0]
        hidden = torch.rand(ids.shape) < 0.2
        return model(ids.masked_fill(hidden, 1), labels=ids.masked_fill(~hidden, -100)).loss

    return train(watch, model, loss, steps=200)


@healthy
def encoder_decoder_that_copies(watch):
    config = hf.T5Config(
        vocab_size=128, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2,
        decoder_start_token_id=0,
    )  # fmt: skip
    return train(
        watch, model := hf.T5ForConditionalGeneration(config), continuing(model), steps=200
    )


@healthy
def torchs_transformer_reverses_digits(watch):
    model = nn.ModuleDict({
        "tokens": nn.Embedding(11, 32), "places": nn.Embedding(6, 32), "head": nn.Linear(32, 10),
        "body": nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
    })  # fmt: skip
    mask = nn.Transformer.generate_square_subsequent_mask(6)

    def loss():
        x = torch.randint(10, (32, 6))
        given = F.pad(x.flip(1)[:, :-1], (1, 0), value=10)
        source, target = (model.tokens(ids) + model.places.weight for ids in (x, given))
        return F.cross_entropy(model.head(model.body(source, target, tgt_mask=mask)).mT, x.flip(1))

    return train(watch, model, loss, steps=200)


@healthy
def vision_transformer(watch):
    config = hf.ViTConfig(**SMALL, image_size=8, patch_size=2, num_channels=1, num_labels=10)
    model = hf.ViTForImageClassification(config)

    def loss():
        x, y = digits(shape=(1, 8, 8))
        return model(x, labels=y).loss

    return train(watch, model, loss, 2e-3, 200)


@healthy
def lstm_language_model_with_clipped_sgd(watch):
    model = nn.ModuleList(
        [nn.Embedding(128, 32), nn.LSTM(32, 48, batch_first=True), nn.Linear(48, 128)]
    )
    loss = next_character(lambda ids: model[2](model[1](model[0](ids))[0]))
    return train(watch, model, loss, torch.optim.SGD(model.parameters(), 10), clip=0.25)


@healthy
def bidirectional_gru(watch):
    model = nn.ModuleList(
        [nn.GRU(2, 16, 2, bidirectional=True, batch_first=True), nn.Linear(32, 10)]
    )
    loss = classifying(lambda x: model[1](model[0](x)[0][:, -1]), (32, 2))
    return train(watch, model, loss, 1e-2, 120)


@healthy
def bidirectional_tagger(watch):
    """It tags each character with whether a space comes next."""
    reader = nn.LSTM(16, 16, bidirectional=True, batch_first=True)
    model = nn.ModuleList([nn.Embedding(128, 16), reader, nn.Linear(32, 2)])

    def loss():
        x, following = characters()
        return F.cross_entropy(model[2](reader(model[0](x))[0]).mT, (following == 32).long())

    return train(watch, model, loss, steps=150)


@healthy
def transcription_with_ctc(watch):
    model = nn.ModuleList([nn.GRU(8, 32, batch_first=True), nn.Linear(32, 11)])

    def loss():
        x, y = digits(32, (8, 8))
        odds = model[1](model[0](x.view(16, 16, 8))[0]).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(odds, y.view(16, 2), [16] * 16, [2] * 16, blank=10)

    return train(watch, model, loss, 1e-2, 200)
