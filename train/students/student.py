"""Making the student, and checking that it can learn from the teacher's tokens."""

import re
from typing import NamedTuple

import torch
from transformers import GPT2Config, PreTrainedConfig, PreTrainedTokenizerBase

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
from teachercache.train.run.data import Data
from teachercache.train.students.lora import add_lora
from teachercache.train.students.retokenizing import retokenize

_DROPOUT_RATE = re.compile(r"(dropout|pdrop|dropout_prob|dropout_rate)$")


class Student(NamedTuple):
    model: PackedModel  # in fp32 on the CPU
    tokenizer: PreTrainedTokenizerBase
    made_from: str  # a fingerprint


def make_student(data: Data) -> Student:
    """Create the student, with the tokenizer, the template and the stop tokens of the text that it will learn."""
    config, name, tokenizer = data.config, data.config.student, data.layout.tokenizer
    if name is None or name == "tiny":
        architecture, identity = data.teacher_config() if name is None else _tiny(data), name or "teacher"
    else:
        (architecture, tokenizer), identity = _named(name, data), config_fingerprint(name)
    longest = max(feed.longest for feed in (data.train, data.validation) if feed)
    largest_id = 0 if config.retokenize else max([data.layout.tokenizer.vocab_size - 1, *data.layout.stop_ids])
    check_fit(architecture, "student", longest, largest_id, data.how_to_shorten)
    text = architecture.get_text_config()
    rates = [key for key, rate in text.to_dict().items() if _DROPOUT_RATE.search(key) and type(rate) in (int, float)]
    if config.dropout is not None:
        text.update(dict.fromkeys(rates, config.dropout))

    torch.manual_seed(config.seed)
    if config.pretrained:
        source = ModelSource(name, None, config.allow_pickle) if name else data.teacher
        model = source.load(config=architecture, dtype=torch.float32)
        identity += f"-{weights_fingerprint(model)}"
        if config.retokenize:
            shared = retokenize(model, source.tokenizer, tokenizer)
            announce(f"{name} takes on the teacher's {len(tokenizer):,} tokens, of which it had {shared:,}.")
    else:
        vars(architecture).pop("quantization_config", None)  # describes the teacher's weights, not fresh ones
        model = fresh_model(architecture)
    model.generation_config = settings = generation_config_for(data.layout, data.generation)
    model.config.get_text_config().update(
        {"bos_token_id": settings.bos_token_id, "eos_token_id": settings.eos_token_id}
    )
    if config.lora:
        add_lora(model, config.lora)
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
    return Student(student, tokenizer, identity)


def _tiny(data: Data) -> PreTrainedConfig:
    shape = data.train.shape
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
    architecture, own, tokenizer = load_config(name), find_tokenizer(name), data.layout.tokenizer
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
    elif data.config.pretrained:
        announce(f"Warning: {name} has no tokenizer to check. It must have been trained with the teacher's.")
    else:  # a bare architecture takes on the teacher's vocabulary
        text = architecture.get_text_config()
        text.update({"vocab_size": max(text.vocab_size, len(tokenizer)), **_special_ids(tokenizer)})
    return architecture, tokenizer


def _special_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int | None]:
    # A padding id would freeze its embedding row, and packed rows have no padding.
    return {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
