"""The finished runs of a results folder and all that was measured of them, through SQL alone."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from teachercache.errors import TeacherCacheError
from teachercache.train.config import TrainConfig
from teachercache.views import sql

MODES = {"none": "no distillation", "logits": "logits", "attention": "attention", "both": "both"}
PERPLEXITY, BINS = "perplexity", 50
_OF_LOGITS = ("alpha_logits", "temperature", "tail", "kl_average")
_OF_ATTENTION = ("alpha_attention", "attention_scale", "layer_map", "head_map")
_UNUSED = {"none": _OF_LOGITS + _OF_ATTENTION, "logits": _OF_ATTENTION, "attention": _OF_LOGITS, "both": ()}
# These do not make a run another method.
_INCIDENTAL = {
    *("name", "kd", "sentences", "seed", "device", "checkpoint_every", "micro_batch_tokens", "graphs", "encoding"),
    *("local_copy", "local_copy_gb", "allow_pickle", "epochs", "eval_every", "eval_limit", "revision", "convention"),
    *("blimp", "zorro", "linzen", "pairs", "validate_every", "validation", "validation_sentences"),
}
# These often follow the size or the teacher, and count only where they differ between runs that are otherwise alike.
_FOLLOWING = ("steps", "from_cache", "corpus")

_CHOSEN = "WITH chosen AS (SELECT unnest($1::VARCHAR[]) AS run, unnest($2::BIGINT[]) AS step)"
_ACCURACIES = f"""{_CHOSEN},
scored AS (FROM pair_scores JOIN chosen USING (run, step)),
usual AS (FROM scored WHERE convention = (SELECT convention FROM scored GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1)),
shared AS (
    FROM usual JOIN (SELECT benchmark, count(DISTINCT run) AS everyone FROM usual GROUP BY benchmark) USING (benchmark)
    QUALIFY count(*) OVER (PARTITION BY benchmark, task, item, pair_hash) = everyone
)
SELECT run, benchmark, ['', 'phenomenon', 'task', 'all'][grouping(phenomenon, task) + 1] AS level,
       coalesce(task, phenomenon, benchmark) AS panel, avg(correct::INT) AS value,
       count(*) AS n, min(convention) AS convention
