"""Distil from a cache with Hugging Face's Trainer: [torchrun --nproc-per-node N] examples/hf_trainer.py CACHE OUT"""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from teachercache import TeacherCache
from teachercache.train import CacheTrainerMixin, LossConfig


class Distiller(CacheTrainerMixin, Trainer):  # or TRL's SFTTrainer, with an SFTConfig
    pass


cache_folder, out = sys.argv[1:]
cache = TeacherCache.open(cache_folder)
model = AutoModelForCausalLM.from_config(cache.teacher_config(), dtype=torch.float32)
model.generation_config = cache.generation_config()  # so that the student stops where the cached answers do
arguments = TrainingArguments(out, num_train_epochs=2, per_device_train_batch_size=32, learning_rate=2e-4)
trainer = Distiller(model, arguments, cache=cache, loss=LossConfig(kd="logits"))
trainer.train()
trainer.save_model(out)
