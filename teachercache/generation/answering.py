"""`tc generate` as a function. Answers are stored as they come, and the output file is written once all are there."""

import json
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, Reply, read_prompts
from teachercache.results.jobs import Job, resuming
from teachercache.results.run_folder import FLUSH_SECONDS, RunFolder
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.chat.messages import Message, with_calls_parsed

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
    set_up = partial(_set_up, str(model), None if prompts is None else str(prompts), results=results)
    folder, job, writer, segments = resuming(set_up, config, results, config.name, "generate", "jobs")
    total = sum(map(len, segments))
    if out.exists() and not (out.stat().st_size and _holds(out, _lines(folder, job.config))):
        raise TeacherCacheError(
            f"{out} exists, and holds other text than this job's. Move it, or choose another --out."
        )
    with folder.locked():
        job.claim(model=str(model))
        done = sum(len(folder.read(_TABLE, file.stem)) for file in folder.files(_TABLE))
        with progress("Generating", total, "answers", done) as advance:
            for number, segment in enumerate(segments):
                _fill(folder, number, segment, writer, str(model), advance)
        with staged(out) as draft, draft.open("wb") as file:
            file.writelines(_lines(folder, job.config))
    rows = (row for file in folder.files(_TABLE) for row in folder.read(_TABLE, file.stem))
    endings = Counter(
        (row.get("finish_reason") or "unknown") if row["output"] or row.get("finish_reason") != "stop" else "empty"
        for row in rows
    )
    if cut := endings["length"]:
        say(f"--max-new-tokens cut off {cut:,} of {count(total, 'answer')}. Raise it to let them finish.")
    return Generation(folder.name, out, total, dict(endings))


def _set_up(model: str, prompts: str | None, config: GenerateConfig, results: str | Path) -> _Answering:
    asked = read_prompts(prompts, config)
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

        return Endpoint(model, config.endpoint, config)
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
                    rows[items[key]] = row | ending | {"output": text and text + prompt.ending}
                advance(len(answers))
                if time.monotonic() - flushed >= FLUSH_SECONDS:
                    flush()
    finally:
        flush()


def _lines(folder: RunFolder, config: GenerateConfig) -> Iterator[bytes]:
    """The output file's lines. An answer to a conversation also has that conversation, ready to be trained on."""
    for file in folder.files(_TABLE):
        for row in folder.read(_TABLE, file.stem):
            answer = {"instruction": row["instruction"], "output": row["output"]}
            if config.layout_version > 1:
                answer |= {key: row[key] for key in ("reasoning", "finish_reason") if row[key]}
                if row["prompt"]:
                    answer |= json.loads(row["prompt"])
                    turn = Message("assistant", row["output"], row["reasoning"] or "")
                    answer["messages"].append((with_calls_parsed(turn) if "tools" in answer else turn).as_dict())
            yield json.dumps(answer, ensure_ascii=False).encode() + b"\n"


def _holds(out: Path, lines: Iterator[bytes]) -> bool:
    with out.open("rb") as file:
        return all(ours == theirs for ours, theirs in zip_longest(lines, file))
