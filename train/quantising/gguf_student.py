"""A student whose weights are a GGUF file's. It trains the blocks' scales and the norms, and writes them back."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from gguf import GGML_QUANT_SIZES, MODEL_ARCH_NAMES, GGUFReader, ReaderTensor, get_tensor_name_map
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import GGUF_FILE
from teachercache.runtime.fast_paths import noise
from teachercache.train.quantising import blocks
from teachercache.train.shrinking.anatomy import find_layers

TRAINED_FILE = "trained.safetensors"
GAIN = 20.0  # a scale's relative change for a change of 1 in its parameter, so that one rate suits it and the norms


class Counterpart(NamedTuple):
    """The tensor of the file that holds one of a model's weights."""

    name: str
    rows: Tensor  # which of the tensor's rows each of the weight's is. The converter reorders those of Q and K
    offset: float  # that the converter added, as it does to Gemma's norms


def find_counterparts(model: PreTrainedModel, whole: Path) -> dict[str, Counterpart]:
    """By comparing the weights with their unquantised file. Refuses a model whose matrices are not each found there."""
    reader = GGUFReader(whole)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    architecture = next(
        x for x, name in MODEL_ARCH_NAMES.items() if name == reader.fields["general.architecture"].contents()
    )
    names = get_tensor_name_map(architecture, len(find_layers(model)))
    found = {}
    for name, weight in model.named_parameters():
        tensor = tensors.get(names.get_name(name, try_suffixes=(".weight",)) or "")
        ours = weight.detach().float()
        ours = ours.t() if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else ours
        if tensor is None or tensor.n_elements != ours.numel():
            continue
        theirs = values_of(tensor).view(ours.shape)
        rows = torch.arange(len(ours))
        offset = float((theirs - ours).mean().round()) if ours.ndim == 1 else 0.0
        if ours.ndim == 2 and not torch.equal(theirs, ours):
            direction = noise(ours.shape[1], device=ours.device).double()
            rows[(ours.double() @ direction).argsort()] = (theirs.double() @ direction).argsort()
        if torch.allclose(theirs[rows], ours + offset, atol=1e-6):
            found[name] = Counterpart(tensor.name, rows, offset)
    if lost := [name for name, weight in model.named_parameters() if weight.ndim > 1 and name not in found]:
        raise TeacherCacheError(
            f"--gguf cannot train a {model.config.model_type} model: llama.cpp stores {lost[0]} in another form. "
            "Use `tc export` to quantise it without training."
        )
    return found


def values_of(tensor: ReaderTensor) -> Tensor:
    return blocks.unpack(np.array(tensor.data), tensor.tensor_type)


def blocks_of(tensor: ReaderTensor) -> np.ndarray:
    """A view of the file's own bytes."""
    return tensor.data.reshape(-1, GGML_QUANT_SIZES[tensor.tensor_type][1])


class QuantisedLinear(nn.Module):
    """Its weight is unpacked for each pass and again for the backward one, so only the codes stay in memory."""

    start: Tensor
    rows: Tensor

    def __init__(self, tensor: ReaderTensor, rows: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer(
            "start", blocks.read_scales(blocks_of(tensor), tensor.tensor_type).float(), persistent=False
        )
        for number, multiples in enumerate(blocks.multiples(blocks_of(tensor), tensor.tensor_type)):
            self.register_buffer(f"multiples{number}", multiples, persistent=False)
        self.changes = nn.Parameter(torch.zeros_like(self.start))

    def scales(self) -> Tensor:
        """The values that fp16 holds, with the gradient of those that it does not."""
        exact = self.start * (1 + GAIN * self.changes)
        return exact.detach().half().float() + (exact - exact.detach())

    def unpacked(self) -> Tensor:
        first, *others = (scale * self.get_buffer(f"multiples{i}") for i, scale in enumerate(self.scales()))
        return sum(others, first).view(len(self.rows), -1)

    def forward(self, x: Tensor) -> Tensor:
        output = checkpoint(lambda x: F.linear(x, self.unpacked()), x, use_reentrant=False, preserve_rng_state=False)
        output = output.index_select(-1, self.rows)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class GgufStudent:
    """Gives a model the weights of a quantised file, and becomes its `gguf`."""

    def __init__(self, model: PreTrainedModel, file: Path, counterparts: dict[str, Counterpart]) -> None:
        self._model = model
        self._file = file
        self._counterparts = counterparts
        tensors = {tensor.name: tensor for tensor in GGUFReader(file).tensors}
        head = model.get_output_embeddings()
        model.requires_grad_(False)
        for name, (stored, rows, _) in counterparts.items():
            path = name.rpartition(".")[0]
            module = model.get_submodule(path)
            weight = model.get_parameter(name)
            is_map = isinstance(module, nn.Linear | Conv1D) and module is not head
            if is_map and tensors[stored].tensor_type.name in blocks.SCALES:
                model.set_submodule(path, QuantisedLinear(tensors[stored], rows, module.bias))
            elif weight.ndim == 2:  # the embeddings and the head stay as llama-quantize made them
                values = values_of(tensors[stored]).view(len(rows), -1)[rows]
                weight.data = values.T.contiguous() if isinstance(module, Conv1D) else values
            else:
                weight.requires_grad_(tensors[stored].tensor_type.name == "F32")
        model.float()
        model.gguf = self

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """Write the file as it now is, and the trained values that a run can go on from."""
        trained = {name: x.detach().cpu() for name, x in self._model.named_parameters() if x.requires_grad}
        safetensors.torch.save_file(trained, folder / TRAINED_FILE)
        shutil.copyfile(self._file, folder / GGUF_FILE)
        reader = GGUFReader(folder / GGUF_FILE, "r+")
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        for name, (stored, _, offset) in self._counterparts.items():
            module = self._model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, QuantisedLinear):
                blocks.write_scales(blocks_of(tensors[stored]), tensors[stored].tensor_type, module.scales())
            elif name in trained:
                tensors[stored].data[:] = trained[name].numpy() + offset
        reader.data.flush()
