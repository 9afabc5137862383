"""The one way to load a model, its config and its tokenizer. No remote code runs, and no pickle loads unasked."""

import copy
import json
import math
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import getLogger
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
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
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file, logging

from teachercache.errors import TeacherCacheError, gist
from teachercache.model.weights.adapters import base_of, find_adapter
from teachercache.model.weights.hub_kernels import guard_hub_kernels
from teachercache.model.weights.placement import Placement
from teachercache.model.weights.quantised import (
    cast_plain_weights,
    dequantise,
    holds_plain_weights,
    is_quantised,
    quantizer_of,
)
from teachercache.runtime.memory import is_out_of_memory

GGUF_FILE = "model.gguf"  # in the folder of a quantised student
SHORTEN = "Use --max-length {}."
_FRESH = "For a fresh student, leave out --pretrained."
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
# What no Hub id is: it starts as only a path or a URL does, has three steps, or is a glob in a folder.
_PATH = re.compile(r"(/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|\w+://).+|[\w.-]+(/[\w.= -]+){2,}/?|\w[^/\s]*/\S*[*?]\S*")
# Files that a model's users need, and that transformers reads but does not write back as they were.
_SIDE_FILES = ["tokenizer_config.json", "tokenizer.model", "chat_template.json", "*processor_config.json"]
UNCUT_TOKENIZER = "uncut-tokenizer.json"  # by which llama.cpp's converter knows one whose vocabulary was cut
_SIDE_FILES.append(UNCUT_TOKENIZER)
_INSIDE_WRAPPER = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.",
    r"^language_model\.lm_head": "lm_head",
}


class NoSuchModelError(TeacherCacheError):
    """A name is no folder, and the Hub gives nothing for it."""


def load_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    """The config of a causal language model. `name` is a Hub id, a folder or a config's JSON file."""
    if adapter := find_adapter(name, revision):
        try:
            config = _own_config(adapter.base, adapter.base_revision)
        except TeacherCacheError as error:
            raise TeacherCacheError(
                f"{name} is an adapter, whose {ADAPTER_CONFIG_NAME} names its base. {error}"
            ) from None
        text = config.get_text_config()
        text.vocab_size = adapter.vocab_size(text.vocab_size)
        return config
    return _own_config(name, revision)


