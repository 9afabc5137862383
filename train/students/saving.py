"""A student in training as a folder that plain `from_pretrained` loads, whether it is sharded or has adapters."""

import copy
import shutil
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import fresh_model, load_model, save_model
from teachercache.runtime.devices import DTYPES
from teachercache.runtime.launch import launched
from teachercache.runtime.shards import whole
from teachercache.train.students.lora import ADAPTER, has_lora, load_adapters, save_and_merge


def gather_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The whole weights on the first rank's host, one tensor after another. Every rank must call it."""
    tensors = ((name, whole(tensor)) for name, tensor in model.state_dict().items())
    return {name: tensor.cpu() for name, tensor in tensors if launched().rank == 0}


def save_student(
    model: PreTrainedModel, weights: dict[str, Tensor] | None, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """A sharded or adapted model needs its gathered `weights`. It is saved through a plain copy that holds them."""
    if weights is not None:
        with torch.device("meta"):
            plain = fresh_model(copy.deepcopy(model.config))
        if has_lora(model):
            save_and_merge(model, plain, weights, folder)
        else:
            plain.load_state_dict(weights, assign=True)
        if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            plain.get_output_embeddings().weight = plain.get_input_embeddings().weight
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
    model = load_model(str(folder), dtype=torch.float32)
    if (folder / ADAPTER).exists():
        load_adapters(model, folder)
    return model.state_dict()
