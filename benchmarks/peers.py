"""The other ways to train a student: the paper's recipe, TRL's distillation and TRL's plain fine-tuning."""

from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from clock import Clock
from inputs import BATCH_SIZE, Inputs
from torch import Tensor
from torch.nn import functional as F
from trainers import fastest_arguments, time_trainer
from transformers import AutoModelForCausalLM, PreTrainedModel

from teachercache import TeacherCache
from teachercache.batches.batch import NO_TARGET
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.loading import load_config, load_tokenizer
from teachercache.runtime.devices import choose_device

PADDED_LENGTH = 128


def recipe(inputs: Inputs, cache: Path, clock: Clock) -> None:
    """Yamakoshi et al. in plain PyTorch: rows padded to 128, a live teacher, dense logits."""
    device = choose_device("auto")
    batches = list(TeacherCache.open(cache).loader(BATCH_SIZE, attention=False))
    teacher = AutoModelForCausalLM.from_pretrained(inputs.teacher).to(device)
    student = AutoModelForCausalLM.from_config(teacher.config).to(device).train()
    optimizer = torch.optim.AdamW(student.parameters(), 2e-4)
    tokens = np.mean([batch.labels.numel() for batch in batches[1:]])  # its cost is the same for any batch
    for batch in cycle(batches):
        real = (torch.arange(PADDED_LENGTH) < batch.lengths[:, None]).to(device)
        batch = batch.to(device)
        ids = torch.zeros_like(real, dtype=torch.int64).masked_scatter(real, batch.input_ids)
        with torch.no_grad():
            log_p = teacher(input_ids=ids, attention_mask=real, use_cache=False).logits[real].log_softmax(-1)
        log_q = student(input_ids=ids, attention_mask=real, use_cache=False).logits[real].log_softmax(-1)
        loss = F.nll_loss(log_q, batch.labels[0]) + 10 * F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(tokens)


def trl(
    teacher: str, student: str, micro_batches: Path, bf16: bool, accumulation: int, clock: Clock, chunked: bool = False
) -> None:
    """`GKDTrainer` on fixed data, with a frozen teacher in the precision of the job.

    `chunked` swaps in the loss of TRL's newer `DistillationTrainer`, which itself trains only on the student's answers.
    """
    from datasets import Dataset
    from trl.experimental.gkd import GKDConfig, GKDTrainer
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    class Chunked(GKDTrainer):
        def compute_loss(self, model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
            ids = inputs["input_ids"][:, :-1]
            ours = model
            theirs = self.teacher_model
            with torch.autocast(ids.device.type, torch.bfloat16, enabled=bf16):
                with torch.no_grad():
                    wanted = theirs.base_model(ids).last_hidden_state
                heads = (x.lm_head.weight for x in (ours, theirs))
                mask = inputs["labels"][:, 1:] >= 0
                return _chunked_divergence_loss(ours.base_model(ids).last_hidden_state, wanted, *heads, mask, 0.0)[0]

    def collate(items: list[dict[str, list[int]]]) -> dict[str, Tensor]:
        ids, labels = (stored[items[0]["input_ids"][0]][name] for name in ("input_ids", "labels"))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    stored = torch.load(micro_batches)
    tokenizer = load_tokenizer(teacher)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = (Chunked if chunked else GKDTrainer)(
        _model(student, torch.float32),
        _model(teacher, torch.bfloat16 if bf16 else torch.float32),
        GKDConfig(lmbda=0, beta=0, **fastest_arguments(bf16, accumulation)),
        collate,
        Dataset.from_dict({"input_ids": [[number] for number in range(len(stored))]}),
        processing_class=tokenizer,
    )
    keep_large_blocks()
    time_trainer(trainer, clock)


def sft(student: str, cache: Path, bf16: bool, accumulation: int, clock: Clock) -> None:
    """`SFTTrainer` with no teacher, on the cache's rows, which it packs."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = [
        {"input_ids": x.input_ids.tolist(), "assistant_masks": [0, *x.target_mask.int().tolist()]}
        for x in TeacherCache.open(cache)
    ]
    arguments = fastest_arguments(bf16, accumulation) | {"remove_unused_columns": True}
    config = SFTConfig(packing=True, max_length=max(len(row["input_ids"]) for row in rows), **arguments)
    model = _model(student, torch.float32)
    tokenizer = TeacherCache.open(cache).tokenizer
    keep_large_blocks()
    time_trainer(SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer), clock)


def sorted_micro_batches(cache: Path, tokens: int) -> Path:
    """The best case for a trainer that pads: rows of like length together, cut to the shortest, so no padding."""
    opened = TeacherCache.open(cache)
    path = cache.with_name(f"{cache.name}-{tokens}.pt")
    rows = sorted(opened.loader(1, attention=False), key=lambda row: -row.labels.numel())
    micro_batches = []
    while rows:
        count = max(round(tokens / rows[0].labels.numel()), 1)
        group = rows[:count]
        rows = rows[count:]
        length = group[-1].labels.numel()
        columns = [
            {
                "input_ids": row.input_ids,
                "labels": F.pad(row.labels[:, :-1], (1, 0), value=NO_TARGET),
                "slot_ids": torch.cat([row.top_ids, row.tail_ids], -1),
                "slot_logprobs": torch.cat([row.top_logprobs, row.tail_logprobs], -1).clamp_min(-30),
            }
            for row in group
        ]
        micro_batches.append({name: torch.cat([x[name][:, :length] for x in columns]) for name in columns[0]})
    torch.save(micro_batches, path)
    return path


def _model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    fused = {"activation_function": "gelu_pytorch_tanh"} if load_config(name).model_type == "gpt2" else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=False, **fused)
