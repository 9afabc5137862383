"""Fingerprints of a model, by which a cache, a run or a score knows it again wherever it lies."""

from collections.abc import Iterable

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from teachercache.model.weights.adapters import base_of
from teachercache.model.weights.placement import parameters_of
from teachercache.model.weights.quantised import is_quantised, other_tensors
from teachercache.runtime.hashes import fingerprint


def config_fingerprint(name: str, revision: str | None = None) -> str:
    """Fingerprint the config as it is saved, since what transformers adds to it differs between releases."""
    name, revision = base_of(name, revision)
    saved, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    return fingerprint({key: value for key, value in saved.items() if key[0] != "_" and key != "transformers_version"})


def weights_fingerprint(model: PreTrainedModel) -> str:
    """Fingerprint the parameters, wherever they are held. A quantiser's scales and an adapter's settings follow a +."""
    parts = [_content(parameters_of(model))]
    if is_quantised(model):
        parts.append(_content(other_tensors(model)))
    if hasattr(model, "adapter_settings"):
        parts.append(fingerprint(model.adapter_settings))
    return "+".join(parts)


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return fingerprint(tokenizer.get_vocab())


def _content(tensors: Iterable[torch.Tensor]) -> str:
    content = xxhash.xxh3_64()
    for tensor in tensors:
        content.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()
