"""The main job in miniature, on the model-written text that ships with the package."""

from importlib.resources import as_file, files
from pathlib import Path

from teachercache.build import build_cache
from teachercache.config import CacheConfig
from teachercache.terminal import say
from teachercache.train.config import TrainConfig
from teachercache.train.loop import train

CACHE, STEPS = CacheConfig(attention=False), 200
RUNS = {"demo-none": "none", "demo-logits": "logits"}
COMPARISON = """
SELECT run, kd,
       max(value) FILTER (name = 'val_logit_kl') AS kl_to_teacher,
       max(exp(value)) FILTER (name = 'val_ce') AS perplexity,
       round(any_value(tokens_per_second)) AS "tokens/s"
FROM runs JOIN metrics USING (run)
WHERE list_contains(?, run) AND metrics.step = best_step
GROUP BY ALL ORDER BY kl_to_teacher DESC
"""


def run_demo(results: Path) -> None:
    """Cache GPT-2, then train a tiny student without and with its logits."""
    caches = {split: results / "demo" / split for split in ("train", "dev")}
    say("Caching GPT-2 on 700 model-written sentences, and on 100 more that are held out.")
    for split, out in caches.items():
        with as_file(files("teachercache") / "data" / f"demo.{split}") as text:
            build_cache(text, out, CACHE)
    for name, kd in RUNS.items():
        options = {"student": "tiny", "steps": STEPS, "lr": 2e-3, "validate_every": 25, "kd": kd, "name": name}
        train(TrainConfig(from_cache=caches["train"], validation=caches["dev"], **options), results)
