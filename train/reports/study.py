"""Load the finished runs of a results folder and all their metrics, using only SQL."""

import json
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from teachercache.errors import TeacherCacheError
from teachercache.options import Role
from teachercache.results.run_folder import published_step
from teachercache.results.views import sql
from teachercache.storage.migrations import migrate_row
from teachercache.train.train_options import ResolvedConfig, TrainConfig

MODES = {"none": "no distillation", "logits": "logits", "attention": "attention", "both": "both"}
PERPLEXITY = "perplexity"
BINS = 50  # of the steps, over which the training loss is averaged
_UNUSED = {"none": Role.LOGITS | Role.ATTENTION, "logits": Role.ATTENTION, "attention": Role.LOGITS, "both": Role.NONE}
_INCIDENTAL = Role.RUNTIME | Role.READING | Role.MONITORING  # these do not make a run another method
# These often follow the size or the teacher, and count only where they differ between runs that are otherwise alike.
_FOLLOWING = ("steps", "tail", "from_cache", "corpus")

# A copy of a run's folder is not another seed. The one that still has its first name, or else the shortest, counts.
_RUNS = """
SELECT * FROM runs WHERE run GLOB ?
QUALIFY row_number() OVER (
    PARTITION BY coalesce(config->>'name', run), started, config, fingerprints
    ORDER BY status = 'finished' DESC, run = (config->>'name') DESC, length(run), run
) = 1 ORDER BY run
"""
_TEACHERS = """
SELECT run, step FROM models WHERE list_contains($1, model) OR list_contains($1, run)
QUALIFY row_number() OVER (PARTITION BY model, revision, precision, fingerprint ORDER BY length(run), run) = 1
ORDER BY run
"""
_CHOSEN = "WITH chosen AS (SELECT unnest($1::VARCHAR[]) AS run, unnest($2::BIGINT[]) AS step)"
_SHARED = f"""{_CHOSEN},
scored AS (FROM pair_scores JOIN chosen USING (run, step)),
usual AS (FROM scored WHERE convention = (SELECT convention FROM scored GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1)),
shared AS (
    FROM usual JOIN (SELECT benchmark, count(DISTINCT run) AS everyone FROM usual GROUP BY benchmark) USING (benchmark)
    QUALIFY count(*) OVER (PARTITION BY benchmark, task, item, pair_hash) = everyone
)"""
_ANSWERS = f"""{_SHARED}
SELECT run, list(correct ORDER BY task, item) AS correct FROM shared WHERE benchmark = $3 GROUP BY run ORDER BY run
"""
_ACCURACIES = f"""{_SHARED}
SELECT run, benchmark, ['', 'phenomenon', 'task', 'all'][grouping(phenomenon, task) + 1] AS level,
       coalesce(task, phenomenon, benchmark) AS panel, avg(correct::INT) AS value,
       count(*) AS n, min(convention) AS convention
FROM shared GROUP BY run, benchmark, GROUPING SETS ((), (phenomenon), (task)) ORDER BY ALL
"""
_PERPLEXITIES = f"""{_CHOSEN},
scored AS (SELECT *, data_hash || window_size AS text FROM perplexities JOIN chosen USING (run, step))
SELECT run, perplexity AS value, coalesce(texts_in_training, 0) / texts AS seen FROM scored
WHERE text = (SELECT text FROM scored GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1)
QUALIFY row_number() OVER (PARTITION BY run ORDER BY tokens) = 1 AND perplexity NOT NULL ORDER BY run
"""
_ALIGNMENTS = f"""{_CHOSEN},
aligned AS (
    FROM alignments JOIN chosen USING (run, step)
    JOIN (SELECT run, config->>'teacher' AS teacher FROM runs) USING (run, teacher)
)
SELECT run, name, value FROM (
    FROM aligned WHERE sentences = (SELECT sentences FROM aligned GROUP BY 1 ORDER BY count(*) DESC, 1 DESC LIMIT 1)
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
    step: int  # of its model
    options: dict[str, Any]  # those that bear on its loss
    cache: dict[str, Any]  # the settings of its cache, where they are known
    method: str = ""  # its mode, and the options in which it differs from other runs
    usual: bool = True  # whether it has the weights α that most runs of its mode have


class Value(NamedTuple):
    run: str
    panel: str
    value: float


class StudyResults:
    def __init__(self, results: str | Path, pattern: str) -> None:
        self._results = results
        rows = self._rows(_RUNS, pattern)
        self.unfinished = [row["run"] for row in rows if row["status"] != "finished"]
        self.runs = {row["run"]: _run(row) for row in rows if row["status"] == "finished"}
        if not self.runs:
            raise TeacherCacheError(
                f"{results} has no finished run{'' if pattern == '*' else f' that matches {pattern!r}'}. "
                "Make some with `tc sweep` or `tc train`, or name another folder with --results."
            )
        _name_methods(list(self.runs.values()))
        named = sorted({run.options["teacher"] for run in self.runs.values()})
        self.teachers = {row["run"]: row["step"] for row in self._rows(_TEACHERS, named)}
        steps = {run.name: run.step for run in self.runs.values()} | self.teachers
        self._chosen = chosen = (list(steps), list(steps.values()))
        self._accuracies = self._rows(_ACCURACIES, *chosen)
        self.pairs = {x["benchmark"]: (x["n"], x["convention"]) for x in self._accuracies if x["level"] == "all"}
        self.overall = self.accuracies("all")
        perplexities = self._rows(_PERPLEXITIES, *chosen)
        self.overall += [Value(row["run"], PERPLEXITY, row["value"]) for row in perplexities]
        self.seen = {row["seen"] for row in perplexities}  # shares of the held-out texts that were in training
        self.alignments = [Value(*row.values()) for row in self._rows(_ALIGNMENTS, *chosen)]
        self.curves = self._rows(_CURVES, list(self.runs))

    def accuracies(self, level: str, benchmark: str | None = None) -> list[Value]:
        """Return accuracies on the pairs that every model has scored, so that they are comparable."""
        rows = (row for row in self._accuracies if row["level"] == level and benchmark in (None, row["benchmark"]))
        return [Value(row["run"], row["panel"], row["value"]) for row in rows]

    def of_runs(self, values: Iterable[Value]) -> list[tuple[Run, Value]]:
        """The values that are not a teacher's, each with its run."""
        return [(self.runs[each.run], each) for each in values if each.run in self.runs]

    def answers(self, benchmark: str) -> dict[str, np.ndarray]:
        """Whether each model is right on each of those pairs."""
        table = sql(_ANSWERS, self._results, [*self._chosen, benchmark])
        return {run.as_py(): np.array(row.values) for run, row in zip(*table.columns, strict=True)}

    def _rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        return sql(query, self._results, list(parameters)).to_pylist()