def _own_config(name: str, revision: str | None) -> PreTrainedConfig:
    with _loading("model", name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        text: Any = getattr(config, "text_config", None)
        if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise TeacherCacheError(f"{name} is a {config.model_type} model. Choose a causal language model.")
        # A wrapper such as Mistral 3's, of which only the text model is used.
        text.update({"dtype": config.dtype, "architectures": config.architectures})
        text.update({key: x for key, x in vars(config).items() if key == "quantization_config"})
        config = text
    if getattr(config, "quantization_config", None) and holds_plain_weights(name, revision):  # as after a merge
        del config.quantization_config
    for each in (config, config.get_text_config()):
        each.update({key: False for key in ("output_attentions", "output_hidden_states") if getattr(each, key)})
        each.return_dict = True
    return config


def hub_commit(name: str, revision: str | None = None) -> str | None:
    """The commit that a Hub model's revision stands for now. None for a folder, or where no config is found."""
    with suppress(Exception):  # a wrong name is reported by the loading itself
        if not Path(name).exists():
            file = ADAPTER_CONFIG_NAME if find_adapter(name, revision) else CONFIG_NAME
            return Path(cached_file(name, file, revision=revision)).parent.name  # snapshots/COMMIT/config.json
    return None


def find_tokenizer(name: str, revision: str | None = None) -> PreTrainedTokenizerBase | None:
    """The tokenizer, or None if `name` has none. transformers would fail, or make one of special tokens alone."""
    adapter = find_adapter(name, revision)
    if adapter and not adapter.file("tokenizer_config.json"):
        name, revision = base_of(name, revision)
    path = Path(name)
    if path.is_file() or (path.is_dir() and not [*path.glob("tokenizer*"), *path.glob("vocab.*")]):
        return None
    with _loading("tokenizer of", name):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        tokenizer.side_files = _side_files(name, revision)  # which `save_tokenizer` passes on
        if not tokenizer.chat_template and "chat_template.json" in tokenizer.side_files:
            tokenizer.chat_template = json.loads(tokenizer.side_files["chat_template.json"])["chat_template"]
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def _side_files(name: str, revision: str | None) -> dict[str, bytes]:
    folder = Path(name)
    if not folder.exists():
        with suppress(OSError), quietly():  # offline, transformers has fetched what it needs
            snapshot_download(name, revision=revision, allow_patterns=_SIDE_FILES)
        folder = Path(cached_file(name, CONFIG_NAME, revision=revision)).parent
    return {file.name: file.read_bytes() for pattern in _SIDE_FILES for file in folder.glob(pattern)}


def load_tokenizer(name: str, revision: str | None = None) -> PreTrainedTokenizerBase:
    tokenizer = find_tokenizer(name, revision)
    if tokenizer is None:
        raise TeacherCacheError(f"{name} has no tokenizer. Put one beside the model with tokenizer.save_pretrained().")
    return tokenizer


def load_model(
    name: str,
    revision: str | None = None,
    allow_pickle: bool = False,
    placement: Placement | None = None,
    config: PreTrainedConfig | None = None,
    dtype: torch.dtype | None = None,
) -> PreTrainedModel:
    """Load a causal model, by default in the precision of its checkpoint.

    With a placement it is only to be run, and may be quantised, adapted or streamed. Without one it is a plain model
    on the CPU, which can be trained.
    """
    adapter = find_adapter(name, revision)
    base, base_revision = base_of(name, revision)
    config = copy.deepcopy(config or load_config(name, revision))
    text = config.get_text_config()
    vocab_size = text.vocab_size
    if adapter:
        text.vocab_size = _own_config(base, base_revision).get_text_config().vocab_size
    unpacks = Path(base, GGUF_FILE).exists() and not any(Path(base).glob("model*.safetensors"))
    saved_as = " ".join(config.architectures or ())
    unwraps = "ForConditionalGeneration" in saved_as and config is text
    with _loading("weights of", name), quietly(logging.ERROR if unwraps else logging.WARNING):
        quantizer = quantizer_of(base, config)
        places = placement.device_map(skeleton(config, dtype or config.dtype), quantizer) if placement else {"": "cpu"}
        # Weights are streamed from the checkpoint. Only those that loading converts, such as experts, are copied.
        scratch = tempfile.TemporaryDirectory(prefix="teachercache-") if "disk" in places.values() else None
        model, report = AutoModelForCausalLM.from_pretrained(
            base,
            revision=base_revision,
            config=config,
            dtype=dtype if dtype and not quantizer else "auto",
            device_map=places if quantizer or places != {"": "cpu"} else None,
            offload_folder=scratch and scratch.name,
            adapter_kwargs={"subfolder": "-"} if Path(base).is_dir() else {},  # so that it finds no adapter to apply
            use_safetensors=None if allow_pickle or unpacks else True,
            gguf_file=GGUF_FILE if unpacks else None,
            quantization_config=transformers.GgufConfig(dequantize=True) if unpacks else None,
            trust_remote_code=False,
            attn_implementation="eager",
            output_loading_info=True,
            **{"key_mapping": _INSIDE_WRAPPER} if unwraps else {},
        )
    if unpacks and is_quantised(model):
        model.hf_quantizer.remove_quantization_config(model)
    if unwraps:
        model._weight_conversions = None  # or saving would give the weights the wrapper's names again
    if scratch:
        weakref.finalize(model, scratch.cleanup)
    if unmerged := sorted(key for key in report["unexpected_keys"] if ".lora_" in key):
        raise TeacherCacheError(
            f"{base} holds LoRA weights that would be ignored, such as {unmerged[0]}. "
            "Save the adapter with peft's save_pretrained, and pass that folder."
        )
    missing = sorted(report["missing_keys"])
    if missing == ["lm_head.weight"] and "ForCausalLM" in saved_as:  # it was tied when it was saved
        model.lm_head.weight = model.get_input_embeddings().weight
    elif missing:
        raise TeacherCacheError(
            f"{base} lacks {len(missing)} of a causal model's weights, such as {missing[0]}; they would be random. "
            "Choose a checkpoint that was saved with its language-model head."
        )
    if not (quantizer or scratch):  # the weights decide, whatever a merge or a trainer left in the config
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    with _loading("weights of", name), quietly():
        if quantizer and dtype:
            cast_plain_weights(model, dtype)
        if is_quantised(model) and not placement:
            dequantise(name, model, skeleton(model.config, model.dtype))
        if adapter:
            if vocab_size != text.vocab_size:
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
            adapter.apply(model, allow_pickle, merge=not placement)
    return _fuse_gelu(model)


def skeleton(config: PreTrainedConfig, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """The model's modules, with weights that take no memory."""
    with torch.device("meta"), quietly():
        return fresh_model(copy.deepcopy(config), dtype or torch.float32)


def load_encoder(name: str, allow_pickle: bool = False, labels: int | None = None) -> PreTrainedModel:
    """A model such as BERT, in fp32. With `labels`, it gets a fresh head that tells so many classes apart."""
    kind = AutoModelForSequenceClassification if labels else AutoModel
    find_adapter(name)  # without peft, transformers would ignore it
    with _loading("encoder", name), quietly():  # or it reports the head that it drops and the one that it adds
        return kind.from_pretrained(
            name,
            use_safetensors=None if allow_pickle else True,
            trust_remote_code=False,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            **{"num_labels": labels} if labels else {},
        )


def fresh_model(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    with _loading("architecture", config.model_type):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    return _fuse_gelu(model)


def public_name(name: str) -> str:
    """Only the last name of a path or a URL, and any other name as it is, such as a Hub id."""
    is_path = _PATH.fullmatch(name) or os.path.exists(name)  # noqa: PTH110 (it never raises)
    path = re.sub(r"^\w+://[^/]*|\?.*", "", name) if "://" in name else name  # the host and the query may hold keys
    return PureWindowsPath(path).name if is_path and name != "." else name  # which splits at either kind of slash


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def short_context(config: PreTrainedConfig) -> float:
    """The length past which longrope gives a row other rotations at all of its positions. Without that, infinity."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def check_fit(config: PreTrainedConfig, role: str, positions: int, largest_id: int, fix: str = SHORTEN) -> None:
    """Refuse text that would index past one of a model's embeddings. In `fix`, {} is the model's context."""
    rows = config.get_text_config().vocab_size
    if largest_id >= rows:
        raise TeacherCacheError(
            f"The tokenizer gives ids up to {largest_id:,}, but the {role} has only {rows:,} embedding rows. "
            "Use the tokenizer that it was trained with."
        )
    limit = context_length(config)
    if limit and positions > limit:
        raise TeacherCacheError(
            f"The longest row has {positions:,} positions, but the {role} takes {limit:,}. {fix.format(limit)}"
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
    shown = logging.is_progress_bar_enabled()
    before = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity(max(verbosity, before))
    try:
        yield
    finally:
        logging.set_verbosity(before)
        if shown:
            logging.enable_progress_bar()


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    """The settings under which transformers loads anything, and its errors as a cause and a fix."""
    guard_hub_kernels()
    # Otherwise transformers asks the Hub to open a pull request that converts a model's pickled weights.
    unset = _NO_CONVERSION not in os.environ
    os.environ.setdefault(_NO_CONVERSION, "1")
    offloading = getLogger("accelerate.big_modeling")  # which warns of the streaming that we ask for
    was_disabled = offloading.disabled
    offloading.disabled = True
    try:
        yield
    except TeacherCacheError:
        raise
    except Exception as error:  # transformers, tokenizers, safetensors and the Hub's client share no base class
        absent = (
            what == "model" and not Path(name).exists() and not re.search("trust_remote_code|gated repo", str(error))
        )
        kind = NoSuchModelError if absent else TeacherCacheError
        raise kind(f"Cannot load the {what} {name}: {_cause_and_fix(what, Path(name), error)}") from None
    finally:
        offloading.disabled = was_disabled
        if unset:
            os.environ.pop(_NO_CONVERSION, None)


def _cause_and_fix(what: str, path: Path, error: Exception) -> str:
    fix = "Give a folder made by save_pretrained, or a Hub id such as openai-community/gpt2."
    if "trust_remote_code" in str(error):
        return "it needs code of its own. Choose an architecture that transformers has built in."
    if "gated repo" in str(error):
        return f"it is gated. Accept its licence at https://huggingface.co/{path.as_posix()}, then run `hf auth login`."
    if is_out_of_memory(error):
        return "memory ran out. Free some, or if this is a teacher, hold less of it with --max-memory."
    if what == "weights of" and path.is_file():
        return f"it is one file, and not a model's folder. Give the folder. {_FRESH}"
    for file in sorted(path.glob("*.safetensors")):  # safetensors calls an unreadable file missing
        try:
            file.open("rb").close()
        except OSError as fault:
            return f"{file.name} cannot be read ({fault.strerror}). Check its permissions, and where it links to."
    if isinstance(error, SafetensorError):
        return f"a safetensors file is damaged ({gist(error)}). Restore it, or download it again."
    if "model.safetensors" in gist(error):
        if path.is_dir() and not any(path.glob("pytorch_model*.bin")):
            return f"it has no weights. Give a folder made by save_pretrained. {_FRESH}"
        return "it has no safetensors file. If you trust its pytorch_model.bin, pass --allow-pickle."
    if what == "model" and not path.exists():
        return f"there is no such folder, and the Hub does not give it ({gist(error)}). {fix}"
    return f"{gist(error)}. {fix}"
