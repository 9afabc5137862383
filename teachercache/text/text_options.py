"""The options that turn rows of text into tokens."""

import json
import warnings
from typing import Any, Literal

from teachercache.errors import TeacherCacheError
from teachercache.options import Location, Options, Role, option

LONG_ROWS = 2048  # the default --max-length


class EncodingOptions(Options):
    """Reading text"""

    encoding: str = option("utf-8", "The encoding of text files.", Role.READING)


class TemplateOptions(EncodingOptions):
    """Reading text"""

    chat_template: Location | None = option(
        None, "Use this chat template: a .jinja file, or a model that has it.", Role.LAYOUT
    )
    template_var: list[str] | None = option(
        None, "Set a variable of the chat template, as in enable_thinking=false. Repeatable.", Role.LAYOUT
    )


class TextOptions(TemplateOptions):
    """Reading text"""

    text_column: str | None = option(None, "The column of a table that holds plain text. Default: text.", Role.COLUMN)
    prompt_column: str | None = option(None, "The column of prompts. Default: any usual name.", Role.COLUMN)
    completion_column: str | None = option(None, "The column of answers. Default: any usual name.", Role.COLUMN)
    messages_column: str | None = option(None, "The column of conversations. Default: any usual name.", Role.COLUMN)
    separator: str = option("\n", "Joins the turns if the tokenizer has no chat template.", Role.LAYOUT)
    max_length: int = option(
        LONG_ROWS, "The most tokens in a sequence. By default it is also within the model's context.", Role.LAYOUT, ge=2
    )
    min_words: int = option(1, "Skip rows with fewer words. The paper uses 2.", Role.LAYOUT, ge=1)
    bos: bool = option(
        True, "Start with BOS, unless a chat template decides. Without it no first token is predicted.", Role.LAYOUT
    )
    long_rows: Literal["cut", "split"] = option(
        "split", "Split a row that is past --max-length into windows, or drop its end.", Role.LAYOUT
    )
    overlap: int = option(0, "Tokens of the window before that a window repeats as context.", Role.LAYOUT, ge=0)
    whole_files: bool = option(False, "Take each text file as one document, not one a line.", Role.LAYOUT)
    targets: Literal["assistant", "last", "all"] = option(
        "assistant",
        "What is predicted in a conversation: each assistant turn, the last one, or every token.",
        Role.LAYOUT,
    )
    skip_malformed: bool = option(False, "Skip and count rows that cannot be used, instead of stopping.", Role.LAYOUT)


with warnings.catch_warnings(action="ignore"):  # of `schema`, which is also a deprecated method of pydantic's

    class TaskOptions(Options):
        """A task"""

        system: Location | None = option(None, "A file with the prompt, which only the teacher sees.", Role.DATA)
        examples: Location | None = option(None, "A table of inputs and labels, shown as earlier turns.", Role.DATA)
        choices: str | None = option(None, "The answers that are allowed, as in yes,no.", Role.READING)
        schema: Location | None = option(None, "A JSON Schema file that each answer must fit.", Role.DATA)  # type: ignore[assignment]


def parse_variable(assignment: str, flag: str = "--template-var") -> tuple[str, Any]:
    """Read a flag's NAME=VALUE. Its value is JSON, or else text."""
    name, equals, text = assignment.partition("=")
    if not (equals and name.isidentifier()):
        raise TeacherCacheError(f"{flag} {assignment}: expected NAME=VALUE, as in enable_thinking=false.")
    try:
        return name, json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return name, text
