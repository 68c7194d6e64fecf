"""Healthy fine-tunes of published checkpoints, which are downloaded from Hugging Face."""

import torch
import transformers as hf
from torch.nn import functional as F

from benchmarks.diagnosis.registry import healthy
from benchmarks.diagnosis.variety._loops import train
from benchmarks.diagnosis.variety._published import (
    STEPS,
    images,
    texts,
    tune,
    with_lora,
    with_trainer,
)

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, MINI = "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"


def continuing(name):
    batch = texts(name)
    return lambda: dict.fromkeys(["input_ids", "labels"], batch(2)[0])


def completing(name):
    batch = texts(name)
    return lambda: dict(
        zip(["input_ids", "labels"], map(torch.clone, batch()[0].chunk(2, 1)), strict=True)
    )


@healthy
def language_model_under_the_trainer(watch):
    examples = [{"input_ids": ids, "labels": ids} for ids in texts(GPT2)(160)[0]]
    return with_trainer(watch, hf.AutoModelForCausalLM.from_pretrained(GPT2), examples)


@healthy
def chat_model_with_lora(watch):
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return tune(watch, with_lora(model, "q_proj", "v_proj"), continuing(SMOL), 2e-4)


@healthy
def encoder_decoder(watch):
    return tune(watch, hf.AutoModelForSeq2SeqLM.from_pretrained(T5), completing(T5), 1e-4, clip=1)


@healthy
def encoder_decoder_with_lora(watch):
    model = with_lora(hf.AutoModelForSeq2SeqLM.from_pretrained(T5), "q", "v")
    return tune(watch, model, completing(T5), 1e-3)


@healthy
def text_classifier_under_the_trainer(watch):
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINI, num_labels=3)
    examples = [{"input_ids": x, "labels": y} for x, y in zip(*texts(MINI)(160), strict=True)]
    return with_trainer(watch, model, examples, learning_rate=2e-5, warmup_steps=4)


@healthy
def sentence_embeddings(watch):
    """Mean pooling leaves the checkpoint's pooler unused."""
    model, batch = hf.AutoModel.from_pretrained(MINI).train(), texts(MINI)

    def loss():
        halves = batch(8)[0].chunk(2, 1)
        a, b = (F.normalize(model(ids).last_hidden_state.mean(1)) for ids in halves)
        return F.cross_entropy(20 * a @ b.T, torch.arange(8))

    return train(watch, model, loss, 2e-5, STEPS)


def classifier(name):
    return hf.AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True
    )


@healthy
def resnet(watch):
    return tune(watch, classifier("microsoft/resnet-50"), lambda: images(48), 1e-4)


@healthy
def vision_transformer_with_lora(watch):
    model = with_lora(
        classifier("facebook/dinov2-small"), "q_proj", "v_proj", modules_to_save=["classifier"]
    )
    return tune(watch, model, lambda: images(42), 5e-4)


@healthy
def vision_transformer(watch):
    return tune(watch, classifier("facebook/dinov2-small"), lambda: images(42), 1e-5)


@healthy
def speech_with_lora(watch):
    """It learns to write down which of four tones it hears."""
    name = "openai/whisper-tiny"
    processor = hf.AutoProcessor.from_pretrained(name)
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    model.freeze_encoder()

    def batch():
        tone = int(torch.randint(4, ()))
        sound = torch.sin(torch.arange(16000) * 0.1 * (1 + tone)) + 0.1 * torch.randn(16000)
        words = f"It is a {['low', 'deep', 'bright', 'high'][tone]} tone."
        return processor(sound.numpy(), sampling_rate=16000, text=words, return_tensors="pt")

    adapted = [n for n, _ in model.named_modules() if "decoder" in n and n.endswith("q_proj")]
    return tune(watch, with_lora(model, *adapted), batch, 1e-3)
