"""peft adapters, such as LoRA's. An adapter stands for its base model with the adapter applied."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    CONFIG_NAME,
    cached_file,
    is_peft_available,
)

from teachercache.errors import TeacherCacheError, gist

_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.base_layer)?\.weight$")
_SPARE = re.compile(r"\.(modules_to_save|original_module)\.")  # copies that peft saves of resized embeddings
_UNUSED = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping")


@dataclass(frozen=True)
class Adapter:
    name: str
    revision: str | None
    base: str
    base_revision: str | None
    settings: dict[str, Any]  # those that change its output, such as LoRA's alpha

    def file(self, name: str) -> str | None:
        return cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)

    def vocab_size(self, base: int) -> int:
        """The rows of the embeddings that it saved, as it does if tokens were added for it. Otherwise the base's."""
        with suppress(SafetensorError, TypeError), safe_open(self.file(ADAPTER_SAFE_WEIGHTS_NAME), "pt") as weights:
            for name in filter(_EMBEDDING.search, weights.keys()):
                return weights.get_slice(name).get_shape()[0]
        return base

    def apply(self, model: PreTrainedModel, allow_pickle: bool, merge: bool) -> None:
        """Add the adapter to its base, or fold it into the weights. Either way the head stays a plain linear layer.

        transformers' own `load_adapter` leaves out some weights, such as DoRA's magnitudes.
        """
        from peft import PeftConfig, PeftModel

        file = self.file(ADAPTER_SAFE_WEIGHTS_NAME) or (allow_pickle and self.file(ADAPTER_WEIGHTS_NAME))
        if not file:
            raise TeacherCacheError(
                f"{self.name} has no {ADAPTER_SAFE_WEIGHTS_NAME}. If you trust its {ADAPTER_WEIGHTS_NAME}, "
                "pass --allow-pickle."
            )
        folder = str(Path(file).parent)
        config = PeftConfig.from_pretrained(folder, inference_mode=True)
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise TeacherCacheError(f"The adapter {self.name} works on the prompt. Choose one that changes weights.")
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        own = set(model.parameters())
        places = vars(model).pop("hf_device_map", {})  # or peft would place the model again, and copy its files
        wrapped = PeftModel(model, config, autocast_adapter_dtype=False)
        if any(x.is_meta for x in own):
            self._hold_on_device(model, config, own)
        report = wrapped.load_adapter(folder, "default", torch_device="cpu", autocast_adapter_dtype=False)
        unused = [key for key in report.unexpected_keys if not _SPARE.search(key)]
        if wrong := sorted([*report.missing_keys, *unused]):
            raise TeacherCacheError(
                f"The adapter {self.name} does not fit {self.base} in {len(wrong):,} weights, such as {wrong[0]}. "
                f"Name the model that it was trained on in its {ADAPTER_CONFIG_NAME}."
            )
        if ends != (model.get_input_embeddings(), model.get_output_embeddings()):
            _flatten_head(model.eval(), *ends[1].weight.shape)
        if merge:
            wrapped.merge_and_unload().requires_grad_()
        else:
            model.hf_device_map = places
            model.adapter_settings = self.settings

    def _hold_on_device(self, model: PreTrainedModel, config: Any, base: set[nn.Parameter]) -> None:
        """Make room for the adapter of the streamed layers. It must need nothing of their weights but their output."""
        added = [name for name, x in model.named_parameters() if x.is_meta and x not in base]
        if (
            not all(re.search(r"\.lora_[AB]\.", name) for name in added)
            or config.bias != "none"
            or getattr(config, "target_parameters", None)
            or config.init_lora_weights not in (True, False, "gaussian")  # some others change the base's weights
        ):
            raise TeacherCacheError(
                f"Only a plain LoRA works on streamed weights, and {self.name} is more than that. Give a higher "
                "--max-memory, or save it merged with peft's merge_and_unload()."
            )
        for name in added:
            model.get_submodule(name.rpartition(".")[0]).to_empty(device=model.device)


def find_adapter(name: str, revision: str | None = None) -> Adapter | None:
    """The adapter that a folder or a Hub repository holds, if any."""
    folder = Path(name)
    if not ((folder / ADAPTER_CONFIG_NAME).is_file() if folder.exists() else _on_hub(name, revision)):
        return None
    if not is_peft_available():
        raise TeacherCacheError(f"{name} is a peft adapter. Install peft with: pip install 'teachercache[peft]'")
    try:
        saved = json.loads(Path(cached_file(name, ADAPTER_CONFIG_NAME, revision=revision)).read_bytes())
        base = saved.get("base_model_name_or_path")
        base_revision = saved.get("revision")
    except (OSError, ValueError, AttributeError) as error:
        raise TeacherCacheError(f"Cannot read {name}/{ADAPTER_CONFIG_NAME}: {gist(error)}. Save it again.") from None
    if (folder / CONFIG_NAME).is_file() and [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        base = name  # the base lies beside it
        base_revision = None
    if not base or not isinstance(base, str):
        raise TeacherCacheError(
            f"{name} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG_NAME}."
        )
    # peft saves sets as lists in any order, and each release adds settings that are empty by default.
    settings = {key: x for key, x in saved.items() if x and key not in _UNUSED and not isinstance(x, list)}
    return Adapter(name, revision, base, base_revision, settings)


def base_of(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """The model and revision that an adapter was trained on. Any other model is its own base."""
    adapter = find_adapter(name, revision)
    return (adapter.base, adapter.base_revision) if adapter else (name, revision)


@torch.no_grad()
def _flatten_head(model: PreTrainedModel, outputs: int, inputs: int) -> None:
    """Replace the head by an untied linear layer. Whatever wraps it, its outputs on unit vectors are its weights."""
    head = model.get_output_embeddings()
    units = torch.eye(inputs, dtype=model.dtype, device=model.device)
    bias = head(0 * units[:1])[0]
    plain = nn.Linear(inputs, outputs, bias=bool(bias.any()), device="meta")
    plain.weight = nn.Parameter((head(units) - bias).T.contiguous())
    if plain.bias is not None:
        plain.bias = nn.Parameter(bias)
    model.set_output_embeddings(plain)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


@cache
def _on_hub(name: str, revision: str | None) -> bool:
    # Not transformers' own lookup, which keeps retrying on a machine with no network.
    with suppress(Exception):  # a wrong name is reported by the loading itself
        cached = try_to_load_from_cache(name, ADAPTER_CONFIG_NAME, revision=revision)
        return file_exists(name, ADAPTER_CONFIG_NAME, revision=revision) if cached is None else isinstance(cached, str)
    return False
