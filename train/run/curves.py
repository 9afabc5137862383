"""Scores a fixed subset of pairs while a run trains."""

from collections import Counter
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from teachercache.evaluate.pairs.benchmarks import SUPPLEMENT, find_benchmarks
from teachercache.evaluate.pairs.conventions import encode_pairs
from teachercache.evaluate.pairs.pair_scores import score_pairs, store_scores, whole_size
from teachercache.evaluate.scorer import Scorer
from teachercache.model.packed import PackedModel
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.launch import on_main_rank
from teachercache.train.train_options import TrainConfig


class Curves:
    """Learning curves. They are scored in fp32 as in `tc eval`, and without a random draw that would change the run."""

    def __init__(self, config: TrainConfig, student: PackedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config, self._student, self._tokenizer = config, student, tokenizer
        benchmarks = find_benchmarks(config, config.encoding)
        self._pairs = {each.name: list(each.first(config.eval_limit)) for each in benchmarks}
        self._sizes = {each.name: whole_size(each.name, Counter(p.task for p in each.read())) for each in benchmarks}
        for name, pairs in self._pairs.items():
            encode_pairs(Scorer(student, tokenizer), pairs, name, config.convention)  # refuses what is too long
        content = {name: [(pair.task, pair.hash) for pair in pairs] for name, pairs in self._pairs.items()}
        if extra := content.pop(SUPPLEMENT, None):  # stored fingerprints list it with BLiMP, by file name
            content["blimp"] = sorted(content.get("blimp", []) + extra, key=lambda entry: f"{entry[0]}.")
        self.fingerprint = fingerprint(content) if content else None

    def score(self, folder: RunFolder, step: int) -> dict[str, float]:
        """Store each pair's scores, and give each benchmark's accuracy as a metric."""
        scorer = Scorer(self._student, self._tokenizer, budget=self._config.micro_batch_tokens)
        metrics = {}
        for name, pairs in self._pairs.items():
            rows = score_pairs(scorer, pairs, name, self._config.convention)
            on_main_rank(store_scores)(folder, step, 0, rows, self._sizes[name])
            metrics[f"accuracy_{name}"] = fmean(row["correct"] for row in rows)
        return metrics
