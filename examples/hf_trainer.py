"""Distil from a cache with Hugging Face's Trainer, on one device: python examples/hf_trainer.py CACHE OUT"""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from teachercache import PackedModel, TeacherCache
from teachercache.train import LossConfig, distillation_loss

cache_folder, out = sys.argv[1:]
cache = TeacherCache.open(cache_folder)
config = LossConfig(kd="logits")


class Batches:
    """The cache's loader already shuffles, packs and prefetches, so it takes the place of the Trainer's."""

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.loader = cache.loader(batch_size=32, seed=0, epoch=epoch, attention=config.uses_attention)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return ({"batch": batch} for batch in self.loader)


class DistillationTrainer(Trainer):
    def get_train_dataloader(self):
        return Batches()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        batch = inputs["batch"].to(self.args.device)
        return distillation_loss(student(batch, attention=config.uses_attention), batch, config).loss


model = AutoModelForCausalLM.from_config(cache.teacher_config(), dtype=torch.float32)
student = PackedModel(model)  # shares the weights that the Trainer updates and saves
arguments = TrainingArguments(out, num_train_epochs=2, learning_rate=2e-4, logging_steps=1, save_strategy="no")
trainer = DistillationTrainer(model, arguments, processing_class=cache.tokenizer)
trainer.model_accepts_loss_kwargs = False  # the loss is already a mean
trainer.train()
trainer.save_model(out)
