"""`tc generate` as a function. Answers are stored as they come, and the output file is written once all are there.

An answer belongs to its prompt and to the settings that made it, which include the model or the server. A hash of the
settings starts the name of its file, so any job with the same results folder finds it.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import REFUSED, Prompt, Reply, read_prompts
from teachercache.results.jobs import Job
from teachercache.results.run_folder import FLUSH_SECONDS, RunFolder, read_file
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import file_digest, fingerprint
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.chat.messages import Message, is_whole, with_calls_parsed
from teachercache.text.task import Task, read_task

if TYPE_CHECKING:
    from teachercache.generation.endpoint import Endpoint
    from teachercache.generation.local import LocalModel

SEGMENT = 1000  # answers in a file of the results
_TABLE = "generations"
_OUTPUTS = "outputs"  # in a job's folder: an empty file for each --out that it wrote, named by that file's hash
_FAILED = (REFUSED, "abort", "error")  # these say nothing of the model's answer, so the next job asks again
Answer = dict[str, Any]  # a row of the table


@dataclass(frozen=True)
class Generation:
    run: str
    out: Path
    answers: int
    endings: dict[str, int] = field(default_factory=dict)  # how many answers ended for each reason


def generate(
    model: str | Path,
    prompts: str | Path | None,
    out: str | Path,
    config: GenerateConfig | None = None,
    results: str | Path = "results",
) -> Generation:
    """Answer the prompts into a JSON Lines file with `instruction` and `output`. Stored answers are not asked again."""
    config = config or GenerateConfig()
    out = Path(out).expanduser()
    results = Path(results).expanduser()
    if out.suffix.lower() != ".jsonl":
        raise TeacherCacheError(f"--out {out}: answers are written as JSON Lines. End the name in .jsonl.")
    task = read_task(config, config.encoding)
    asked = read_prompts(None if prompts is None else str(prompts), config, out, task)
    _check_replaceable(out, results)
    answers, folder = Answerer(str(model), config, results, task).answer(asked)
    _check_replaceable(out, results)  # again, since hours may have passed
    with folder.locked(), staged(out) as draft:
        with draft.open("wb") as file:
            file.writelines(map(_as_line, answers, asked.values()))
        (folder.path / _OUTPUTS / file_digest(draft)).touch()

    endings = Counter(answer["finish_reason"] or "unknown" for answer in answers)
    broken = {why: n for why, n in endings.items() if not is_whole(why) and why != "unknown"}
    if broken:
        reasons = ", ".join(f"{n:,} {why}" for why, n in broken.items())
        skipped = sum(broken.values())
        say(f"Training will skip {skipped:,} of {count(len(asked), 'answer')}. By finish reason: {reasons}.")
    blank = sum(not (x["output"] or x["reasoning"]) for x in answers if x["finish_reason"] in ("length", "loop"))
    if blank:
        say(f"Of those, {blank:,} are only white space. A base model may need a --chat-template.")
    if endings["length"] > blank:
        say("A higher --max-new-tokens asks again for just the answers that were cut, as far as the context allows.")
    return Generation(folder.name, out, len(asked), dict(endings))


class Answerer:
    """A model or a server that is ready to answer, and the answers that any job has had from it."""

    def __init__(self, model: str, config: GenerateConfig, results: Path, task: Task | None = None) -> None:
        if task and not config.given("temperature"):
            config = config.model_copy(update={"temperature": 0.0})
        self._model = model
        self._config = config
        self._results = results
        self._task = task or Task()
        self._backend = _backend(model, config, results, task)
        # All that decides an answer but its prompt and its length.
        self.settings = fingerprint([*self._backend.settings, *([task.fingerprint] if task else [])])

    def count_stored(self, asked: Mapping[int, Prompt]) -> int:
        """How many of these prompts would cost nothing."""
        wanted = set(_hashes(asked).values())
        stored = _stored_answers(self._results, self.settings, wanted, self._backend.max_new_tokens)
        return sum(not _is_missing(answer) for answer in stored.values())

    def answer(self, asked: Mapping[int, Prompt]) -> tuple[list[Answer], RunFolder]:
        """Each prompt's answer in order, and the folder of the job that has them. A labelled prompt keeps its label."""
        limit = self._backend.max_new_tokens
        hashes = _hashes(asked)
        inputs = {"the model or its server": self.settings}
        if self._config.name is None:  # so that jobs on other prompts have other folders, and can run beside this one
            inputs["the prompts"] = fingerprint(list(hashes.values()))
        job = Job(self._results, "generate", self._config.name, self._config, inputs)
        with job.folder.locked():
            job.claim(model=self._model)
            answers = _stored_answers(self._results, self.settings, set(hashes.values()), limit)
            answers |= {hashes[key]: self._as_row(x, Reply(x.label, "", "stop")) for key, x in asked.items() if x.label}
            missing = {key: prompt for key, prompt in asked.items() if _is_missing(answers.get(hashes[key]))}
            items = {key: item for item, key in enumerate(asked)}
            first_refusal = None
            with (
                closing(_AnswerLog(job.folder, self.settings)) as log,
                closing(self._backend.answer(missing)) as replies,
                progress("Generating", len(asked), "answers", len(asked) - len(missing)) as advance,
            ):
                last = time.monotonic()
                for key, reply in replies:
                    first_refusal = first_refusal or reply.refusal
                    answer = self._as_row(asked[key], reply) | {"model": self._model, "item": items[key]}
                    answer |= {"prompt_hash": hashes[key], "max_new_tokens": limit, "seconds": time.monotonic() - last}
                    last = time.monotonic()
                    if hashes[key] not in answers or not _is_missing(answer):  # a failure is recorded once
                        log.add(answer)
                    answers[hashes[key]] = answer
                    advance(1)
                if all(answer["finish_reason"] == REFUSED for answer in answers.values()):
                    raise TeacherCacheError(first_refusal)
                log.flush()
                (job.folder.path / _OUTPUTS).mkdir(exist_ok=True)
        if first_refusal:
            say(f"The first refusal: {first_refusal}")
        return [answers[each] for each in hashes.values()], job.folder

    def _as_row(self, prompt: Prompt, reply: Reply) -> Answer:
        output = self._task.tidy(reply.text.strip())
        whole = is_whole(reply.finish_reason)
        fault = None if self._task.is_valid(output) else "invalid" if output else "empty"
        return {
            "instruction": prompt.instruction,
            "prompt": prompt.as_json(),
            "output": output + prompt.ending if output and whole else output,  # or cut reasoning would look complete
            "reasoning": reply.reasoning.strip() or None,
            "finish_reason": fault if whole and fault else reply.finish_reason,
            "tokens": reply.tokens,
            "logprobs": json.dumps(reply.logprobs) if reply.logprobs else None,
        }


