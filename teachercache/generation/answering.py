"""`tc generate` as a function. Answers are stored as they come, and the output file is written once all are there."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, Reply, read_prompts
from teachercache.results.jobs import Job
from teachercache.results.run_folder import FLUSH_SECONDS, RunFolder
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.chat.messages import Message, is_whole, with_calls_parsed

SEGMENT = 1000  # answers in a file of the results
_TABLE = "generations"


class _Writer(Protocol):
    identity: list[str]

    def check(self, prompts: Mapping[int, Prompt]) -> None: ...

    def answer(self, prompts: Mapping[int, Prompt], done: set[int]) -> Generator[dict[int, Reply], None, None]: ...


@dataclass(frozen=True)
class Generation:
    run: str
    out: Path
    answers: int
    endings: dict[str, int] = field(default_factory=dict)  # how many answers ended for each reason


class _Answering(NamedTuple):
    folder: RunFolder
    job: Job[GenerateConfig]
    writer: _Writer
    segments: list[dict[int, Prompt]]


def generate(
    model: str | Path,
    prompts: str | Path | None,
    out: str | Path,
    config: GenerateConfig | None = None,
    results: str | Path = "results",
) -> Generation:
    """Answer the prompts into a JSON Lines file with `instruction` and `output`. The same call again resumes."""
    config, out = config or GenerateConfig(), Path(out).expanduser()
    if out.suffix.lower() != ".jsonl":
        raise TeacherCacheError(f"--out {out}: answers are written as JSON Lines. End the name in .jsonl.")
    folder, job, writer, segments = _set_up(str(model), None if prompts is None else str(prompts), out, config, results)
    total = sum(map(len, segments))
    _check_ours(out, _lines(folder, job.config))
    with folder.locked():
        job.claim(model=str(model))
        done = sum(len(folder.read(_TABLE, file.stem)) for file in folder.files(_TABLE))
        try:
            with progress("Generating", total, "answers", done) as advance:
                for number, segment in enumerate(segments):
                    _fill(folder, number, segment, writer, str(model), advance)
        finally:
            if not folder.files(_TABLE):  # with no answer to keep, the name is free for other options
                for record in folder.files("jobs"):
                    record.unlink()
        _check_ours(out, _lines(folder, job.config))  # again, since hours may have passed
        with staged(out) as draft, draft.open("wb") as file:
            file.writelines(_lines(folder, job.config))
    endings = Counter(
        _ending(row) or "unknown" for file in folder.files(_TABLE) for row in folder.read(_TABLE, file.stem)
    )
    if cut := endings["length"]:
        say(f"--max-new-tokens cut off {cut:,} of {count(total, 'answer')}. Raise it to let them finish.")
    if broken := [
        f"{n:,} {why}" for why, n in endings.items() if not is_whole(why) and why not in ("length", "unknown")
    ]:
        say(f"Warning: not every answer is whole: {', '.join(broken)}. Each has that as its finish_reason.")
    return Generation(folder.name, out, total, dict(endings))


def _set_up(model: str, prompts: str | None, out: Path, config: GenerateConfig, results: str | Path) -> _Answering:
    asked = read_prompts(prompts, config, out)
    keys = list(asked)
    segments = [{key: asked[key] for key in keys[start : start + SEGMENT]} for start in range(0, len(keys), SEGMENT)]
    writer = _writer(model, config, results)
    for segment in segments:
        writer.check(segment)
    hashes = [fingerprint([_context(prompt) or prompt.request, prompt.ending]) for prompt in asked.values()]
    inputs = {"the model": fingerprint(writer.identity), "the prompts": fingerprint(hashes)}
    job = Job(results, "generate", config.name, config, inputs)
    return _Answering(job.folder, job, writer, segments)


def _context(prompt: Prompt) -> str | None:
    """A prompt's messages and tools as JSON, where it is more than one question."""
    if prompt.conversation is None:
        return None
    # Earlier answers are not this model's, so they are marked as no targets.
    messages = [x.as_dict() | ({"weight": 0} if x.role == "assistant" else {}) for x in prompt.conversation.messages]
    tools = prompt.conversation.tools
    return json.dumps({"messages": messages} | ({"tools": tools} if tools else {}), ensure_ascii=False)


def _writer(model: str, config: GenerateConfig, results: str | Path) -> _Writer:
    """Create the local or endpoint backend, importing only what it needs: torch, or OpenAI's client."""
    if config.endpoint is not None:
        from teachercache.generation.endpoint import Endpoint

        return Endpoint(model, config)
    if config.omit_field or config.add_field:
        raise TeacherCacheError("--omit-field and --add-field change the requests to an --endpoint. Leave them out.")
    from teachercache.generation.local import LocalModel

    return LocalModel(model, config, results)


def _fill(
    folder: RunFolder,
    number: int,
    prompts: Mapping[int, Prompt],
    writer: _Writer,
    model: str,
    advance: Callable[[int], None],
) -> None:
    stem, items = f"{number:06d}", {key: item for item, key in enumerate(prompts, number * SEGMENT)}
    rows: dict[int, dict[str, Any]] = {row["item"]: row for row in folder.read(_TABLE, stem)}
    stored, flushed = len(rows), 0.0

    def flush() -> None:
        nonlocal stored, flushed
        if len(rows) > stored:
            folder.write(_TABLE, stem, [rows[item] for item in sorted(rows)])
            stored, flushed = len(rows), time.monotonic()

    try:
        with closing(writer.answer(prompts, {key for key in prompts if items[key] in rows})) as batches:
            for answers in batches:
                for key, reply in answers.items():
                    prompt, text = prompts[key], reply.text.strip()
                    row = {
                        "model": model,
                        "item": items[key],
                        "instruction": prompt.instruction,
                        "prompt": _context(prompt),
                    }
                    ending = {"reasoning": reply.reasoning.strip() or None, "finish_reason": reply.finish_reason}
                    # A preset's right answer would make reasoning that was cut look complete.
                    output = text + prompt.ending if text and is_whole(reply.finish_reason) else text
                    rows[items[key]] = row | ending | {"output": output}
                    rows[items[key]]["finish_reason"] = _ending(rows[items[key]])
                advance(len(answers))
                if time.monotonic() - flushed >= FLUSH_SECONDS:
                    flush()
    finally:
        flush()


def _ending(row: Mapping[str, Any]) -> str | None:
    """Why an answer ended. One that stopped before it said anything is `empty`."""
    return "empty" if not row["output"] and is_whole(row.get("finish_reason")) else row.get("finish_reason")


def _lines(folder: RunFolder, config: GenerateConfig) -> Iterator[bytes]:
    """The output file's lines. An answer to a conversation also has that conversation, ready to be trained on."""
    for file in folder.files(_TABLE):
        for row in folder.read(_TABLE, file.stem):
            answer = {"instruction": row["instruction"], "output": row["output"]}
            answer |= {key: row[key] for key in ("reasoning", "finish_reason") if row[key]}
            if row["prompt"]:
                answer |= json.loads(row["prompt"])
                turn = Message("assistant", row["output"], row["reasoning"] or "")
                answer["messages"].append((with_calls_parsed(turn) if "tools" in answer else turn).as_dict())
            yield json.dumps(answer, ensure_ascii=False).encode() + b"\n"


def _check_ours(out: Path, lines: Iterator[bytes]) -> None:
    """Refuse to replace a file unless it holds just these lines."""
    if out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            if all(ours == theirs for ours, theirs in zip_longest(lines, file)):
                return
    if os.path.lexists(out):
        raise TeacherCacheError(
            f"{out} exists, and holds other text than this job's. Move it, or choose another --out."
        )
