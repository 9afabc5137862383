"""A small end-to-end distillation, on the model-written text that ships with the package."""

from importlib.resources import as_file, files
from pathlib import Path

from teachercache.cache.build import build_cache
from teachercache.cache.build_options import CacheConfig
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.evaluation import evaluate
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.runtime.terminal import say
from teachercache.train.run.training import train
from teachercache.train.train_options import TrainConfig

CACHE, STEPS = CacheConfig(attention=False), 200
RUNS = {"demo-none": "none", "demo-logits": "logits"}
MODELS = [*RUNS, DEFAULT_TEACHER]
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


def run_demo(results: Path) -> None:
    """Cache GPT-2, train a tiny student without and with its logits, and score all three."""
    caches = {split: results / "demo" / split for split in ("train", "dev")}
    with as_file(files("teachercache") / "data") as data:
        say("Caching GPT-2 on 700 model-written sentences, and on 100 more that are held out.")
        for split, out in caches.items():
            build_cache(data / f"demo.{split}", out, CACHE)
        for name, kd in RUNS.items():
            options = {"student": "tiny", "steps": STEPS, "lr": 2e-3, "validate_every": 25, "kd": kd, "name": name}
            train(TrainConfig(from_cache=caches["train"], validation=caches["dev"], **options), results)
        say("Scoring the students and the teacher on those 100 sentences and on 60 model-written minimal pairs.")
        for model in MODELS:
            evaluate(model, EvalConfig(pairs=data / "demo-pairs.tsv", perplexity=data / "demo.dev"), results)
