"""A Hugging Face fine-tuning job that knows nothing of gradsight."""

import peft
import torch
import transformers

STEPS, MICRO_BATCHES, CLIP, RATE = 2, 2, 0.01, 0.5


def load():
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    torch.manual_seed(0)
    return peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    )


def examples():
    shape, generator = (STEPS * MICRO_BATCHES, 5), torch.Generator().manual_seed(1)
    ids = torch.randint(1000, shape, generator=generator)
    labels = ids.index_fill(1, torch.tensor(0), -100)  # nothing predicts the first token
    return [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]


def trained(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def fit(model, folder):
    """Returns the losses that the Trainer logged."""
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=MICRO_BATCHES,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples())
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    model = load()
    fit(model, ".")
    torch.save(trained(model), "trained.pt")
