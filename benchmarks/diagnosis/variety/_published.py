"""Batches for published checkpoints, and the ways to fine-tune one."""

import random
from tempfile import TemporaryDirectory

import peft
import torch
import transformers
from torch.nn import functional as F

from benchmarks.diagnosis.variety._loops import PAGES, digits, train

STEPS = 40
SENTENCES = [
    [" ".join(part.split()) for part in page.split("\n\n") if len(part.split()) > 24]
    for page in sorted(PAGES, key=len)[-3:]
]


def texts(name):
    """Gives batches of tokens, with the page of Python's manual that each text is from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batch(count=4, length=24):
        pages = torch.randint(len(SENTENCES), (count,))
        chosen = [random.choice(SENTENCES[page]) for page in pages]
        ids = tokenizer(chosen, truncation=True, max_length=length, return_tensors="pt")
        return ids["input_ids"], pages

    return batch


def images(size, count=8):
    x, y = digits(count, (1, 8, 8))
    return {"pixel_values": F.interpolate(2 * x - 1, size).expand(-1, 3, -1, -1), "labels": y}


def with_lora(model, *modules, **options):
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(modules), **options)
    return peft.get_peft_model(model, config)


def tune(watch, model, batch, rate, **options):
    return train(watch, model.train(), lambda: model(**batch()).loss, rate, STEPS, **options)


def with_trainer(watch, model, examples, **options):
    with TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=4, max_steps=STEPS, save_strategy="no",
            report_to=[], disable_tqdm=True, use_cpu=True, seed=random.randrange(1000), **options,
        )  # fmt: skip
        with watch(model):
            result = transformers.Trainer(model, arguments, train_dataset=examples).train()
    return result.training_loss
