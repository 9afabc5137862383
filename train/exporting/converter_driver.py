"""Runs llama.cpp's converter, with what it cannot know of a student. It is a program, since the converter is one.

python converter_driver.py CONVERTER METADATA UNCUT_TOKENIZER FOLDER ARGUMENTS...
METADATA is a JSON object of integers to store.
"""

import json
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast


def main() -> None:
    _, script, metadata, uncut, folder, *arguments = sys.argv
    spec: Any = spec_from_file_location("converter", script)
    converter: Any = module_from_spec(spec)
    sys.modules["converter"] = converter
    spec.loader.exec_module(converter)
    look_up = converter.TextModel.get_vocab_base_pre
    load_settings = converter.ModelBase.load_hparams
    write_header = converter.gguf.GGUFWriter.write_header_to_file

    def name_pre_tokenizer(model: Any, tokenizer: Any) -> str:
        """The converter knows one by the ids of a test string, which a cut vocabulary changes."""
        if Path(uncut).exists():
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=uncut)
        try:
            return look_up(model, tokenizer)
        except NotImplementedError:  # the export's check compares the tokens
            return "gpt-2"

    def settings_as_saved(*arguments: Any, **options: Any) -> dict[str, Any]:
        """The converter reads them through transformers, which drops the older names that it then asks for."""
        return load_settings(*arguments, **options) | json.loads(Path(folder, "config.json").read_bytes())

    def write_with_metadata(writer: Any, **options: Any) -> None:
        for key, value in json.loads(metadata).items():
            writer.add_uint32(key, value)
        write_header(writer, **options)

    converter.TextModel.get_vocab_base_pre = name_pre_tokenizer
    converter.ModelBase.load_hparams = staticmethod(settings_as_saved)
    converter.gguf.GGUFWriter.write_header_to_file = write_with_metadata
    sys.argv = [script, folder, *arguments]
    converter.main()


if __name__ == "__main__":
    main()
