"""Transformers' Trainer on the backend: rankmesh run -n 2 with_trainer.py [BACKEND]"""

import sys
import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import rankmesh.torch  # noqa: F401

# Trainer keeps a default group that exists already. Its `ddp_backend` takes only names it knows.
dist.init_process_group(sys.argv[1] if sys.argv[1:] else "rankmesh")

set_seed(0)
sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
sequences = (torch.randint(32, (128, 1)) + torch.arange(16)) % 32  # It learns to count.
dataset = [{"input_ids": each, "labels": each} for each in sequences]

with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        max_steps=8,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train()

if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"{trainer.args.world_size} ranks on {dist.get_backend()}, losses {losses}")
dist.destroy_process_group()
