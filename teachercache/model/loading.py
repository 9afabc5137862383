"""The one way to load a model, its config and its tokenizer. No remote code runs, and no pickle loads unasked."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, try_to_load_from_cache
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.activations import NewGELUActivation
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file, is_peft_available, logging

from teachercache.errors import TeacherCacheError, gist

_MERGE = (
    "Merge it with peft: PeftModel.from_pretrained(base_model, adapter).merge_and_unload().save_pretrained(NEW). "
    "Save the tokenizer there too, and pass that folder."
)


def load_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    """The config of a causal language model. `name` is a Hub id, a folder or a config's JSON file."""
    with _loading("model", name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise TeacherCacheError(
            f"{name} is a {config.model_type} model. Choose a causal language model, such as GPT-2."
        )
    return config


def hub_commit(name: str, revision: str | None = None) -> str | None:
    """The commit that a Hub model's revision stands for now. None for a folder, or where no config is found."""
    with suppress(Exception):  # a wrong name is reported by the loading itself
        if not Path(name).exists():
            return Path(cached_file(name, CONFIG_NAME, revision=revision)).parent.name  # snapshots/COMMIT/config.json
    return None


def find_tokenizer(name: str, revision: str | None = None) -> PreTrainedTokenizerBase | None:
    """The tokenizer, or None if `name` has none. transformers would fail, or make one of special tokens alone."""
    path = Path(name)
    if path.is_file() or (path.is_dir() and not [*path.glob("tokenizer*"), *path.glob("vocab.*")]):
        return None
    with _loading("tokenizer of", name, revision):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def load_tokenizer(name: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    tokenizer = find_tokenizer(name, revision)
    if tokenizer is None:
        _refuse_adapter(name, revision)
        raise TeacherCacheError(f"{name} has no tokenizer. Put one beside the model with tokenizer.save_pretrained().")
    return tokenizer


def load_model(name: str, revision: str | None = None, allow_pickle: bool = False, **options: Any) -> PreTrainedModel:
    """Load a causal model, in the precision of its checkpoint unless the `from_pretrained` options give a `dtype`."""
    if not is_peft_available():  # with peft, transformers applies the adapter
        _refuse_adapter(name, revision)
    with _loading("weights of", name, revision), quietly(logging.WARNING):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            use_safetensors=None if allow_pickle else True,
            trust_remote_code=False,
            attn_implementation="eager",
            output_loading_info=True,
            **{"dtype": "auto"} | options,
        )
    if unmerged := sorted(key for key in report["unexpected_keys"] if ".lora_" in key):
        raise TeacherCacheError(f"{name} holds LoRA weights that would be ignored, such as {unmerged[0]}. {_MERGE}")
    if missing := sorted(report["missing_keys"]):
        raise TeacherCacheError(
            f"{name} lacks {len(missing)} of a causal model's weights, such as {missing[0]}; they would be random. "
            "Choose a checkpoint that was saved with its language-model head."
        )
    return _fuse_gelu(model)


def load_encoder(name: str, allow_pickle: bool = False, labels: int | None = None) -> PreTrainedModel:
    """A model such as BERT, in fp32. With `labels`, it gets a fresh head that tells so many classes apart."""
    kind, head = (AutoModelForSequenceClassification, {"num_labels": labels}) if labels else (AutoModel, {})
    if not is_peft_available():
        _refuse_adapter(name)
    with _loading("encoder", name), quietly():  # or it reports the head that it drops and the one that it adds
        return kind.from_pretrained(
            name,
            use_safetensors=None if allow_pickle else True,
            trust_remote_code=False,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            **head,
        )


def fresh_model(config: PreTrainedConfig) -> PreTrainedModel:
    with _loading("architecture", config.model_type):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    return _fuse_gelu(model)


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    if model.config.model_type == "gpt2":
        model.config.n_ctx = model.config.n_positions  # llama.cpp's converter reads only this older name
    with quietly(logging.WARNING):
        model.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # safetensors lets only the owner read them, whatever the umask
        shutil.copymode(folder / "config.json", weights)
    tokenizer.save_pretrained(folder)


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_fit(config: PreTrainedConfig, role: str, positions: int, largest_id: int) -> None:
    """Refuse text that would index past one of a model's embeddings."""
    if largest_id >= (rows := config.get_text_config().vocab_size):
        raise TeacherCacheError(
            f"The tokenizer gives ids up to {largest_id:,}, but the {role} has only {rows:,} embedding rows. "
            "Use the tokenizer that it was trained with."
        )
    if (limit := context_length(config)) and positions > limit:
        raise TeacherCacheError(
            f"The longest row has {positions:,} positions, but the {role} takes {limit:,}. Use --max-length {limit}."
        )


def check_same_tokens(name: str, student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase, fix: str) -> None:
    """Refuse a student that gives any of the teacher's tokens another id. It may have more tokens."""
    ours = student.get_vocab()
    if wrong := sorted((index, token) for token, index in teacher.get_vocab().items() if ours.get(token) != index):
        index, token = wrong[0]
        raise TeacherCacheError(
            f"The tokenizer of {name} differs from the teacher's in {len(wrong):,} tokens: {token!r} is id {index} for "
            f"the teacher and {ours.get(token, 'missing')} for the student. {fix}"
        )


def _refuse_adapter(name: str, revision: str | None = None) -> None:
    """Raise an error if a folder or a Hub repository holds a peft adapter, such as a LoRA."""
    found = False
    if Path(name).exists():
        found = (Path(name) / ADAPTER_CONFIG_NAME).is_file()
    else:
        # Not transformers' own lookup, which keeps retrying on a machine with no network.
        with suppress(Exception):  # a wrong name is reported by the loading itself
            cached = try_to_load_from_cache(name, ADAPTER_CONFIG_NAME, revision=revision)
            found = isinstance(cached, str) or file_exists(name, ADAPTER_CONFIG_NAME, revision=revision)
    if found:
        raise TeacherCacheError(
            f"{name} holds a peft adapter ({ADAPTER_CONFIG_NAME}), which would not be applied. {_MERGE}"
        ) from None


def _fuse_gelu(model: PreTrainedModel) -> PreTrainedModel:
    """Replace GPT-2's GELU, which is eight operations that each save an activation, by torch's single one."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU(approximate="tanh"))
    return model


@contextmanager
def quietly(verbosity: int = logging.ERROR) -> Iterator[None]:
    """Hide transformers' progress bars, and its messages below `verbosity`."""
    shown, before = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity(max(verbosity, before))
    try:
        yield
    finally:
        logging.set_verbosity(before)
        if shown:
            logging.enable_progress_bar()


@contextmanager
def _loading(what: str, name: str, revision: str | None = None) -> Iterator[None]:
    try:
        # Otherwise transformers asks the Hub to open a pull request that converts a model's pickled weights.
        with _environment_default("DISABLE_SAFETENSORS_CONVERSION", "1"):
            yield
    except Exception as error:  # transformers, tokenizers, safetensors and the Hub's client share no base class
        if what in ("model", "tokenizer of") and not (Path(name) / "config.json").exists():
            _refuse_adapter(name, revision)  # an adapter alone has no config
        cause, fix = gist(error), "Give a folder made by save_pretrained, or a Hub id such as openai-community/gpt2."
        if "trust_remote_code" in str(error):
            cause, fix = "it needs code of its own", "Choose an architecture that transformers has built in."
        elif "model.safetensors" in cause:
            cause, fix = "it has no safetensors file", "If you trust its pytorch_model.bin, pass --allow-pickle."
        elif what == "model" and not Path(name).exists():
            cause = f"there is no such folder, and the Hub does not give it ({cause})"
        raise TeacherCacheError(f"Cannot load the {what} {name}: {cause}. {fix}") from None


@contextmanager
def _environment_default(name: str, value: str) -> Iterator[None]:
    unset = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if unset:
            os.environ.pop(name, None)
