"""The shape of a student, its config, and where each architecture keeps its parts. Nothing here reads a weight."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import skeleton
from teachercache.options import flag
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


@dataclass(frozen=True)
class Anatomy:
    """The names of a layer's linear maps."""

    attention_out: str
    mlp_in: tuple[str, ...]
    mlp_out: str
    mlp_option: str = "intermediate_size"  # the config's name for the number of neurons
    cuts_heads: bool = False  # whether the config can give a head's width apart from the number of heads
    norms_outputs: bool = False  # whether a norm lies between each output map and the residual stream


_LLAMA = Anatomy("self_attn.o_proj", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj", cuts_heads=True)
_ANATOMIES = {
    "gpt2": Anatomy("attn.c_proj", ("mlp.c_fc",), "mlp.c_proj", "n_inner"),
    "gpt_neox": Anatomy("attention.dense", ("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h"),
    **dict.fromkeys(["llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "gemma"], _LLAMA),
    **dict.fromkeys(["gemma2", "gemma3_text"], replace(_LLAMA, norms_outputs=True)),
}


def plan_shape(teacher: PreTrainedConfig, config: ShrinkConfig) -> StudentShape:
    """The shape that `shrink` gives a model with this config, or its refusal."""
    asked = config.model_dump(include={"layers", "mlp", "heads"}, exclude_none=True)
    if bool(asked) == bool(config.size):
        raise TeacherCacheError("Give either --size, such as --size 0.5, or any of --layers, --mlp and --heads.")
    sizes = _Sizes(teacher)
    if config.size:
        return _shape_for_size(sizes, config.size)
    for name, value in asked.items():
        most = getattr(sizes.whole, name)
        if most is None:
            raise TeacherCacheError(
                f"{flag(name)} {value}: only whole layers can be cut from a {teacher.model_type} model. "
                "Use --layers or --size."
            )
        if value > most:
            raise TeacherCacheError(f"{flag(name)} {value} is more than the model's {most}. Ask for at most that.")
    if config.heads and config.heads != sizes.whole.heads:
        asked["key_value_heads"] = _key_value_heads(teacher, sizes.whole, config.heads)
    return sizes.shape(**asked)


class _Sizes:
    """The parameters in each part of a model. One skeleton is built, and any shape is then counted by arithmetic."""

    def __init__(self, teacher: PreTrainedConfig) -> None:
        model = skeleton(teacher)
        layers = find_layers(model)
        total = model.num_parameters()
        self.layers = sorted((_count(layer) for layer in layers), reverse=True)
        self.fixed = total - sum(self.layers)  # the embeddings, the head and the last norm
        self.each: dict[str, int] = {}  # in one neuron or head, by the shape's name for their number
        self.whole = StudentShape(len(layers), None, None, None, total, total)
        anatomy = find_anatomy(teacher)
        if not anatomy:
            return
        part = layers[0].get_submodule
        neurons, width = matrix(part(anatomy.mlp_out)).shape
        heads = teacher.get_text_config().num_attention_heads
        groups = getattr(teacher.get_text_config(), "num_key_value_heads", heads)
        self.whole = replace(self.whole, mlp=neurons, heads=heads, key_value_heads=groups)
        self.each["mlp"] = _count(*map(part, anatomy.mlp_in)) // neurons + width
        if anatomy.cuts_heads:
            self.each["heads"] = (_count(part("self_attn.q_proj")) + matrix(part("self_attn.o_proj")).numel()) // heads
            self.each["key_value_heads"] = _count(part("self_attn.k_proj"), part("self_attn.v_proj")) // groups

    def shape(self, **changes: int) -> StudentShape:
        shape = replace(self.whole, **changes)
        cut = sum(size * (getattr(self.whole, name) - getattr(shape, name)) for name, size in self.each.items())
        return replace(shape, parameters=self.fixed + sum(size - cut for size in self.layers[: shape.layers]))


def _shape_for_size(sizes: _Sizes, size: float) -> StudentShape:
    """Cut some depth, then as few neurons as the size allows."""
    whole = sizes.whole
    step = MLP_STEP if (whole.mlp or 0) > 8 * MLP_STEP else 1
    smallest = sizes.shape(layers=1, mlp=step) if whole.mlp else sizes.shape(layers=1)
    budget = math.floor(size * whole.parameters)
    if smallest.parameters > budget:
        least = math.ceil(1000 * smallest.parameters / whole.parameters) / 1000
        raise TeacherCacheError(
            f"--size {size} cannot be reached: the embeddings stay whole, and with one layer the model still has "
            f"{smallest.parameters:,} of its {whole.parameters:,} parameters. The smallest is --size {least}."
        )
    room = budget - sizes.fixed  # for the layers
    whole_layers = sum(sum(sizes.layers[: n + 1]) <= room for n in range(whole.layers))
    if whole.mlp is None or whole_layers == whole.layers:
        return sizes.shape(layers=whole_layers)
    layers = round(whole.layers * (room / sum(sizes.layers)) ** DEPTH_EXPONENT)
    # Attention is not cut, so at small sizes it would crowd out the MLPs. Leave them a quarter of their neurons.
    layers = max(min(layers, room // (sizes.layers[0] - sizes.each["mlp"] * (3 * whole.mlp // 4))), 1)
    narrowest = smallest.parameters - sizes.fixed  # one layer with `step` neurons
    mlp = step + (room // layers - narrowest) // sizes.each["mlp"] // step * step
    return sizes.shape(layers=layers, mlp=min(mlp, whole.mlp))


def _key_value_heads(teacher: PreTrainedConfig, whole: StudentShape, heads: int) -> int:
    """The most key-value heads that can be shared evenly by this many query heads."""
    anatomy = find_anatomy(teacher)
    if not (anatomy and anatomy.cuts_heads and whole.heads and whole.key_value_heads):
        raise TeacherCacheError(
            f"--heads {heads}: a {teacher.model_type} config cannot express fewer than its {whole.heads} heads, as "
            "they must add up to the model's width. Use --layers and --mlp, or --size."
        )
    possible = {}
    for groups in range(1, whole.key_value_heads + 1):
        for total in range(groups, groups * whole.heads // whole.key_value_heads + 1, groups):
            student = student_config(teacher, replace(whole, heads=total, key_value_heads=groups), range(whole.layers))
            with suppress(Exception):  # the validators raise classes of the Hub's client as well as ValueError
                type(student).from_dict(student.to_dict())
                possible[total] = groups
    if heads not in possible:
        raise TeacherCacheError(
            f"--heads {heads}: this {teacher.model_type} config cannot express that many, as each key-value head must "
            f"keep the same number of query heads, and some configs need heads to divide the model's width. "
            f"Choose from: {', '.join(map(str, sorted(possible)))}."
        )
    return possible[heads]


def student_config(teacher: PreTrainedConfig, shape: StudentShape, kept: Sequence[int]) -> PreTrainedConfig:
    """The teacher's config with another shape. Lists with an entry for each layer keep those of the `kept` layers."""
    student = copy.deepcopy(teacher)
    text = student.get_text_config()
    for name, value in list(vars(text).items()):
        if "layer" in name and isinstance(value, list | tuple) and len(value) == text.num_hidden_layers:
            setattr(text, name, [value[layer] for layer in kept])
    if hasattr(text, "max_window_layers"):  # Qwen's older way to say which layers have a sliding window
        text.max_window_layers = sum(layer < text.max_window_layers for layer in kept)
    text.num_hidden_layers = len(kept)
    if anatomy := find_anatomy(teacher):
        setattr(text, anatomy.mlp_option, shape.mlp)
        if shape.heads != text.num_attention_heads:
            text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
            text.num_attention_heads = shape.heads
            text.num_key_value_heads = shape.key_value_heads
    return student


def find_anatomy(config: PreTrainedConfig) -> Anatomy | None:
    """The anatomy, or None for an architecture that can lose only whole layers."""
    return _ANATOMIES.get(config.get_text_config().model_type)


def find_layers(model: PreTrainedModel) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in (*model.get_decoder().modules(), *model.modules()):
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise TeacherCacheError(f"{type(model).__name__} has no list of layers to cut. Choose another model.")


def matrix(linear: nn.Module) -> Tensor:
    """A linear map's weight as an (inputs, outputs) view. GPT-2 stores it so, and the others transposed."""
    weight = linear.get_parameter("weight")
    return weight if isinstance(linear, Conv1D) else weight.T


def _count(*modules: nn.Module) -> int:
    return sum(x.numel() for module in modules for x in module.parameters())
