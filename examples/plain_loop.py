"""Distil from a cache in a loop of your own: python examples/plain_loop.py CACHE OUT"""

import sys

import torch
from transformers import AutoModelForCausalLM

from teachercache import PackedModel, TeacherCache
from teachercache.train import LossConfig, distillation_loss

cache_folder, out = sys.argv[1:]
cache = TeacherCache.open(cache_folder)
config = LossConfig(kd="logits")
device = "cuda" if torch.cuda.is_available() else "cpu"

model = AutoModelForCausalLM.from_config(cache.teacher_config(), dtype=torch.float32).to(device)
student = PackedModel(model).train()
optimizer = torch.optim.AdamW(student.parameters(), lr=2e-4, fused=True)

for epoch in range(2):
    for batch in cache.loader(batch_size=32, seed=0, epoch=epoch, attention=config.uses_attention):
        batch = batch.to(device)
        losses = distillation_loss(student(batch, attention=config.uses_attention), batch, config)
        losses.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}  loss {losses.loss.item():.3f}  ce {losses.ce.item():.3f}")

model.save_pretrained(out)
cache.tokenizer.save_pretrained(out)
