"""The options that turn rows of text into tokens."""

from teachercache.options import Options, Role, option


class EncodingOptions(Options):
    """Reading text"""

    encoding: str = option("utf-8", "The encoding of text files.", Role.READING)


class TextOptions(EncodingOptions):
    """Reading text"""

    text_column: str | None = option(None, "The column of a table that holds plain text. Default: text.", Role.COLUMN)
    prompt_column: str | None = option(None, "The column of prompts. Default: prompt.", Role.COLUMN)
    completion_column: str | None = option(None, "The column of completions. Default: completion.", Role.COLUMN)
    separator: str = option("\n", "Joins prompt and completion if the tokenizer has no chat template.", Role.LAYOUT)
    max_length: int = option(128, "Cut each row to this many tokens, BOS included.", Role.LAYOUT, ge=2)
    min_words: int = option(1, "Skip rows with fewer words. The paper uses 2.", Role.LAYOUT, ge=1)
    bos: bool = option(True, "Start each row with BOS. Without it the first token is never predicted.", Role.LAYOUT)
