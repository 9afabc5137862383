"""Fingerprints of a model, by which a cache, a run or a score knows it again wherever it lies."""

import torch
import xxhash
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from teachercache.runtime.hashes import fingerprint


def config_fingerprint(name: str, revision: str | None = None) -> str:
    """Fingerprint the config as it is saved, since what transformers adds to it differs between releases."""
    saved, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    return fingerprint({key: value for key, value in saved.items() if key[0] != "_" and key != "transformers_version"})


def weights_fingerprint(model: PreTrainedModel) -> str:
    content = xxhash.xxh3_64()
    for _, parameter in sorted(model.named_parameters()):
        content.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return fingerprint(tokenizer.get_vocab())
