"""`tc generate` as a function. Answers are stored as they come, and the output file is written once all are there."""

import json
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, read_prompts
from teachercache.results.jobs import Job
from teachercache.results.run_folder import FLUSH_SECONDS, RunFolder
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import progress

SEGMENT = 1000  # answers in a file of the results
_TABLE = "generations"


class _Writer(Protocol):
    identity: list[str]
    config: GenerateConfig

    def check(self, prompts: Mapping[int, Prompt]) -> None: ...

    def answer(self, prompts: Mapping[int, Prompt], done: set[int]) -> Generator[dict[int, str], None, None]: ...


@dataclass(frozen=True)
class Generation:
    run: str
    out: Path
    answers: int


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
    asked = read_prompts(None if prompts is None else str(prompts), config)
    keys = list(asked)
    segments = [{key: asked[key] for key in keys[start : start + SEGMENT]} for start in range(0, len(keys), SEGMENT)]
    writer = _writer(str(model), config, results)
    for segment in segments:
        writer.check(segment)
    inputs = {
        "the model": fingerprint(writer.identity),
        "the prompts": fingerprint([fingerprint([prompt.request, prompt.ending]) for prompt in asked.values()]),
    }
    job = Job(results, "generate", config.name, config, inputs)
    folder, writer.config = job.folder, job.config
    if out.exists() and not (out.stat().st_size and _holds(out, folder)):
        raise TeacherCacheError(
            f"{out} exists, and holds other text than this job's. Move it, or choose another --out."
        )
    with folder.locked():
        job.claim(model=str(model))
        done = sum(len(folder.read(_TABLE, file.stem)) for file in folder.files(_TABLE))
        with progress("Generating", len(asked), "answers", done) as advance:
            for number, segment in enumerate(segments):
                _fill(folder, number, segment, writer, str(model), advance)
        with staged(out) as draft, draft.open("wb") as file:
            file.writelines(_lines(folder))
    return Generation(folder.name, out, len(asked))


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
                for key, answer in answers.items():
                    prompt, text = prompts[key], answer.strip()
                    row = {"instruction": prompt.instruction, "output": text and text + prompt.ending}
                    rows[items[key]] = row | {"model": model, "item": items[key]}
                advance(len(answers))
                if time.monotonic() - flushed >= FLUSH_SECONDS:
                    flush()
    finally:
        flush()


def _lines(folder: RunFolder) -> Iterator[bytes]:
    for file in folder.files(_TABLE):
        for row in folder.read(_TABLE, file.stem):
            answer = {"instruction": row["instruction"], "output": row["output"]}
            yield json.dumps(answer, ensure_ascii=False).encode() + b"\n"


def _holds(out: Path, folder: RunFolder) -> bool:
    with out.open("rb") as file:
        return all(ours == theirs for ours, theirs in zip_longest(_lines(folder), file))
