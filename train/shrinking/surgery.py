"""Removes what was cut from a model's weights, so that they fit the student's config."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.train.shrinking.anatomy import find_anatomy, find_layers, matrix
from teachercache.train.shrinking.refitting import KeptInputs
from teachercache.train.shrinking.shapes import StudentShape, skeleton, student_config


def remove_cut_parts(
    model: PreTrainedModel, shape: StudentShape, kept: Sequence[int], inputs: Mapping[int, KeptInputs]
) -> None:
    """Make the model ready to save. It cannot run until it is loaded again, as its modules remember the old shape."""
    layers, anatomy, text = find_layers(model), find_anatomy(model.config), model.config.get_text_config()
    for position, index in enumerate(kept):
        if not anatomy:
            break
        layer, (attention, neurons) = layers[index], inputs[index]
        for name in anatomy.mlp_in:
            _keep(layer.get_submodule(name), outputs=neurons)
        _keep(layer.get_submodule(anatomy.mlp_out), inputs=neurons)
        if shape.heads != text.num_attention_heads:
            _keep_heads(layer.get_submodule("self_attn"), attention, text.num_attention_heads)
        if getattr(text, "scale_attn_by_inverse_layer_idx", False):  # the queries make up for the layer's new index
            for parameter in layer.get_submodule("attn.c_attn").parameters():
                parameter[..., : text.hidden_size] *= (position + 1) / (index + 1)
    for index in sorted(set(range(len(layers))) - set(kept), reverse=True):
        del layers[index]
    model.config = student_config(model.config, shape, kept)


def fits_config(model: PreTrainedModel) -> bool:
    """Whether the model's weights are those that its config describes."""
    found, described = ({name: x.shape for name, x in m.named_parameters()} for m in (model, skeleton(model.config)))
    return found == described


def _keep_heads(attention: nn.Module, channels: Tensor, heads: int) -> None:
    """Keep these channels of the query heads, and the key-value heads that they read."""
    query, key, value, output = (attention.get_submodule(f"{name}_proj") for name in "qkvo")
    queries, keys = matrix(query).shape[1], matrix(key).shape[1]
    width = queries // heads
    shared = (channels // width // (queries // keys) * width + channels % width).unique()
    _keep(query, outputs=channels)
    _keep(key, outputs=shared)
    _keep(value, outputs=shared)
    _keep(output, inputs=channels)


def _keep(linear: nn.Module, inputs: Tensor | slice = slice(None), outputs: Tensor | slice = slice(None)) -> None:
    weight = matrix(linear)[inputs][:, outputs]
    linear.weight = nn.Parameter((weight if isinstance(linear, Conv1D) else weight.T).contiguous(), False)
    if isinstance(linear.bias, torch.Tensor):
        linear.bias = nn.Parameter(linear.bias[outputs], False)
