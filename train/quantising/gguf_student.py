"""A student whose weights are a GGUF file's. It trains the blocks' scales and the norms, and writes them back."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from gguf import GGML_QUANT_SIZES, MODEL_ARCH_NAMES, GGUFReader, ReaderTensor, get_tensor_name_map
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError
from teachercache.model.cpu.matmul import linear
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
        if torch.equal(theirs, ours) or torch.allclose(theirs[rows], ours + offset, atol=1e-6):
            found[name] = Counterpart(tensor.name, rows, offset)
    if lost := [name for name, weight in model.named_parameters() if weight.ndim > 1 and name not in found]:
        raise TeacherCacheError(
            f"--gguf cannot train a {model.config.model_type} model: llama.cpp stores {lost[0]} in another form. "
            "Use `tc export` to quantise it without training."
        )
    return found


def values_of(tensor: ReaderTensor) -> Tensor:
    return blocks.unpack(np.array(tensor.data), tensor.tensor_type)


def matrix_of(tensor: ReaderTensor, rows: Tensor) -> Tensor:
    """A matrix's values, with its `rows` in the model's order."""
    return values_of(tensor).view(len(rows), -1)[rows]


def blocks_of(tensor: ReaderTensor) -> np.ndarray:
    """A view of the file's own bytes."""
    return np.asarray(tensor.data).reshape(-1, GGML_QUANT_SIZES[tensor.tensor_type][1])


class QuantisedLinear(nn.Module):
    """Its weight is unpacked for each pass and again for the backward one, so only the codes stay in memory.

    The outputs are the last dimension of all that it holds, so that scaling and its gradient run along whole rows.
    """

    start: Tensor

    def __init__(self, tensor: ReaderTensor, rows: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self._rows = rows

        def hold(name: str, values: Tensor) -> None:
            by_row = values.unflatten(0, (len(rows), -1))[rows]
            self.register_buffer(name, by_row.movedim(0, -1).contiguous(), persistent=False)

        packed = blocks_of(tensor)
        hold("start", blocks.read_scales(packed, tensor.tensor_type).float().transpose(0, 1))
        for number, (shared, own) in enumerate(blocks.multiples(packed, tensor.tensor_type)):
            hold(f"shared{number}", shared)
            hold(f"own{number}", own)
        self.changes = nn.Parameter(torch.zeros_like(self.start))

    def scales(self) -> Tensor:
        """The values that fp16 holds, with the gradient of those that it does not."""
        exact = self.start * (1 + GAIN * self.changes)
        return exact.detach().half().float() + (exact - exact.detach())

    def write_scales(self, tensor: ReaderTensor) -> None:
        by_row = self.scales().movedim(-1, 0)[self._rows.argsort()]
        blocks.write_scales(blocks_of(tensor), tensor.tensor_type, by_row.flatten(0, 1).transpose(0, 1))

    def unpacked(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The (inputs, outputs) weight."""
        first, *others = (
            (scale * self.get_buffer(f"shared{i}")).to(dtype) * self.get_buffer(f"own{i}").to(dtype)
            for i, scale in enumerate(self.scales().split(1, 1))
        )
        return sum(others, first).view(-1, len(self._rows))

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype

        def multiply(x: Tensor) -> Tensor:
            return linear(x, self.unpacked(dtype).T, self.bias)

        return checkpoint(multiply, x.to(dtype), use_reentrant=False, preserve_rng_state=False)


class GgufStudent:
    """Gives a model the weights of a quantised file, and becomes its `gguf`."""

    def __init__(self, model: PreTrainedModel, file: Path, counterparts: dict[str, Counterpart]) -> None:
        self.model = model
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
                values = matrix_of(tensors[stored], rows)
                weight.data = values.T.contiguous() if isinstance(module, Conv1D) else values
            else:
                weight.requires_grad_(tensors[stored].tensor_type.name == "F32")
        model.float()
        model.gguf = self

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        """Write the file as it now is, and the trained values that a run can go on from."""
        trained = {name: x.detach().cpu() for name, x in self.model.named_parameters() if x.requires_grad}
        safetensors.torch.save_file(trained, folder / TRAINED_FILE)
        shutil.copyfile(self._file, folder / GGUF_FILE)
        reader = GGUFReader(folder / GGUF_FILE, "r+")
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        for name, (stored, _, offset) in self._counterparts.items():
            module = self.model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, QuantisedLinear):
                module.write_scales(tensors[stored])
            elif name in trained:
                tensors[stored].data[:] = trained[name].numpy() + offset
        reader.data.flush()
