"""A task: a prompt and examples that only the teacher sees, the form that answers must have, and tables of inputs."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from teachercache.errors import TeacherCacheError, gist
from teachercache.runtime.hashes import fingerprint
from teachercache.text.chat.messages import Conversation, MalformedError, Message
from teachercache.text.forms import FormReader
from teachercache.text.readers.formats import read_blocks
from teachercache.text.readers.sources import Split, find_sources
from teachercache.text.readers.tables import Row
from teachercache.text.text_options import TaskOptions, TextOptions


class Example(NamedTuple):
    text: str
    label: str | None  # the right answer, where the table gives it
    place: str


@dataclass(frozen=True)
class Task:
    context: tuple[Message, ...] = ()
    choices: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None

    @property
    def fingerprint(self) -> str:
        return fingerprint([[message.as_dict() for message in self.context], self.choices, json.dumps(self.schema)])

    def prompted(self, conversation: Conversation) -> Conversation:
        return Conversation((*self.context, *conversation.messages), conversation.tools)

    def is_valid(self, answer: str) -> bool:
        if self.schema is None:
            return answer in self.choices if self.choices else bool(answer)
        with suppress(ValueError, RecursionError):
            return self._validator.is_valid(json.loads(answer))
        return False

    def tidy(self, answer: str) -> str:
        """A valid answer as the constrained teacher writes it: JSON on one line, its keys in the schema's order."""
        if self.schema is None or not self.is_valid(answer):
            return answer
        value = json.loads(answer)
        if isinstance(value, dict):
            value = {key: value[key] for key in self.schema.get("properties", ()) if key in value} | value
        return json.dumps(value, ensure_ascii=False)

    def label_of(self, row: Row) -> str | None:
        value = row.cells.get(row.find("label") or "")
        label = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if value is None or not label:
            return None
        if not self.is_valid(label):
            fault = "is not among --choices" if self.choices else "does not fit --schema"
            raise TeacherCacheError(f"{row.place}: its label {label!r:.80} {fault}. Fix one of the two.")
        return self.tidy(label)

    @cached_property
    def _validator(self) -> Any:
        from jsonschema.validators import validator_for
        from referencing import Registry

        return validator_for(self.schema)(self.schema, registry=Registry())  # an empty one fetches no $ref


def read_task(options: TaskOptions, encoding: str = "utf-8") -> Task | None:
    """The task that the options describe, or None if they describe none."""
    if not options.model_dump(include=set(TaskOptions.model_fields), exclude_none=True):
        return None
    if options.choices is not None and options.schema:
        raise TeacherCacheError("Give --choices or --schema, and not both.")
    choices = tuple(dict.fromkeys(filter(None, map(str.strip, (options.choices or "").split(",")))))
    if options.choices is not None and len(choices) < 2:
        raise TeacherCacheError(f"--choices {options.choices!r}: list two answers or more, as in yes,no.")
    task = Task((), choices, _read_schema(options.schema, encoding) if options.schema else None)
    context = [Message("system", _read_file("--system", options.system, encoding))] if options.system else []
    for example in read_examples([options.examples] if options.examples else [], task, TextOptions(encoding=encoding)):
        if example.label is None:
            raise TeacherCacheError(f"{example.place}: an example needs its answer in the column 'label'. Add it.")
        context += [Message("user", example.text), Message("assistant", example.label)]
    return replace(task, context=tuple(context))


def read_examples(
    locations: Sequence[str], task: Task, options: TextOptions, split: Split = "train"
) -> Iterator[Example]:
    """The inputs in some tables. Empty rows are passed over."""
    reader = FormReader(options)
    for source in (source for location in locations for source in find_sources(location, split=split)):
        for row in reader.rows(source):
            asked = reader.prompt(row)
            if isinstance(asked, MalformedError):
                raise asked.at(row.place)
            if len(asked.messages) > 1 or asked.tools:
                raise TeacherCacheError(
                    f"{row.place}: a task's input is one message, and this row has a system prompt, tools or earlier "
                    "turns. Put what the rows share in --system and --examples, and remove it from the table."
                )
            if asked.messages:
                yield Example(asked.messages[0].content.strip(), task.label_of(row), row.place)


def _read_file(flag: str, location: str, encoding: str) -> str:
    path = Path(location).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises, as for a prompt that is given in place of its file)
        raise TeacherCacheError(f"{flag} {location!r:.60}: there is no such file. Save the text in one, and give that.")
    text = "".join(read_blocks(path, encoding)).strip()
    if not text:
        raise TeacherCacheError(f"{flag} {location} is empty. Fill it, or leave the option out.")
    return text


def _read_schema(location: str, encoding: str) -> dict[str, Any]:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    try:
        schema = json.loads(_read_file("--schema", location, encoding))
        if not isinstance(schema, dict) or not schema.keys() & {"type", "properties", "enum", "anyOf", "oneOf", "$ref"}:
            raise ValueError('it has no "type"')
        validator_for(schema).check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise TeacherCacheError(f"--schema {location} is not a JSON Schema ({gist(error)}). Fix it.") from None
    return schema
