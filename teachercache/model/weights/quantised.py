"""Quantised checkpoints. transformers loads them, with the library that each kind needs."""

import copy
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import get_safetensors_metadata
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.utils import is_bitsandbytes_available

from teachercache.errors import TeacherCacheError, gist
from teachercache.model.weights.hub_kernels import hub_kernels_allowed


def quantizer_of(name: str, config: PreTrainedConfig) -> HfQuantizer | None:
    """The checkpoint's quantiser, unless it has none or is unpacked as it loads. One that cannot run is refused."""
    stored = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))
    settings = next(filter(None, stored), None)
    if not settings:
        return None
    method = settings.get("quant_method") or "bitsandbytes"
    if method == "bitsandbytes" and not is_bitsandbytes_available():
        raise TeacherCacheError(
            f"{name} is quantised with bitsandbytes. Install it with: pip install 'teachercache[bitsandbytes]'"
        )
    if method in ("fp8", "mxfp8", "mxfp4", "metal") and not hub_kernels_allowed():  # their kernels lie on the Hub
        settings["dequantize"] = True
    try:  # transformers would load an unknown kind as plain weights, with only a warning
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # each quantiser has its own kind of error
        raise TeacherCacheError(
            f"{name} is quantised with {method}, which cannot run here: {gist(error)}. "
            "Or use an unquantised checkpoint."
        ) from None
    return None if getattr(quantizer.quantization_config, "dequantize", False) else quantizer


def holds_plain_weights(name: str, revision: str | None) -> bool:
    """Whether a checkpoint's tensors are all floats of 16 bits or more, by its files' headers."""
    with suppress(Exception):  # damage or no network, which loading reports. These errors share no base class
        if Path(name).exists():
            files = [safe_open(file, "pt") for file in Path(name).glob("*.safetensors")]
            kinds = {file.get_slice(key).get_dtype() for file in files for key in file.keys()}  # noqa: SIM118
        else:
            kinds = set(get_safetensors_metadata(name, revision=revision).parameter_count)
        return bool(kinds) and kinds <= {"F32", "F16", "BF16"}
    return False


def is_quantised(model: nn.Module) -> bool:
    return bool(getattr(model, "is_quantized", False))


def cast_plain_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast the weights that are not quantised. `from_pretrained` casts only some of them, and `to` refuses."""
    stored = model.dtype
    model.config.dtype = dtype
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.dtype == stored:
            parameter.data = parameter.data.to(dtype)


def dequantise(name: str, model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Give a model plain weights that can be trained, in the modules that `skeleton` has."""
    try:
        model.dequantize()
    except NotImplementedError:
        raise TeacherCacheError(
            f"The quantised weights of {name} cannot be trained or cut. Start from an unquantised checkpoint."
        ) from None
    for place, module in skeleton.named_modules():
        if isinstance(module, Conv1D) and isinstance(linear := model.get_submodule(place), nn.Linear):  # GPT-2's
            module.weight = nn.Parameter(linear.weight.T.contiguous())
            module.bias = linear.bias
            model.set_submodule(place, module)
    model.requires_grad_()
