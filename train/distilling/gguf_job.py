"""Distilling into a quantised GGUF file. The caches, the trainer and its guard are those of any other job."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint
from teachercache.model.loading import GGUF_FILE
from teachercache.runtime.files import remove
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import say
from teachercache.storage.work import OutFolder
from teachercache.text.corpus import Corpus
from teachercache.text.text_layout import CHARACTERS
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.inputs import DistilInputs
from teachercache.train.distilling.stages import DistilResult, Training, open_job
from teachercache.train.distilling.text_job import planned
from teachercache.train.quantising.gguf_files import GgufFiles, as_text, free_models
from teachercache.train.quantising.gguf_student import TRAINED_FILE
from teachercache.train.quantising.measuring import GgufScores, measure, measure_teacher
from teachercache.train.quantising.own_text import write_own_text
from teachercache.train.students.student import LoadedModel

RECIPE = {"lr": 2e-5, "warmup_steps": 8, "weight_decay": 0, "save_dtype": "fp32"}
WRITING_SHARE = 0.3  # of the time, where the teacher writes the text


def distil_gguf(
    source: ModelSource,
    locations: Sequence[str],
    folder: OutFolder,
    config: DistilConfig,
    results: Path,
    started: float,
    earlier: DistilResult | None = None,
) -> DistilResult:
    """`earlier` is the job that made `source`, where the quantised student comes last."""
    written = [] if earlier else _own_text(source, locations, config, results)
    inputs = DistilInputs(source, None, None, [*locations, *written], config, results)
    job = open_job(folder, config, inputs.fingerprints, results)
    plan, deadline = planned(job, inputs, started)

    say("\n[1/4] Running the teacher")
    test, validation, caches, texts = inputs.make_caches(plan.spans)
    layout = texts[0].layout
    rows = inputs.last_rows(plan.cut_tokens)  # rounding fits them so closely that training on them would teach little
    made_from = inputs.teacher.fingerprint
    del inputs
    free_models()
    work = job.folder.path / "gguf"
    logits = work / "logits"
    text = as_text([test.read(i, i + 1, ())[0] for i in range(len(test))], layout, work / "test.txt", special=False)

    if not folder.record():
        say(f"\n[2/4] Quantising to {config.gguf}")
        files = GgufFiles(source, layout, work)
        if not files.rounded.exists():
            files.quantise(str(config.gguf), rows, config.device)
        free_models()
        scores = {
            "teacher": measure_teacher(files.whole, text, logits),
            "llama-quantize": measure(files.theirs, text, logits),
        }
        measuring = time.monotonic()
        scores["untrained start"] = measure(files.rounded, text, logits)
        measuring = time.monotonic() - measuring
        say(f"llama-quantize's KL is {scores['llama-quantize'].kl:.4f}; ours {scores['untrained start'].kl:.4f}.")

        say("\n[3/4] Training the scales")
        recipe = plan.recipe | RECIPE | {"gradient_checkpointing": files.checkpointed}
        student = source.name, LoadedModel(files.model_of(files.rounded), made_from)
        trained = Training(job, recipe, student, caches, validation, plan.trained_tokens).run(
            deadline and deadline - 1.5 * measuring, results
        )
        del student
        free_models()

        say("\n[4/4] Scoring the file in llama.cpp")
        scores["student"] = measure(trained.model / GGUF_FILE, text, logits)
        failure = None
        if not scores["student"].kl < scores["llama-quantize"].kl:
            failure = (
                f"Training did not beat llama-quantize, so {GGUF_FILE} is its file. Give more --minutes, or choose a "
                "type of fewer bits, which leaves more to gain."
            )
        notes = ["It was also trained on text that its teacher wrote."] if written else []
        card = model_card(
            source, None, locations, config, trained, score_rows(*scores.values()), failure, notes, list(scores)
        )
        if earlier:
            first = (earlier.model / "README.md").read_text("utf-8")
            card = f"{first}\n## Quantised\n\n{failure or ''}\n\n{card[card.index('Scores are') :]}"
        record = {"run": trained.run, "failure": failure, "scores": {name: asdict(x) for name, x in scores.items()}}
        with folder.publishing(record) as draft:
            shutil.copytree(trained.model, draft, ignore=shutil.ignore_patterns(TRAINED_FILE), dirs_exist_ok=True)
            if failure:
                shutil.copyfile(files.theirs, draft / GGUF_FILE)
            (draft / "README.md").write_text(card, encoding="utf-8")
        remove(files.whole)
        remove(logits)

    published = folder.record() or {}
    scores = {name: GgufScores(**values) for name, values in published["scores"].items()}
    if earlier:
        return replace(earlier, model=folder.path, files=scores, failure=earlier.failure or published["failure"])
    models = scores["teacher"], scores["untrained start"], scores["student"]
    return DistilResult(
        job.folder.name, folder.path, Path(test.location), *models, [], published["failure"], files=scores
    )


def _own_text(source: ModelSource, locations: Sequence[str], config: DistilConfig, results: Path) -> list[str]:
    """The file of what the teacher wrote, unless the corpus is enough. The first call decides, and stores the file."""
    corpus = Corpus(locations, config) if locations else None
    hashes = [each.hash for each in corpus.sources] if corpus else []
    identity = fingerprint([config_fingerprint(source.name, source.revision), source.name, hashes, config.minutes])
    file = results / "caches" / f"written-{identity[:8]}.jsonl"
    if not file.exists():
        have = corpus.rows()["characters"].sum() / CHARACTERS if corpus else 0
        write_own_text(source, config, 60 * WRITING_SHARE * config.minutes, have, file)
    return [str(file)] if file.stat().st_size else []
