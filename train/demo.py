"""A small end-to-end distillation, on the model-written text that ships with the package."""

import json
from importlib.resources import as_file, files
from pathlib import Path

from teachercache.cache.build import build_cache
from teachercache.cache.build_options import CacheConfig
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.evaluation import evaluate
from teachercache.model.finding import find_model
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.terminal import say
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.planning import RECIPE
from teachercache.train.distilling.showcase import showcase
from teachercache.train.run.training import train
from teachercache.train.shrinking.shrink_options import ShrinkConfig
from teachercache.train.shrinking.shrinker import shrink
from teachercache.train.train_options import TrainConfig

CACHE, CUT, STEPS = CacheConfig(attention=False), ShrinkConfig(size=0.66, calibration_tokens=4096), 22
PROMPTS = ["My sister found an old key, and", "The doctors who work at the hospital"]
COMPARISON = """
WITH grammar AS (
    SELECT run, step, round(100 * avg(correct::INT))::INT AS percent_pairs_right FROM pair_scores
    WHERE benchmark = 'demo-pairs' AND convention = 'minicons' GROUP BY ALL
), fit AS (
    SELECT run, step, min(perplexity) AS perplexity FROM perplexities WHERE ends_with(data, 'demo.dev') GROUP BY ALL
), likeness AS (
    SELECT run, step, value AS kl_to_teacher FROM metrics WHERE name = 'val_logit_kl'
)
SELECT run, kl_to_teacher, perplexity, percent_pairs_right
FROM grammar JOIN fit USING (run, step) LEFT JOIN likeness USING (run, step)
WHERE list_contains($1, run) ORDER BY list_position($1, run)
"""


def run_demo(results: Path) -> list[str]:
    """Train two students of one shape, without the teacher and with it, and score all three. Gives their names."""
    caches, teacher = {split: results / "demo" / split for split in ("train", "dev")}, CACHE.teacher
    alone, distilled = _run_names(results)
    with as_file(files("teachercache") / "data") as data:
        say("[1/4] Caching GPT-2 on 700 model-written sentences, and on 100 more that are held out")
        for split, out in caches.items():
            build_cache(data / f"demo.{split}", out, CACHE)
        say("\n[2/4] Cutting a student from it, and distilling that")
        student = shrink(teacher, data / "demo.train", results / "demo" / "cut", CUT, results).folder
        shared = {"from_cache": caches["train"], "validation": caches["dev"], "student": student}
        train(TrainConfig(name=distilled, steps=STEPS, validate_every=STEPS, **RECIPE, **shared), results)
        say("\n[3/4] Training a student of the same shape on the same text, with no teacher and for twice as long")
        fresh = {"kd": "none", "lr": 5e-4, "schedule": "linear", "warmup": 0.1, "dropout": 0, "max_grad_norm": 1}
        train(TrainConfig(name=alone, steps=2 * STEPS, validate_every=2 * STEPS, **fresh, **shared), results)
        say("\n[4/4] Scoring them on the held-out sentences and on 60 model-written minimal pairs")
        for model in (alone, distilled, teacher):
            evaluate(model, EvalConfig(pairs=data / "demo-pairs.tsv", perplexity=data / "demo.dev"), results)
    return [alone, distilled, teacher]


def continuations(model: str, results: Path) -> list[str]:
    """How a model goes on from each of the prompts, to the end of its sentence."""
    source = find_model(model, results)
    prompts = [[source.tokenizer.bos_token_id, *source.tokenizer.encode(prompt)] for prompt in PROMPTS]
    shown = showcase(model, source, results / "demo" / "dev", prompts, DistilConfig(), results)
    texts = (" ".join((prompt + text).split()) for prompt, text in zip(PROMPTS, shown.samples, strict=True))
    return ["".join(text.partition(".")[:2]) for text in texts]


def _run_names(results: Path) -> list[str]:
    """Earlier releases stored tiny students under the usual names, and those are kept."""
    record = RunFolder(results, "demo-none").record()
    suffix = "-cut" if record and json.loads(record["config"])["student"] == "tiny" else ""
    return [f"demo-none{suffix}", f"demo-logits{suffix}"]