FROM shared GROUP BY run, benchmark, GROUPING SETS ((), (phenomenon), (task)) ORDER BY ALL
"""
_PERPLEXITIES = f"""{_CHOSEN},
scored AS (SELECT *, data_hash || window_size AS text FROM perplexities JOIN chosen USING (run, step))
SELECT run, perplexity AS value, texts_in_training / texts AS seen FROM scored
WHERE text = (SELECT text FROM scored GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1) ORDER BY run
"""
_ALIGNMENTS = f"""{_CHOSEN}
SELECT run, name, value FROM (
    FROM alignments JOIN chosen USING (run, step)
    JOIN (SELECT run, config->>'teacher' AS teacher FROM runs) USING (run, teacher)
    QUALIFY row_number() OVER (PARTITION BY run ORDER BY convention DESC) = 1
) UNPIVOT (value FOR name IN (attention_loss, averaged_attention_loss, logit_kl)) ORDER BY ALL
"""
_CURVES = f"""
SELECT run, name, max(metrics.step) AS step, avg(value) AS value FROM metrics JOIN runs USING (run)
WHERE list_contains($1, run) AND (name IN ('ce', 'val_ce') OR starts_with(name, 'accuracy_'))
GROUP BY run, name, if(name = 'ce', (metrics.step - 1) * {BINS} // steps, metrics.step) ORDER BY ALL
"""


@dataclass
class Run:
    name: str
    kd: str
    sentences: int
    seed: int
    step: int  # of its model
    options: dict[str, Any]  # those that bear on its loss
    method: str = ""  # its mode, and the options in which it differs from other runs
    usual: bool = True  # whether it has the weights α that most runs of its mode have


class Value(NamedTuple):
    run: str
    panel: str
    value: float


class Study:
    def __init__(self, results: str | Path, pattern: str) -> None:
        self._results = results
        rows = self._rows("SELECT * FROM runs WHERE run GLOB ? ORDER BY run", pattern)
        self.unfinished = [row["run"] for row in rows if row["status"] != "finished"]
        self.runs = {row["run"]: _run(row) for row in rows if row["status"] == "finished"}
        if not self.runs:
            raise TeacherCacheError(
                f"{results} has no finished run{'' if pattern == '*' else f' that matches {pattern!r}'}. "
                "Make some with `tc sweep` or `tc train`, or name another folder with --results."
            )
        _name_methods(list(self.runs.values()))
        named = sorted({run.options["teacher"] for run in self.runs.values()})
        query = "SELECT run, step FROM models WHERE (list_contains($1, model) OR list_contains($1, run)) ORDER BY run"
        self.teachers = {row["run"]: row["step"] for row in self._rows(query, named)}
        steps = {run.name: run.step for run in self.runs.values()} | self.teachers
        chosen = list(steps), list(steps.values())
        self._accuracies = self._rows(_ACCURACIES, *chosen)
        self.pairs = {
            row["benchmark"]: (row["n"], row["convention"]) for row in self._accuracies if row["level"] == "all"
        }
        self.overall = self.accuracies("all")
        perplexities = self._rows(_PERPLEXITIES, *chosen)
        self.overall += [Value(row["run"], PERPLEXITY, row["value"]) for row in perplexities]
        self.most_seen = max((row["seen"] or 0 for row in perplexities), default=0)  # of those texts, in training
        self.alignments = [Value(*row.values()) for row in self._rows(_ALIGNMENTS, *chosen)]
        self.curves = self._rows(_CURVES, list(self.runs))

    def accuracies(self, level: str, benchmark: str | None = None) -> list[Value]:
        """On the pairs that every model of a benchmark has scored, so that all of them compare."""
        rows = (row for row in self._accuracies if row["level"] == level and benchmark in (None, row["benchmark"]))
        return [Value(row["run"], row["panel"], row["value"]) for row in rows]

    def _rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        return sql(query, self._results, list(parameters)).to_pylist()


def _run(row: dict[str, Any]) -> Run:
    options = {name: field.default for name, field in TrainConfig.model_fields.items()} | json.loads(row["config"])
    ignored = {*_INCIDENTAL, *_UNUSED[row["kd"]]}
    options = {key: str(x) if isinstance(x, list) else x for key, x in options.items() if key not in ignored}
    return Run(row["run"], row["kd"], row["sentences"], row["seed"], row["best_step"] or row["step"], options)


def _name_methods(runs: Sequence[Run]) -> None:
    alphas = ("alpha_logits", "alpha_attention")
    defaults = [TrainConfig.model_fields[key].default for key in alphas]
    for kd in MODES:
        weights = {run.name: tuple(run.options.get(key) for key in alphas) for run in runs if run.kd == kd}
        counts = Counter(weights.values())
        usual = max(
            counts,
            key=lambda each: (counts[each], sum(a == b for a, b in zip(each, defaults, strict=True))),
            default=None,
        )
        for run in runs:
            run.usual &= weights.get(run.name, usual) == usual
    shown = _varying(runs, sorted({key for run in runs for key in run.options} - {*alphas, *_FOLLOWING}))
    for key in _FOLLOWING:
        alike = defaultdict(list)
        for run in runs:
            alike[(run.kd, run.sentences, *map(run.options.get, shown))].append(run)
        shown += [key] * any(_varying(group, [key]) for group in alike.values())
    caches = _cache_labels(runs)
    for run in runs:
        details = {key: f"{key}={Path(str(run.options[key])).name}" for key in shown if key in run.options}
        if "from_cache" in details and caches:
            details["from_cache"] = caches[run.options["from_cache"]]
        run.method = ", ".join([MODES[run.kd], *details.values()])


def _cache_labels(runs: Sequence[Run]) -> dict[str, str]:
    """A sweep names a cache by a hash, but its runs by their grid's values. Those serve if they tell caches apart."""
    labels = {
        run.options["from_cache"]: ", ".join(re.findall(r",((?:corpus=|cache\.)[^,]*)", run.name)) for run in runs
    }
    return labels if len(set(labels.values()) - {""}) == len(labels) else {}


def _varying(runs: Sequence[Run], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({run.options[key] for run in runs if key in run.options}) > 1]
