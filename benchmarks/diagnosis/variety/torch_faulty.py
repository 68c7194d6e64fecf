"""Faults of today's training, in PyTorch. Each twin applies the fix that is printed."""

import copy

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW

from benchmarks.diagnosis.registry import faulty
from benchmarks.diagnosis.tuning._torch import mlp
from benchmarks.diagnosis.variety._loops import (
    DIGITS,
    PIXELS,
    Experts,
    Writer,
    characters,
    classifying,
    digits,
    next_character,
    train,
)
from benchmarks.diagnosis.variety.sequences import SMALL


def error(model):
    return (model.eval()(PIXELS).argmax(1) != DIGITS).float().mean().item()


def regularised():
    return nn.Sequential(
        nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)
    )


@faulty("target-leak", repair="one position")
def labels_not_shifted(watch, faulty):
    train(watch, model := Writer(1), next_character(model, shift=0 if faulty else 1))
    return model.error()


@faulty("target-leak", repair="as they are")
def labels_shifted_for_a_model_that_shifts(watch, faulty):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))

    def loss():
        x, y = characters()
        return model(x, labels=y if faulty else x).loss

    train(watch, model, loss, steps=200)
    return model(x := characters(256)[0], labels=x).loss.item()


@faulty("target-leak", is_certain=True, repair="causal mask")
def no_causal_mask(watch, faulty):
    train(watch, model := Writer(1, causal=not faulty), next_character(model))
    return model.error()


@faulty("target-leak", is_certain=True, repair="one direction")
def bidirectional_language_model(watch, faulty):
    reader = nn.GRU(16, 24, batch_first=True, bidirectional=faulty)
    model = nn.ModuleList([nn.Embedding(128, 16), reader, nn.Linear(48 if faulty else 24, 128)])
    return train(
        watch, model, next_character(lambda x: model[2](reader(model[0](x))[0])), steps=150
    )


@faulty("eval-mode", is_certain=True, repair="model.train()")
def left_in_eval_after_validation(watch, faulty):
    def validate(step):
        if step % 50 == 49:
            error(model)
            model.train(not faulty)

    train(watch, model := regularised(), classifying(model), before=validate)
    return error(model)


@faulty("eval-mode", is_certain=True, repair="model.train()")
def statistics_never_trained(watch, faulty):
    train(watch, model := regularised().train(not faulty), classifying(model))
    return error(model)


@faulty("schedule-mismatch", repair="once an epoch")
def schedule_for_epochs_stepped_each_batch(watch, faulty):
    period = 1 if faulty else 56
    model = mlp(64, 32, 10)
    train(watch, model, classifying(model), schedule=lambda step: 0.9 ** (step // period))
    return error(model)


@faulty("schedule-mismatch", repair="whole run")
def linear_decay_over_too_few_steps(watch, faulty):
    total, model = 40 if faulty else 300, Writer(1)
    train(watch, model, next_character(model), schedule=lambda step: max(1 - step / total, 0))
    return model.error()


@faulty("updates-rounded-away", repair="float32")
def pure_bfloat16(watch, faulty):
    model = mlp(64, 64, 10).to(dtype := torch.bfloat16 if faulty else torch.float32)
    train(watch, model, classifying(lambda x: model(x.to(dtype)).float()), 1e-4, 600)
    return error(model.float())


@faulty("learning-rate-high", repair="by 10")
def attention_logits_grow_at_a_high_rate(watch, faulty):
    train(watch, model := Writer(), next_character(model), 0.1 if faulty else 0.01)
    return model.error()


@faulty("attention-collapse", is_certain=True, repair="square root")
def attention_scaled_the_wrong_way(watch, faulty):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            scores = self.query(x) @ self.key(x).mT * (8 if faulty else 1 / 8)
            return scores.softmax(-1) @ self.value(x)

    model = nn.Sequential(
        nn.Linear(8, 64), nn.LayerNorm(64), Attention(), nn.Flatten(), nn.Linear(512, 10)
    )
    return train(watch, model, classifying(model, (8, 8)))


@faulty("router-collapse", is_certain=True, repair="its sign")
def balance_with_the_wrong_sign(watch, faulty):
    loss, sign = next_character(model := Writer(1, feed=Experts)), -1 if faulty else 1
    train(watch, model, lambda: loss() + sign * 0.01 * model.imbalance())
    return model.error()


@faulty("clipping-dominates", repair="Raise the limit")
def tiny_clipping_limit(watch, faulty):
    optimizer = SGD((model := mlp(64, 32, 10)).parameters(), 0.2)
    train(watch, model, classifying(model), optimizer, clip=0.005 if faulty else 1)
    return error(model)


@faulty("unscaled-targets", repair="Standardise the targets")
def prices_in_dollars_under_a_hand_written_loss(watch, faulty):
    model, (centre, spread) = mlp(8, 32, 1), (3e5, 1e5) if faulty else (0, 1)

    def loss():
        x = torch.randn(32, 8)
        return ((model(x) - (centre + spread * x[:, :1])) ** 2).mean()

    return train(watch, model, loss) / spread**2


@faulty("loss-scale-mismatch", repair="scaler.step")
def scaled_loss_with_a_plain_step(watch, faulty):
    optimizer = SGD((model := mlp(64, 32, 10)).parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", 1024)
    with watch(model):
        for _ in range(200):
            optimizer.zero_grad()
            scaler.scale(classifying(model)()).backward()
            if faulty:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
    return error(model)


@faulty("not-updated", "4.*", is_certain=True, repair="after the last change")
def head_replaced_in_mid_run(watch, faulty):
    optimizer = AdamW((model := regularised()).parameters(), 3e-3)

    def replace(step):
        if step == 100:
            model[4] = copy.deepcopy(model[4])
            if not faulty:
                optimizer.add_param_group({"params": model[4].parameters()})

    train(watch, model, classifying(model), optimizer, before=replace)
    return error(model)


@faulty("output-loss-mismatch", repair="Remove the last relu")
def relu_on_the_logits(watch, faulty):
    model = mlp(64, 32, 10).append(nn.ReLU() if faulty else nn.Identity())
    train(watch, model, classifying(model))
    return error(model)


@faulty("output-loss-mismatch", repair="Remove the last tanh")
def tanh_head_under_a_hand_written_loss(watch, faulty):
    model = mlp(4, 32, 1).append(nn.Tanh() if faulty else nn.Identity())

    def loss():
        x = torch.randn(32, 4)
        return (model(x) - (4 + 3 * x[:, :1])).abs().mean()

    return train(watch, model, loss, 1e-2)


@faulty("stalled", repair="hidden layer")
def no_hidden_layer(watch, faulty):
    model = nn.Linear(2, 1) if faulty else mlp(2, 16, 1)

    def loss():
        x = torch.randn(64, 2)
        return F.binary_cross_entropy_with_logits(model(x), (x.prod(1, True) > 0).float())

    return train(watch, model, loss, 1e-2)


@faulty("unscaled-inputs", ":input", repair="mean 0")
def features_far_from_centred(watch, faulty):
    model = mlp(64, 32, 10)

    def loss():
        x, y = digits()
        return F.cross_entropy(model(x + (15 if faulty else -0.3)), y)

    return train(watch, model, loss)
