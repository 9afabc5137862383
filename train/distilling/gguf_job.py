"""Distilling into a quantised GGUF file. The caches, the trainer and its guard are those of any other job."""

import gc
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from transformers import PreTrainedModel

from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence
from teachercache.model.cpu.allocator import release_freed_blocks
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint
from teachercache.model.loading import GGUF_FILE
from teachercache.runtime.devices import choose_device, token_budget
from teachercache.runtime.files import remove, staged, write_whole
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import say
from teachercache.storage.work import OutFolder
from teachercache.text.corpus import Corpus
from teachercache.text.text_layout import CHARACTERS, TextLayout
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.inputs import DistilInputs
from teachercache.train.distilling.stages import DistilResult, Training, open_job
from teachercache.train.distilling.text_job import planned
from teachercache.train.exporting.exporter import Reference, convert
from teachercache.train.exporting.llama_cpp import run_program
from teachercache.train.quantising.gguf_student import TRAINED_FILE, GgufStudent, find_counterparts
from teachercache.train.quantising.measuring import CONTEXT, GgufScores, measure, measure_teacher, text_options
from teachercache.train.quantising.own_text import write_own_text
from teachercache.train.quantising.rounding import round_again, sensitivities
from teachercache.train.students.student import LoadedModel

RECIPE = {"lr": 4e-5, "warmup_steps": 8, "weight_decay": 0, "save_dtype": "fp32"}
WRITING_SHARE = 0.3  # of the time, where the teacher writes the text
CHECKPOINTED = 2 * 10**9  # bytes of an unquantised file, past which a pass's activations are worth computing twice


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
    made_from = inputs.teacher.fingerprint
    del inputs
    _free_models()
    rows = texts[0].read(0, int(texts[0].lengths.cumsum().searchsorted(plan.cut_tokens)) + 1)
    work = job.folder.path / "gguf"
    whole, theirs, rounded, logits = (work / name for name in ("whole.gguf", "theirs.gguf", "rounded.gguf", "logits"))
    text = _as_text([test.read(i, i + 1, ())[0] for i in range(len(test))], layout, work / "test.txt", special=False)

    if not folder.record():
        say(f"\n[2/4] Quantising to {config.gguf}")
        remove(whole)
        convert(source.load(), layout, whole)
        counterparts = find_counterparts(source.load(), whole)
        checkpointed = whole.stat().st_size > CHECKPOINTED

        def model_of(file: Path) -> PreTrainedModel:
            return GgufStudent(source.load(), file, counterparts).model

        if not rounded.exists():
            reference = Reference(source, layout, config.device)
            _free_models()
            reference.compare(whole, "the unquantised file")
            _quantise(whole, str(config.gguf), _as_text(rows, layout, work / "calibration.txt", special=True), theirs)
            device = choose_device(config.device)
            batches = list(collate(rows).to(device).split(token_budget(device)))
            weights = sensitivities(model_of(theirs), batches, checkpointed)
            _free_models()
            with staged(rounded) as draft:
                shutil.copyfile(theirs, draft)
                round_again(source.load(), draft, counterparts, batches, weights)
        _free_models()
        scores = {"teacher": measure_teacher(whole, text, logits), "llama-quantize": measure(theirs, text, logits)}
        measuring = time.monotonic()
        scores["untrained start"] = measure(rounded, text, logits)
        measuring = time.monotonic() - measuring
        say(f"llama-quantize's KL is {scores['llama-quantize'].kl:.4f}; ours {scores['untrained start'].kl:.4f}.")

        say("\n[3/4] Training the scales")
        recipe = plan.recipe | RECIPE | {"gradient_checkpointing": checkpointed}
        student = source.name, LoadedModel(model_of(rounded), made_from)
        trained = Training(job, recipe, student, caches, validation, plan.trained_tokens).run(
            deadline and deadline - 1.5 * measuring, results
        )
        del student
        _free_models()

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
                shutil.copyfile(theirs, draft / GGUF_FILE)
            (draft / "README.md").write_text(card, encoding="utf-8")
        remove(whole)
        remove(logits)

    published = folder.record() or {}
    files = {name: GgufScores(**values) for name, values in published["scores"].items()}
    if earlier:
        return replace(earlier, model=folder.path, files=files, failure=earlier.failure or published["failure"])
    models = files["teacher"], files["untrained start"], files["student"]
    return DistilResult(
        job.folder.name, folder.path, Path(test.location), *models, [], published["failure"], files=files
    )


def _free_models() -> None:
    """Make room for the next stage's model, which may be llama.cpp's. Hooks tie each of ours into a cycle."""
    gc.collect()
    release_freed_blocks()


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


def _as_text(rows: Sequence[TokenSequence], layout: TextLayout, file: Path, special: bool) -> Path:
    """Write rows for llama.cpp's programs. A short text is repeated, since they need a few whole contexts."""
    decoded = layout.tokenizer.batch_decode([row.arrays["input_ids"].tolist() for row in rows], not special)
    repeats = -(-8 * CONTEXT // sum(row.length for row in rows))
    write_whole(file, "\n".join(decoded * repeats).encode())
    return file


def _quantise(whole: Path, kind: str, text: Path, out: Path) -> None:
    """Make llama.cpp's best file of a type: with an importance matrix from the text."""
    importance = "importance.gguf"  # names alone, since llama.cpp stores them in the model, which will be shared
    options = [
        *text_options(Path(text.name)),
        "--parse-special",
        "--no-ppl",
        "--output-frequency",
        10**6,
        "-o",
        importance,
    ]
    run_program("weigh the inputs", "llama-imatrix", "-m", whole.name, *options, folder=out.parent)
    with staged(out) as draft:
        run_program(
            f"quantise to {kind}",
            "llama-quantize",
            "--imatrix",
            importance,
            whole.name,
            draft.name,
            kind,
            folder=out.parent,
        )
