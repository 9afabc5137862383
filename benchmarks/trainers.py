"""Timing one of Hugging Face's trainers. It imports no teachercache, since DistillKit has an environment of its own."""

import tempfile
from typing import Any

import torch
from clock import Clock
from transformers import PrinterCallback, Trainer, TrainerCallback


def fastest_arguments(bf16: bool, accumulation: int = 1) -> dict[str, Any]:
    """The training arguments that every peer shares."""
    return {
        "output_dir": tempfile.gettempdir(),  # nothing is saved
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 10**6,
        "learning_rate": 2e-4,
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0,
        "bf16": bf16,
        "gradient_checkpointing": False,  # on by default, and a third slower
        "remove_unused_columns": False,
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def time_trainer(trainer: Trainer, clock: Clock) -> None:
    """Train without end. The work of a step is its positions: tokens that are no padding and have a next token."""
    training_step = trainer.training_step
    positions = []

    def counted(model: torch.nn.Module, inputs: dict[str, torch.Tensor], *arguments: Any) -> torch.Tensor:
        mask = inputs.get("attention_mask")
        ids = inputs["input_ids"]
        positions.append((ids.numel() if mask is None else mask.sum()) - len(ids))
        return training_step(model, inputs, *arguments)

    class Ticking(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick(int(sum(positions)))
            positions.clear()

    trainer.training_step = counted
    trainer.add_callback(Ticking())
    trainer.remove_callback(PrinterCallback)
    trainer.train()
