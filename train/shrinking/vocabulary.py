"""Cutting a BPE vocabulary down to the tokens that a task needs. Every byte stays, so any text can still be read."""

import json
from collections.abc import Collection
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from teachercache.model.loading import UNCUT_TOKENIZER

_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")


def can_cut_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Only byte-level BPE, as llama.cpp reads any other vocabulary from a file that cannot be cut."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    return "ByteLevel" in str(rules.get("decoder")) and rules["model"]["type"] == "BPE"


def cut_vocabulary(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, needed: Collection[int], size: int
) -> PreTrainedTokenizerBase:
    """Keep the `needed` tokens, and the commonest others up to `size`. Changes the model, and gives its new tokenizer.

    A token comes with all that it is merged from, so a text of kept tokens is split as it was before.
    """
    original = tokenizer.backend_tokenizer.to_str()
    rules = json.loads(original)
    vocabulary = rules["model"]["vocab"]
    parts: dict[int, list[int]] = {}
    for left, right in rules["model"]["merges"]:  # the commonest first
        parts.setdefault(vocabulary[left + right], []).extend([vocabulary[left], vocabulary[right]])
    kept: set[int] = set()

    def keep(token: int) -> None:
        if token not in kept:
            kept.add(token)
            for part in parts.get(token, ()):
                keep(part)

    for token in (*needed, *tokenizer.get_added_vocab().values(), *(i for x, i in vocabulary.items() if len(x) == 1)):
        keep(token)
    for token in parts:
        if len(kept) < size:
            keep(token)
    new = {old: place for place, old in enumerate(sorted(kept))}

    def renumbered(settings: dict[str, Any]) -> dict[str, Any]:
        """The ids of an added token, or of one that the post-processor adds."""
        settings |= {"id": new[settings["id"]]} if type(settings.get("id")) is int else {}
        return settings | ({"ids": [new[token] for token in settings["ids"]]} if "ids" in settings else {})

    for key in ("added_tokens", "post_processor"):
        rules[key] = json.loads(json.dumps(rules[key]), object_hook=renumbered)
    rules["model"]["vocab"] = {token: new[old] for token, old in vocabulary.items() if old in new}
    rules["model"]["merges"] = [pair for pair in rules["model"]["merges"] if vocabulary["".join(pair)] in new]
    settings = {name: getattr(tokenizer, name) for name in (*_SPECIAL, "chat_template", "model_max_length")}
    cut = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(rules)), **settings)
    cut.side_files = {UNCUT_TOKENIZER: getattr(tokenizer, "side_files", {}).get(UNCUT_TOKENIZER, original.encode())}

    for weight in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        weight.data = weight.data[torch.tensor(list(new))]
    text = model.config.get_text_config()
    text.vocab_size = len(new)
    for holder in (text, model.generation_config):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            old = getattr(holder, name, None)
            setattr(holder, name, [new[x] for x in old if x in new] if isinstance(old, list) else new.get(old))  # type: ignore[arg-type]
    return cut
