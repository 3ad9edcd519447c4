"""Hugging Face's Trainer on a tiny GPT-2, with a loader worker."""

import probe
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, default_data_collator


def collate(samples):
    probe.report("loader")
    return default_data_collator(samples)


torch.manual_seed(0)
config = GPT2Config(vocab_size=512, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(512, (32, 32))]
arguments = TrainingArguments(
    "output",
    num_train_epochs=1,
    save_strategy="no",
    report_to="none",
    dataloader_num_workers=1,
    dataloader_persistent_workers=True,
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, collate, samples)
probe.hold("main", trainer.train().training_loss)
