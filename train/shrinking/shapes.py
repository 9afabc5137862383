"""The shape of a student, and its config. Nothing here reads a weight."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import skeleton
from teachercache.options import flag
from teachercache.runtime.terminal import count
from teachercache.train.shrinking.anatomy import LayerRules, find_anatomy, find_layers, matrix, tables_by_layer
from teachercache.train.shrinking.shrink_options import ShrinkConfig

DEPTH_EXPONENT = 0.4  # to keep a share r of the layers' parameters, keep r to this power of the layers
MLP_STEP = 32  # fast matmuls and quantised formats want a multiple of this


@dataclass(frozen=True)
class StudentShape:
    layers: int
    mlp: int | None  # None, like the heads, where only whole layers can be cut
    heads: int | None
    key_value_heads: int | None
    parameters: int  # embeddings included. Where the search chooses among layers of unlike size, the most
    teacher_parameters: int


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
    if config.layers and config.layers < sizes.fewest:
        raise TeacherCacheError(
            f"--layers {config.layers}: this {teacher.model_type} model has several kinds of layer, and needs "
            f"{sizes.fewest} to keep those that it cannot run without. Ask for at least that."
        )
    if config.heads and config.heads != sizes.whole.heads:
        asked["key_value_heads"] = _key_value_heads(teacher, sizes.whole, config.heads)
    return sizes.shape(**asked)


class _Sizes:
    """The parameters in each part of a model. One skeleton is built, and any shape is then counted by arithmetic."""

    def __init__(self, teacher: PreTrainedConfig) -> None:
        model = skeleton(teacher)
        layers = find_layers(model)
        total = model.num_parameters()
        rules = LayerRules(model)
        self.fewest = rules.fewest
        outside = _count(*(module for module, _ in tables_by_layer(model))) // len(layers)
        self.layers = [_count(layer) + outside for layer in layers]
        if rules.any_order:
            self.layers.sort(reverse=True)
        self.fixed = total - sum(self.layers)  # the embeddings, the head and the last norm
        self.each: dict[str, int] = {}  # in one neuron or head, by the shape's name for their number
        self.whole = StudentShape(len(layers), None, None, None, total, total)
        anatomy = find_anatomy(teacher)
        if not anatomy:
            return
        part = layers[0].get_submodule
        neurons, width = matrix(part(anatomy.mlp_out)).shape
        heads = teacher.get_text_config().num_attention_heads
        groups = vars(teacher.get_text_config()).get("num_key_value_heads", heads)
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
    smallest = sizes.shape(layers=sizes.fewest, **{"mlp": step} if whole.mlp else {})
    budget = math.floor(size * whole.parameters)
    if smallest.parameters > budget:
        least = math.ceil(1000 * smallest.parameters / whole.parameters) / 1000
        raise TeacherCacheError(
            f"--size {size} cannot be reached: the embeddings stay whole, and with {count(sizes.fewest, 'layer')} the "
            f"model still has {smallest.parameters:,} of its {whole.parameters:,} parameters. "
            f"The smallest is --size {least}."
        )
    room = budget - sizes.fixed  # for the layers
    whole_layers = sum(sum(sizes.layers[: n + 1]) <= room for n in range(whole.layers))
    if whole.mlp is None or whole_layers == whole.layers:
        return sizes.shape(layers=whole_layers)
    layers = max(round(whole.layers * (room / sum(sizes.layers)) ** DEPTH_EXPONENT), sizes.fewest)
    # Attention is not cut, so at small sizes it would crowd out the MLPs. Leave them a quarter of their neurons.
    while layers > sizes.fewest and sizes.shape(layers=layers, mlp=-(-whole.mlp // 4)).parameters > budget:
        layers -= 1
    spare = budget - sizes.shape(layers=layers, mlp=step).parameters
    mlp = step + spare // (layers * sizes.each["mlp"]) // step * step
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
            with suppress(Exception):  # the validators raise classes of the Hub's client as well as ValueError
                student_config(teacher, replace(whole, heads=total, key_value_heads=groups), range(whole.layers))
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
    text = teacher.get_text_config()
    depth = text.num_hidden_layers
    settings = text.to_dict()
    changes: dict[str, Any] = {"num_hidden_layers": len(kept)}
    for name, value in settings.items():
        if "layer" in name and isinstance(value, list | tuple) and len(value) == depth:
            changes[name] = [value[layer] for layer in kept]
    if "per_layer_config" in settings:
        own = {int(layer): each for layer, each in settings["per_layer_config"].items()}
        changes["per_layer_config"] = {place: own[layer] for place, layer in enumerate(kept) if layer in own}
    if settings.get("num_kv_shared_layers"):
        changes["num_kv_shared_layers"] = sum(layer >= depth - text.num_kv_shared_layers for layer in kept)
    if text.model_type == "lfm2":  # which would otherwise work its MLP's width out from the number that it is given
        changes |= {"block_auto_adjust_ff_dim": False, "block_ff_dim": shape.mlp}
        changes["full_attn_idxs"] = [i for i, kind in enumerate(changes["layer_types"]) if kind == "full_attention"]
    if anatomy := find_anatomy(teacher):
        if text.model_type == "granitemoehybrid":  # llama.cpp takes the width of a dense one's MLP from here
            changes["intermediate_size"] = shape.mlp
        changes[anatomy.mlp_option] = shape.mlp
        if shape.heads != text.num_attention_heads:
            changes["head_dim"] = settings.get("head_dim") or text.hidden_size // text.num_attention_heads
            changes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.key_value_heads}
    settings |= {text.attribute_map.get(name, name): value for name, value in changes.items()}
    return type(teacher).from_dict(settings if text is teacher else teacher.to_dict() | {"text_config": settings})


def _count(*modules: nn.Module) -> int:
    return sum(x.numel() for module in modules for x in module.parameters())
