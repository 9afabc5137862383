"""Fingerprints of a model, by which a cache, a run or a score knows it again wherever it lies."""

from collections.abc import Iterable

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.accelerate import load_offloaded_parameter

from teachercache.model.weights.adapters import base_of
from teachercache.model.weights.quantised import is_quantised
from teachercache.runtime.hashes import fingerprint


def config_fingerprint(name: str, revision: str | None = None) -> str:
    """Fingerprint the config as it is saved, since what transformers adds to it differs between releases."""
    name, revision = base_of(name, revision)
    saved, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    return fingerprint({key: value for key, value in saved.items() if key[0] != "_" and key != "transformers_version"})


def weights_fingerprint(model: PreTrainedModel) -> str:
    """Fingerprint the parameters, wherever they are held. A quantiser's scales and an adapter's settings follow a +."""
    named = sorted(model.named_parameters())  # each streamed one is read only as its turn comes
    parts = [_content(load_offloaded_parameter(model, name) if x.is_meta else x for name, x in named)]
    if is_quantised(model):  # which saves its scales, and for some kinds its packed weights, apart from its parameters
        parameters = dict(model.named_parameters(remove_duplicate=False))
        saved = sorted(model.state_dict().items())
        parts.append(_content(x for name, x in saved if name not in parameters and torch.is_tensor(x)))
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
