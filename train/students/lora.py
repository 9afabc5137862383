"""LoRA through peft. The adapters go into the student in place, so the rest of a run sees an ordinary model."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError, gist

ADAPTER = "adapter"  # a folder inside the model's, where `from_pretrained` does not look


def add_lora(model: PreTrainedModel, rank: int) -> None:
    """Freeze the model, and give each linear layer but the head an adapter whose update is scaled by 2."""
    from peft import LoraConfig, get_peft_model

    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    options: dict[str, Any] = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "fan_in_fan_out": transposed}
    try:
        get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, **options))
    except ValueError as error:
        raise TeacherCacheError(f"peft cannot adapt {type(model).__name__}: {gist(error)}. Leave out --lora.") from None


def has_lora(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def save_and_merge(model: PreTrainedModel, empty: PreTrainedModel, weights: dict[str, Tensor], folder: Path) -> None:
    """Save the adapters of `model`, whose `weights` these are, and fill its `empty` copy with the merged weights.

    Merging into the model itself and taking it back would leave rounding errors in a run that goes on.
    """
    from peft import get_peft_model

    adapted: Any = get_peft_model(empty, model.peft_config["default"], low_cpu_mem_usage=True)
    empty.load_state_dict(weights, assign=True)
    adapted.save_pretrained(folder / ADAPTER, save_embedding_layers=False)
    adapted.merge_and_unload(safe_merge=True)  # which writes into no tensor of `weights`


def load_adapters(merged: PreTrainedModel, folder: Path) -> None:
    """Put the adapters that were saved in a model's folder into it, under the names that they had in training."""
    from peft import PeftModel

    PeftModel.from_pretrained(merged, folder / ADAPTER, torch_device="cpu")