def _backend(model: str, config: GenerateConfig, results: Path, task: Task | None) -> "Endpoint | LocalModel":
    """Each imports only what it needs: torch, or OpenAI's client."""
    if config.endpoint is not None:
        from teachercache.generation.endpoint import Endpoint

        return Endpoint(model, config, task)
    if config.omit_field or config.add_field:
        raise TeacherCacheError("--omit-field and --add-field change the requests to an --endpoint. Leave them out.")
    from teachercache.generation.local import LocalModel

    return LocalModel(model, config, results, task)


def _hashes(asked: Mapping[int, Prompt]) -> dict[int, str]:
    return {key: fingerprint([key, x.as_json() or x.request, x.ending]) for key, x in asked.items()}


def _stored_answers(results: Path, settings: str, wanted: set[str], max_new_tokens: int | None) -> dict[str, Answer]:
    """By their prompt's hash, the answers of any job that this limit would not change."""
    found: dict[str, Answer] = {}
    for file in sorted(results.glob(f"runs/[!.]*/{_TABLE}/{settings}-*.parquet")):
        for answer in read_file(file).to_pylist():
            was_cut = answer["finish_reason"] in ("length", "loop")
            tokens = answer["tokens"] or answer["max_new_tokens"] or inf  # not every server counts them
            fits = not was_cut and tokens <= (max_new_tokens or inf)
            suits = fits or answer["max_new_tokens"] == max_new_tokens or _is_missing(answer)
            if suits and answer["prompt_hash"] in wanted and _is_missing(found.get(answer["prompt_hash"])):
                found[answer["prompt_hash"]] = answer
    return found


def _is_missing(answer: Answer | None) -> bool:
    return answer is None or answer["finish_reason"] in _FAILED


class _AnswerLog:
    """Adds files of answers to a job's folder, and rewrites the newest about once a second."""

    def __init__(self, folder: RunFolder, settings: str) -> None:
        self._folder = folder
        self._settings = settings
        self._answers: list[Answer] = []
        self._flushed = 0.0
        for draft in (folder.path / _TABLE).glob(".*.partial"):  # of a crash. No later write has its name
            draft.unlink()
        numbers = [file.stem.rpartition("-")[2] for file in folder.files(_TABLE)]
        self._number = max(map(int, filter(str.isdecimal, numbers)), default=-1) + 1

    def add(self, answer: Answer) -> None:
        self._answers.append(answer)
        due = not _is_missing(answer) and time.monotonic() - self._flushed >= FLUSH_SECONDS
        if due or len(self._answers) == SEGMENT:
            self.flush()

    def flush(self) -> None:
        if self._answers:
            self._folder.write(_TABLE, f"{self._settings}-{self._number:06d}", self._answers)
            self._flushed = time.monotonic()
        if len(self._answers) == SEGMENT:
            self._number += 1
            self._answers = []

    def close(self) -> None:
        """Keep the answers however the job ends. If it failed with none, its name is free for other options."""
        if not all(map(_is_missing, self._answers)):
            self.flush()
        if not (self._folder.files(_TABLE) or (self._folder.path / _OUTPUTS).exists()):
            for record in self._folder.files("jobs"):
                record.unlink()


def _as_line(answer: Answer, prompt: Prompt) -> bytes:
    """A line of the output file. An answer to a conversation also has that conversation, ready to be trained on."""
    line = {"instruction": answer["instruction"], "output": answer["output"], **prompt.columns}
    line |= {key: answer[key] for key in ("reasoning", "finish_reason") if answer[key]}
    if answer["prompt"]:
        line |= json.loads(answer["prompt"])
        turn = Message("assistant", answer["output"], answer["reasoning"] or "")
        line["messages"].append((with_calls_parsed(turn) if "tools" in line else turn).as_dict())
    return json.dumps(line, ensure_ascii=False, default=str).encode(errors="replace") + b"\n"


def _check_replaceable(out: Path, results: Path) -> None:
    """A file may be replaced if a job wrote it just so, since its answers then stay in the results."""
    folder = next(filter(Path.exists, out.absolute().parents))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise TeacherCacheError(f"Cannot write in {folder}. Choose another --out.")
    if out.is_file() and any(results.glob(f"runs/*/{_OUTPUTS}/{file_digest(out)}")):
        return
    if os.path.lexists(out):
        raise TeacherCacheError(
            f"{out} exists, and holds other text than a job in {results} wrote. Move it, or choose another --out."
        )
