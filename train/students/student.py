"""Making the student, and checking that it can learn from the teacher's tokens."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import GPT2Config, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, weights_fingerprint
from teachercache.model.loading import (
    check_fit,
    check_same_tokens,
    find_tokenizer,
    fresh_model,
    load_config,
)
from teachercache.model.packed import PackedModel
from teachercache.model.text_settings import generation_config_for
from teachercache.runtime.terminal import announce
from teachercache.text.chat.messages import Conversation
from teachercache.text.text_layout import TextLayout
from teachercache.train.run.data import Data
from teachercache.train.students.retokenizing import retokenize
from teachercache.train.students.saving import add_lora

_DROPOUT_RATE = re.compile(r"(dropout|pdrop|dropout_prob|dropout_rate)$")


class Student(NamedTuple):
    model: PackedModel  # in fp32 on the CPU
    tokenizer: PreTrainedTokenizerBase
    made_from: str  # a fingerprint


class LoadedModel(NamedTuple):
    model: PreTrainedModel  # in fp32 on the CPU
    fingerprint: str  # of its weights


def make_student(data: Data, loaded: LoadedModel | None = None) -> Student:
    """The student that the run's options name, which is loaded or created unless it is `loaded` already."""
    config = data.config
    name = config.student
    tokenizer = data.layout.tokenizer
    if name is None or name == "tiny":
        architecture = data.teacher_config() if name is None else _tiny(data)
        made_from = name or "teacher"
    else:
        architecture, tokenizer = _named(name, data)
        made_from = config_fingerprint(name)
    _check_fit(architecture, data)
    torch.manual_seed(config.seed)
    if config.pretrained:
        source = ModelSource(name, None, config.allow_pickle) if name else data.teacher
        model = loaded.model if loaded else source.load(config=architecture, dtype=torch.float32)
        made_from += f"-{loaded.fingerprint if loaded else weights_fingerprint(model)}"
        if config.retokenize:
            shared = retokenize(model, source.tokenizer, tokenizer)
            announce(f"{name} takes on the teacher's {len(tokenizer):,} tokens, of which it had {shared:,}.")
    else:
        vars(architecture).pop("quantization_config", None)  # describes the teacher's weights, not fresh ones
        model = fresh_model(architecture)
    return _prepare(model, tokenizer, made_from, data)


def _prepare(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, made_from: str, data: Data) -> Student:
    """Ready a model for the run, with the template and the stop tokens of the text that it will learn."""
    config = data.config
    text = model.config.get_text_config()
    rates = _dropout_rates(text)
    if config.dropout is not None:
        for holder in (text, *model.modules()):
            vars(holder).update(dict.fromkeys(_dropout_rates(holder), config.dropout))
            if isinstance(holder, nn.Dropout):
                holder.p = config.dropout
    if not hasattr(model, "gguf"):  # which has chosen what it trains
        model.requires_grad_()
    if config.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    untrained = _untrained_tokens(model, data.layout) if config.lora else []
    model.generation_config = settings = generation_config_for(data.layout, data.generation)
    model.config.get_text_config().update(
        {"bos_token_id": settings.bos_token_id, "eos_token_id": settings.eos_token_id}
    )
    if config.lora:
        add_lora(model, config.lora, untrained)
    student = PackedModel(model)
    if config.gradient_checkpointing and not student.blocks:
        raise TeacherCacheError(
            f"{type(model).__name__} has no layers to run again. Leave out --gradient-checkpointing."
        )
    for block in student.blocks:
        block.gradient_checkpointing = config.gradient_checkpointing
    if config.uses_attention and not student.packs and any(getattr(text, key) for key in rates if "att" in key):
        raise TeacherCacheError(
            f"{type(model).__name__} gives its attention maps only after dropout. Pass --dropout 0."
        )
    return Student(student, tokenizer, made_from)


def _untrained_tokens(model: PreTrainedModel, layout: TextLayout) -> list[int]:
    """The chat template's own tokens, if the model does not end its turns as that does: it is then a base model."""
    own = np.atleast_1d(model.generation_config.eos_token_id)
    stops = layout.tokenizer.convert_tokens_to_ids(layout.template.stops)
    if not layout.tokenizer.chat_template or all(token in own for token in stops):
        return []
    used = {*layout.prompt_ids(Conversation.asking("Hello")), *stops}
    return sorted(used.intersection(layout.tokenizer.get_added_vocab().values()))


def _dropout_rates(holder: object) -> list[str]:
    """The attributes of a config or a module that are dropout rates."""
    return [name for name, rate in vars(holder).items() if _DROPOUT_RATE.search(name) and type(rate) in (int, float)]


def _check_fit(architecture: PreTrainedConfig, data: Data) -> None:
    layout = data.layout
    largest_id = 0 if data.config.retokenize else max([layout.tokenizer.vocab_size - 1, *layout.stop_ids])
    check_fit(architecture, "student", max(feed.longest for feed in data.feeds), largest_id, data.how_to_shorten)


def _tiny(data: Data) -> PreTrainedConfig:
    shape = data.train.teacher
    vocab_size = shape.vocab_size if shape else data.teacher_config().get_text_config().vocab_size
    positions = max(1024, data.config.max_length)
    return GPT2Config(
        vocab_size=vocab_size,
        n_positions=positions,
        n_embd=128,
        n_layer=2,
        n_head=4,
        **_special_ids(data.layout.tokenizer),
    )


def _named(name: str, data: Data) -> tuple[PreTrainedConfig, PreTrainedTokenizerBase]:
    architecture = load_config(name)
    own = find_tokenizer(name)
    tokenizer = data.layout.tokenizer
    if data.config.retokenize:
        return architecture, tokenizer
    if own is not None:
        fix = "Choose a student with the teacher's tokenizer, or pass only its config.json, which takes that on."
        if data.config.pretrained:
            fix = "Choose a student with the teacher's tokenizer, or give it that one with --retokenize."
        check_same_tokens(name, own, tokenizer, fix)
        if len(own) > len(tokenizer):  # it keeps its own tokens, and takes on what gives the teacher's their roles
            for setting in ("chat_template", "bos_token", "eos_token"):
                setattr(own, setting, getattr(tokenizer, setting))
            tokenizer = own
    elif data.config.pretrained and not Path(name).is_file():  # loading says what is wrong with a lone config
        raise TeacherCacheError(
            f"{name} has no tokenizer, so it cannot be told whether its ids mean what the teacher's do. Save its "
            "tokenizer beside it, or pass --no-pretrained for fresh weights."
        )
    else:  # a bare architecture takes on the teacher's vocabulary
        text = architecture.get_text_config()
        text.update({"vocab_size": max(text.vocab_size, len(tokenizer)), **_special_ids(tokenizer)})
    return architecture, tokenizer


def _special_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int | None]:
    # A padding id would freeze its embedding row, and packed rows have no padding.
    return {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