def _run(row: dict[str, Any]) -> Run:
    defaults = {name: field.default for name, field in TrainConfig.model_fields.items()}
    config = defaults | json.loads(migrate_row("runs", row)["config"])
    ignored = {"kd", "sentences", "seed", *ResolvedConfig.names(_INCIDENTAL | _UNUSED[row["kd"]])}
    options = {key: str(x) if isinstance(x, list) else x for key, x in config.items() if key not in ignored}
    return Run(row["run"], row["kd"], row["sentences"], published_step(row), options, config.get("cache") or {})


def _name_methods(runs: Sequence[Run]) -> None:
    """Fill in each run's `usual` and `method`."""
    alphas = ("alpha_logits", "alpha_attention")
    defaults = [TrainConfig.model_fields[key].default for key in alphas]
    for kd in MODES:
        weights = {run.name: tuple(run.options.get(key) for key in alphas) for run in runs if run.kd == kd}
        counts = Counter(weights.values())
        usual = max(counts, key=lambda each: (counts[each], sum(map(operator.eq, each, defaults))), default=None)
        for run in runs:
            run.usual &= weights.get(run.name, usual) == usual
    shown = _varying(runs, sorted({key for run in runs for key in run.options} - {*alphas, *_FOLLOWING}))
    for key in _FOLLOWING:
        alike = defaultdict(list)
        for run in runs:
            alike[(run.kd, run.sentences, *map(run.options.get, shown))].append(run)
        if any(_varying(group, [key]) for group in alike.values()):
            shown.append(key)
    caches = _cache_labels(runs)
    for run in runs:
        details = {key: f"{key}={Path(str(run.options[key])).name}" for key in shown if key in run.options}
        if "from_cache" in details and caches:
            details["from_cache"] = caches[run.options["from_cache"]]
        run.method = ", ".join([MODES[run.kd], *details.values()])


def _cache_labels(runs: Sequence[Run]) -> dict[str, str]:
    """Label each cache by the settings in which the caches differ, if those tell them all apart."""
    caches = {run.options["from_cache"]: run.cache for run in runs}
    keys = sorted({key for settings in caches.values() for key in settings})
    differing = [key for key in keys if len({str(settings.get(key)) for settings in caches.values()}) > 1]
    labels = {name: ", ".join(f"{key}={settings.get(key)}" for key in differing) for name, settings in caches.items()}
    return labels if all(caches.values()) and len(set(labels.values()) - {""}) == len(labels) else {}


def _varying(runs: Sequence[Run], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({run.options[key] for run in runs if key in run.options}) > 1]
