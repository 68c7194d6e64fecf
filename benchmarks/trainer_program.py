"""A usual fine-tuning script, for real_size.py: python trainer_program.py gpt2|lora FOLDER"""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

STEPS, BATCH, TOKENS = 24, 2, 64

name, folder = sys.argv[1:]
torch.manual_seed(0)
if name == "gpt2":
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
else:
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"
    )
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM"))
rows = torch.randint(20_000, (STEPS * BATCH, TOKENS))
settings = TrainingArguments(
    folder,
    max_steps=STEPS,
    per_device_train_batch_size=BATCH,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
Trainer(model, settings, train_dataset=[{"input_ids": x, "labels": x} for x in rows]).train()
