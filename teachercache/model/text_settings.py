"""What a model's files say about its text: its chat template, and the tokens that start and stop it."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.loading import context_length, load_tokenizer, quietly
from teachercache.model.weights.adapters import base_of
from teachercache.options import Role
from teachercache.text.readers.tables import read_whole
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions, parse_variable


def layout_of(source: ModelSource, options: TextOptions) -> TextLayout:
    """The layout of text for a model. Its tokenizer takes on the options' template, and is saved with it later."""
    tokenizer = source.tokenizer
    if options.chat_template is not None:
        tokenizer.chat_template = _read_template(options.chat_template)
        options = options.model_copy(update={"chat_template": tokenizer.chat_template})  # a repair needs no file
    for assignment in options.template_var or ():
        tokenizer.chat_template = _with_variable(tokenizer.chat_template, assignment)
    start = _token_ids("bos_token_id", source.config)
    unused = tokenizer.bos_token is None and "bos_token" not in str(tokenizer.chat_template)
    if unused and start and start[0] in tokenizer.get_added_vocab().values():
        tokenizer.bos_token = tokenizer.convert_ids_to_tokens(start[0])  # as for Qwen, whose EOS ends a turn
    return layout_from(tokenizer, source.config, load_generation_config(source.name, source.revision), options)


def layout_from(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, generation: GenerationConfig, options: TextOptions
) -> TextLayout:
    stops = [token for token in _token_ids("eos_token_id", generation, config) if token < len(tokenizer)]
    return TextLayout(tokenizer, options, tuple(stops), context_length(config))


def trained_options(source: ModelSource, **given: object) -> TextOptions:
    """The options under which a run's model saw text, and otherwise the defaults; with those that are `given`."""
    stored = source.options if source.run else {}
    names = TextOptions.names(Role.LAYOUT) - {"chat_template", "template_var", "whole_files"}  # its tokenizer has those
    return TextOptions(**{name: stored[name] for name in names & stored.keys()} | given)


def load_generation_config(name: str, revision: str | None = None) -> GenerationConfig:
    """A model's settings for generation. They are empty if it has none."""
    for model, commit in dict.fromkeys([(name, revision), base_of(name, revision)]):
        with suppress(OSError), quietly():
            return GenerationConfig.from_pretrained(model, revision=commit)
    return GenerationConfig()


def generation_config_for(layout: TextLayout, teacher: GenerationConfig) -> GenerationConfig:
    """The teacher's settings for generation, stopping wherever the text of this layout does."""
    stops = layout.stop_ids
    padding = next((token for token in (layout.tokenizer.pad_token_id, *stops) if token is not None), None)
    tokens = {"bos_token_id": layout.tokenizer.bos_token_id, "pad_token_id": padding}
    tokens["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    settings = {key: value for key, value in teacher.to_diff_dict().items() if not key.startswith("_")}
    try:
        with quietly():
            config = GenerationConfig(**settings | tokens)
            config.validate(strict=True)
    except ValueError:  # such as a temperature without sampling, which has no effect and which transformers won't save
        return GenerationConfig(**tokens)
    return config


def _token_ids(name: str, *configs: PreTrainedConfig | GenerationConfig) -> list[int]:
    nested = [config.get_text_config() for config in configs if isinstance(config, PreTrainedConfig)]
    values = (np.ravel(getattr(config, name, [])).tolist() for config in (*configs, *nested))
    return list(dict.fromkeys(token for tokens in values for token in tokens if isinstance(token, int) and token >= 0))


def _read_template(given: str) -> str:
    if "{%" in given or "{{" in given:
        return given
    path = Path(given).expanduser()
    if path.suffix in (".jinja", ".j2") and not path.is_file():
        raise TeacherCacheError(f"--chat-template {given}: no such file. Check the path.")
    template = read_whole(path) if path.is_file() else load_tokenizer(given).chat_template
    template = template.get("default") if isinstance(template, dict) else template
    if not template or "messages" not in template:
        raise TeacherCacheError(f"--chat-template {given} holds no chat template. Give a .jinja file or a chat model.")
    return template


def _with_variable(template: str | dict[str, str] | None, assignment: str) -> str | dict[str, str]:
    """Write a variable's value into a template as its default, so that a student is served as it was trained."""
    name, value = parse_variable(assignment)
    if not re.search(rf"\b{name}\b", str(template or "")):
        raise TeacherCacheError(
            f"--template-var {assignment}: the chat template has no such variable. "
            "Check its name, or give a template with --chat-template."
        )
    default = f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif -%}}\n"
    return {key: default + x for key, x in template.items()} if isinstance(template, dict) else f"{default}{template}"
