"""LoRA through peft, and saving a student as a folder that plain `from_pretrained` loads, even if it is sharded."""

import copy
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError, gist
from teachercache.model.loading import fresh_model, load_model
from teachercache.model.model_files import hide_local_paths, save_model, save_tokenizer
from teachercache.runtime.devices import DTYPES
from teachercache.runtime.launch import launched
from teachercache.runtime.ranks import whole
from teachercache.train.quantising.gguf_student import TRAINED_FILE

ADAPTER = "adapter"  # a folder inside the model's, where `from_pretrained` does not look


def gather_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The whole weights on the first rank's host, one tensor after another. Every rank must call it."""
    tensors = ((name, whole(tensor)) for name, tensor in model.state_dict().items())
    return {name: tensor.cpu() for name, tensor in tensors if launched().rank == 0}


def save_student(
    model: PreTrainedModel, weights: dict[str, Tensor] | None, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """A sharded or adapted model needs its gathered `weights`. It is saved through a plain copy that holds them."""
    if hasattr(model, "gguf"):
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)
        save_tokenizer(tokenizer, folder)
        hide_local_paths(folder)
        model.gguf.save(folder)
        return
    if weights is not None:
        with torch.device("meta"):
            plain = fresh_model(copy.deepcopy(model.config))
        if has_lora(model):
            save_and_merge(model, plain, weights, folder)
        else:
            plain.load_state_dict(weights, assign=True)
        if getattr(model.config, "tie_word_embeddings", False):
            plain.get_output_embeddings().weight = plain.get_input_embeddings().weight
            plain.config.tie_word_embeddings = True  # which peft's merge of trained rows switches off
        plain.generation_config = model.generation_config
        model = plain
    save_model(model, tokenizer, folder)


def save_rounded(source: Path, dtype: str, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Copy a saved student in a lower precision. transformers keeps in fp32 the layers that need it."""
    model = load_model(str(source), dtype=DTYPES[dtype])
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise TeacherCacheError(
            f"--save-dtype {dtype} cannot hold the model's largest weights. Take the model from {source}, in fp32."
        )
    save_model(model, tokenizer, folder)
    if (source / ADAPTER).exists():
        shutil.copytree(source / ADAPTER, folder / ADAPTER)


def saved_weights(folder: Path) -> dict[str, Tensor]:
    """A saved student's weights, or those of its adapters, by their names in training."""
    if (folder / TRAINED_FILE).exists():
        return safetensors.torch.load_file(folder / TRAINED_FILE)
    model = load_model(str(folder), dtype=torch.float32)
    if (folder / ADAPTER).exists():
        load_adapters(model, folder)
    return model.state_dict()


def add_lora(model: PreTrainedModel, rank: int, tokens: list[int]) -> None:
    """Freeze the model, and give each linear layer but the head an adapter whose update is scaled by 2.

    The rows of `tokens` in the embeddings and the head are trained too.
    """
    from peft import LoraConfig, get_peft_model

    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    options: dict[str, Any] = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "fan_in_fan_out": transposed}
    if tokens:
        tables = [
            model.get_input_embeddings(),
            *([] if model.config.tie_word_embeddings else [model.get_output_embeddings()]),
        ]
        options["trainable_token_indices"] = {name: tokens for name, x in model.named_modules() if x in tables}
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
