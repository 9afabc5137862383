"""The shape of a student, and its config. Nothing here reads a weight."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import fresh_model
from teachercache.options import flag
from teachercache.train.shrinking.anatomy import find_anatomy, find_layers, matrix
from teachercache.train.shrinking.shrink_options import ShrinkConfig

DEPTH_EXPONENT = 0.4  # to keep a share r of the layers' parameters, keep r to this power of the layers
MLP_STEP = 32  # fast matmuls and quantised formats want a multiple of this


@dataclass(frozen=True)
class StudentShape:
    layers: int
    mlp: int | None  # None, like the heads, where only whole layers can be cut
    heads: int | None
    key_value_heads: int | None
    parameters: int  # embeddings included. If layers differ in size, this assumes that the largest are kept
    teacher_parameters: int


def plan_shape(teacher: PreTrainedConfig, config: ShrinkConfig) -> StudentShape:
    """The shape that `shrink` gives a model with this config, or its refusal."""
    asked = {name: value for name in ("layers", "mlp", "heads") if (value := getattr(config, name))}
    if bool(asked) == bool(config.size):
        raise TeacherCacheError("Give either --size, such as --size 0.5, or any of --layers, --mlp and --heads.")
    whole = whole_shape(teacher)
    if config.size:
        return _shape_for_size(teacher, whole, config.size)
    for name, value in asked.items():
        if (most := getattr(whole, name)) is None:
            raise TeacherCacheError(
                f"{flag(name)} {value}: only whole layers can be cut from a {teacher.model_type} model. "
                "Use --layers or --size."
            )
        if value > most:
            raise TeacherCacheError(f"{flag(name)} {value} is more than the model's {most}. Ask for at most that.")
    shape = replace(whole, **asked)
    if config.heads and shape.heads != whole.heads:
        shape = replace(shape, key_value_heads=_key_value_heads(teacher, whole, config.heads))
    return _counted(teacher, shape)


def whole_shape(teacher: PreTrainedConfig) -> StudentShape:
    """The shape of the model as it is."""
    model, text = skeleton(teacher), teacher.get_text_config()
    layers, total = find_layers(model), model.num_parameters()
    if not (anatomy := find_anatomy(teacher)):
        return StudentShape(len(layers), None, None, None, total, total)
    mlp, heads = len(matrix(layers[0].get_submodule(anatomy.mlp_out))), text.num_attention_heads
    return StudentShape(len(layers), mlp, heads, getattr(text, "num_key_value_heads", heads), total, total)


def student_config(teacher: PreTrainedConfig, shape: StudentShape, kept: Sequence[int]) -> PreTrainedConfig:
    """The teacher's config with another shape. Lists with an entry for each layer keep those of the `kept` layers."""
    student, anatomy = copy.deepcopy(teacher), find_anatomy(teacher)
    text = student.get_text_config()
    for name, value in list(vars(text).items()):
        if "layer" in name and isinstance(value, list | tuple) and len(value) == text.num_hidden_layers:
            setattr(text, name, [value[layer] for layer in kept])
    if hasattr(text, "max_window_layers"):  # Qwen's older way to say which layers have a sliding window
        text.max_window_layers = sum(layer < text.max_window_layers for layer in kept)
    text.num_hidden_layers = len(kept)
    if anatomy:
        setattr(text, anatomy.mlp_option, shape.mlp)
        if shape.heads != text.num_attention_heads:
            text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
            text.num_attention_heads, text.num_key_value_heads = shape.heads, shape.key_value_heads
    return student


def _shape_for_size(teacher: PreTrainedConfig, whole: StudentShape, size: float) -> StudentShape:
    """Cut some depth, then as few neurons as the size allows."""
    sizes, step = _layer_sizes(teacher), MLP_STEP if (whole.mlp or 0) > 8 * MLP_STEP else 1
    smallest = _counted(teacher, replace(whole, layers=1, mlp=whole.mlp and step))
    if smallest.parameters > (budget := math.floor(size * whole.parameters)):
        least = math.ceil(1000 * smallest.parameters / whole.parameters) / 1000
        raise TeacherCacheError(
            f"--size {size} cannot be reached: the embeddings stay whole, and with one layer the model still has "
            f"{smallest.parameters:,} of its {whole.parameters:,} parameters. The smallest is --size {least}."
        )
    room = budget - (whole.parameters - sum(sizes))  # for the layers
    whole_layers = sum(sum(sizes[: n + 1]) <= room for n in range(whole.layers))
    if whole.mlp is None or whole_layers == whole.layers:
        return _counted(teacher, replace(whole, layers=whole_layers))
    narrowest = smallest.parameters - (whole.parameters - sum(sizes))  # one layer with `step` neurons
    per_neuron = (sizes[0] - narrowest) // max(whole.mlp - step, 1)
    layers = max(round(whole.layers * (room / sum(sizes)) ** DEPTH_EXPONENT), 1)
    # Attention is not cut, so at small sizes it would crowd out the MLPs. Leave them a quarter of their neurons.
    layers = max(min(layers, room // (sizes[0] - per_neuron * (3 * whole.mlp // 4))), 1)
    mlp = step + (room // layers - narrowest) // per_neuron // step * step
    return _counted(teacher, replace(whole, layers=layers, mlp=min(mlp, whole.mlp)))


def _key_value_heads(teacher: PreTrainedConfig, whole: StudentShape, heads: int) -> int:
    """The most key-value heads that can be shared evenly by this many query heads."""
    anatomy, most, pairs = find_anatomy(teacher), whole.heads or 1, whole.key_value_heads or 1
    if not (anatomy and anatomy.cuts_heads):
        raise TeacherCacheError(
            f"--heads {heads}: a {teacher.model_type} config cannot express fewer than its {most} heads, as they must "
            "add up to the model's width. Use --layers and --mlp, or --size."
        )
    possible = {}
    for kept in range(1, pairs + 1):
        for total in range(kept, kept * most // pairs + 1, kept):
            student = student_config(teacher, replace(whole, heads=total, key_value_heads=kept), range(whole.layers))
            if _is_valid(student):
                possible[total] = kept
    if heads not in possible:
        raise TeacherCacheError(
            f"--heads {heads}: this {teacher.model_type} config cannot express that many, as each key-value head must "
            f"keep the same number of query heads, and some configs need heads to divide the model's width. "
            f"Choose from: {', '.join(map(str, sorted(possible)))}."
        )
    return possible[heads]


def _is_valid(config: PreTrainedConfig) -> bool:
    try:
        type(config).from_dict(config.to_dict())
    except Exception:  # the validators raise classes of the Hub's client as well as ValueError
        return False
    return True


def _counted(teacher: PreTrainedConfig, shape: StudentShape) -> StudentShape:
    """The shape with its number of parameters."""
    full_depth = student_config(teacher, shape, range(teacher.get_text_config().num_hidden_layers))
    dropped = sum(_layer_sizes(full_depth)[shape.layers :])
    return replace(shape, parameters=skeleton(full_depth).num_parameters() - dropped)


def _layer_sizes(config: PreTrainedConfig) -> list[int]:
    """The number of parameters in each layer, largest first."""
    sizes = [sum(p.numel() for p in layer.parameters()) for layer in find_layers(skeleton(config))]
    return sorted(sizes, reverse=True)


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with weights that take no memory."""
    with torch.device("meta"):
        return fresh_model(copy.deepcopy(config))
