"""Saving a model for serving: with its side files, no setting from training, and names that transformers 4 reads."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, logging

from teachercache.errors import TeacherCacheError, gist
from teachercache.model.loading import load_model, public_name, quietly

_TEXT_SETTING = re.compile(r".*(tokens?|tokens_decoder|template|strings)")  # in which /think is no path
_SERVING = {"use_cache": True, "output_router_logits": False}
_DROPPED = ("auto_map", "gradient_checkpointing", "attn_implementation", "chat_template")  # which has a file of its own


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    with quietly(logging.WARNING):
        model.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # safetensors lets only the owner read them, whatever the umask
        shutil.copymode(folder / "config.json", weights)
    for file in folder.glob("*config.json"):
        if file.name in ("config.json", "generation_config.json"):
            _write(file, json.loads(file.read_bytes(), object_hook=_for_serving))
    save_tokenizer(tokenizer, folder, processors=model.config is not model.config.get_text_config())
    hide_local_paths(folder)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, processors: bool = True) -> None:
    """Save a tokenizer with the side files that it was loaded beside. Only a multimodal model wants `processors`."""
    tokenizer.save_pretrained(folder)
    side_files = dict(getattr(tokenizer, "side_files", {}))
    side_files.pop("chat_template.json", None)
    original = json.loads(side_files.pop("tokenizer_config.json", "{}"))
    for name, data in side_files.items():
        if processors or "processor" not in name:
            (folder / name).write_bytes(data)

    # transformers 5 leaves out settings that 4 needs, such as `add_bos_token`, and renames others.
    file = folder / "tokenizer_config.json"
    settings = {key: x for key, x in original.items() if key not in _DROPPED} | json.loads(file.read_bytes())
    kind = original.get("tokenizer_class") or settings["tokenizer_class"]
    settings["tokenizer_class"] = "PreTrainedTokenizerFast" if kind == "TokenizersBackend" else kind
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    _write(file, settings)


@torch.no_grad()
def load_as_served(folder: Path, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Load a model that was just saved, and refuse it unless plain `generate` runs."""
    model = load_model(str(folder), dtype=dtype)
    ids = torch.ones(1, 2, dtype=torch.int64)
    try:
        with quietly():
            model.generate(ids, attention_mask=ids, max_new_tokens=2, do_sample=False, pad_token_id=0, eos_token_id=-1)
    except Exception as error:  # an architecture can fail in any way
        raise TeacherCacheError(
            f"The {model.config.model_type} student was not published, since transformers cannot generate with it "
            f"({type(error).__name__}: {gist(error)}). Choose another shape or architecture."
        ) from None
    return model


def hide_local_paths(folder: Path) -> None:
    """Leave only the last name of each path in the settings below a folder, which is made to be shared.

    peft records where an adapter's base lay, and transformers passes on whatever an earlier trainer recorded.
    """

    def hidden(value: Any, key: str = "") -> Any:
        if _TEXT_SETTING.fullmatch(key):
            return value
        if isinstance(value, dict):
            return {name: hidden(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [hidden(each) for each in value]
        if not isinstance(value, str) or public_name(value) == value:
            return value
        # A bare name could be fetched from the Hub, and so put another model under the adapter.
        return f"./{public_name(value)}" if key == "base_model_name_or_path" else public_name(value)

    for file in folder.rglob("*config.json"):
        settings = json.loads(file.read_bytes())
        if hidden(settings) != settings:
            _write(file, hidden(settings))
            if file.name == ADAPTER_CONFIG_NAME:  # peft's card is an empty form, but for that path
                file.with_name("README.md").unlink(missing_ok=True)


def _for_serving(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {key: _SERVING.get(key, value) for key, value in settings.items() if key not in _DROPPED}
    return settings | _older_names(settings) | _older_rope_names(settings)


def _older_names(settings: dict[str, Any]) -> dict[str, Any]:
    """What transformers 5 reads and does not write back, and transformers 4 or llama.cpp's converter needs."""
    match settings.get("model_type"):
        case "gpt2":
            return {"n_ctx": settings["n_positions"]}
        case "lfm2":
            return {"block_ff_dim": settings["intermediate_size"]}
        case "granitemoehybrid":
            names = {"linear_attention": "mamba", "full_attention": "attention"}
            return {"layer_types": [names.get(kind, kind) for kind in settings["layer_types"]]}
        case "nemotron_h":
            letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
            pattern = "".join(letters[kind] for kind in settings["layers_block_type"])
            return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        case "gemma4_text":
            full: dict[str, Any] = next(iter(settings.get("per_layer_config", {}).values()), {})
            older = {"global_head_dim": full.get("head_dim", settings["head_dim"])}
            return older | {"num_global_key_value_heads": full.get("num_key_value_heads")}
    return {}


def _older_rope_names(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 does not know `rope_parameters`, and would take its default base with no error."""
    rope = settings.get("rope_parameters") or {}
    older = {}
    if "full_attention" in rope:  # the kinds of layer each have their own
        if settings["model_type"] not in ("gemma3_text", "gemma3n_text", "olmo3"):
            return {}
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return {}
    older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if settings["model_type"] == "gpt_neox":
        older |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    if settings["model_type"] == "phi3" and rope["rope_type"] == "longrope":  # which takes no other key
        older["rope_scaling"] = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    elif rope["rope_type"] != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in older}
    return older


def _write(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
