"""Where each architecture keeps its layers, neurons and heads."""

from dataclasses import dataclass, replace

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.errors import TeacherCacheError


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
