"""Where each architecture keeps its parts, and which of its layers may go."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError


@dataclass(frozen=True)
class Anatomy:
    """The names of a layer's linear maps."""

    attention_out: str | None  # None where only the MLP is refitted
    mlp_in: tuple[str, ...]
    mlp_out: str
    mlp_option: str = "intermediate_size"  # the config's name for the number of neurons
    cuts_heads: bool = False  # whether the config can give a head's width apart from the number of heads
    norms_outputs: bool = False  # whether a norm lies between each output map and the residual stream


_LLAMA = Anatomy("self_attn.o_proj", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj", cuts_heads=True)
_GATED = replace(_LLAMA, attention_out=None, cuts_heads=False)
_ANATOMIES = {
    "gpt2": Anatomy("attn.c_proj", ("mlp.c_fc",), "mlp.c_proj", "n_inner"),
    "gpt_neox": Anatomy("attention.dense", ("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h"),
    "phi": Anatomy(None, ("mlp.fc1",), "mlp.fc2"),
    "phi3": Anatomy("self_attn.o_proj", ("mlp.gate_up_proj",), "mlp.down_proj"),
    "lfm2": Anatomy(None, ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2"),
    "granitemoehybrid": Anatomy(
        None, ("shared_mlp.input_linear",), "shared_mlp.output_linear", "shared_intermediate_size"
    ),
    **dict.fromkeys(["llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "smollm3", "gemma"], _LLAMA),
    **dict.fromkeys(["gemma2", "gemma3_text"], replace(_LLAMA, norms_outputs=True)),
    **dict.fromkeys(["olmo", "granite", "qwen3_5_text"], _GATED),
    **dict.fromkeys(["olmo2", "olmo3", "gemma4_text"], replace(_GATED, norms_outputs=True)),
}
# Every runtime reads these models' kinds of layer from a list. Of any other, llama.cpp may tell a kind by its place.
_LISTED = ("lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h", "gemma4_text")


class LayerRules:
    """A student keeps its teacher's rhythm of layer kinds or, where any order will do, one layer of each kind."""

    def __init__(self, model: PreTrainedModel) -> None:
        text = model.config.get_text_config()
        layers = find_layers(model)
        types = getattr(text, "layer_types", None) or ["attention"] * len(layers)
        rotations = getattr(text, "no_rope_layers", None) or [1] * len(layers)
        self.any_order = text.model_type in _LISTED
        self._kinds = [(types[i], rotations[i], *dict(layer.named_parameters())) for i, layer in enumerate(layers)]
        self._needed: set[int] = set()
        if text.model_type == "gemma4_text":  # its last layer, and those whose keys and values the later ones share
            unshared = len(layers) - text.num_kv_shared_layers
            lenders = {kind: i for i, kind in enumerate(types[:unshared]) if unshared < len(layers)}
            self._needed = {len(layers) - 1, *lenders.values()}
        # transformers cannot generate with a hybrid that has no attention left.
        self._first_attention = next(
            (i for i, kind in enumerate(types) if "attention" in kind.removeprefix("linear_a")), 0
        )
        self.fewest = next(n for n in range(1, len(layers) + 1) if self.allows(range(len(layers)), n))

    def allows(self, kept: Sequence[int], number: int) -> bool:
        """Whether some `number` of the `kept` layers make a model that runs everywhere."""
        kinds = [self._kinds[layer] for layer in kept]
        if self.any_order:
            others = set(self._kinds) - {self._kinds[layer] for layer in self._needed}
            return self._needed <= set(kept) and others <= set(kinds) and number >= len(self._needed) + len(others)
        remaining = iter(kinds)
        return number > self._first_attention and all(kind in remaining for kind in self._kinds[:number])


def find_anatomy(config: PreTrainedConfig) -> Anatomy | None:
    """The anatomy, or None for an architecture that can lose only whole layers."""
    text = config.get_text_config()
    return None if getattr(text, "num_local_experts", 0) else _ANATOMIES.get(text.model_type)


def tables_by_layer(model: PreTrainedModel) -> list[tuple[nn.Module, int]]:
    """Gemma's modules that lie outside the layers and have a slice for each, and the dimension that they slice."""
    dimensions = {"embed_tokens_per_layer": 1, "per_layer_model_projection": 0}
    return [(module, dimensions[name]) for name, module in model.get_decoder().named_children() if name in dimensions]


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
