"""Scores a fixed sample of pairs while a run trains."""

from statistics import fmean

from transformers import PreTrainedTokenizerBase

from teachercache.evaluate.pairs.benchmarks import find_benchmarks
from teachercache.evaluate.pairs.pair_scores import encode_pairs, score_pairs, store_scores
from teachercache.evaluate.scorer import Scorer
from teachercache.model.packed import PackedModel
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.launch import on_main_rank
from teachercache.train.train_options import TrainConfig


class Curves:
    """Learning curves. They are scored in fp32 as in `tc eval`, and without a random draw that would change the run."""

    def __init__(self, config: TrainConfig, student: PackedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config = config
        self._student = student
        self._tokenizer = tokenizer
        self._samples = []
        openings = {}  # a run knows a benchmark again by the first pairs of each task
        for benchmark in find_benchmarks(config, config.encoding):
            pairs = benchmark.sample(config.eval_limit)
            encode_pairs(Scorer(student, tokenizer), pairs, benchmark.name, config.convention)  # refuses a long one
            self._samples.append((benchmark.name, pairs, benchmark.size))
            in_order = (sorted(each, key=lambda pair: pair.item) for each in benchmark.tasks.values())
            first = {pair for each in in_order for pair in each[: config.eval_limit]}
            openings[benchmark.name] = [(pair.task, pair.hash) for pair in benchmark.read() if pair in first]
        self.fingerprint = fingerprint(openings) if openings else None

    def score(self, folder: RunFolder, step: int) -> dict[str, float]:
        """Store each pair's scores, and give each benchmark's accuracy as a metric."""
        scorer = Scorer(self._student, self._tokenizer, budget=self._config.micro_batch_tokens)
        metrics = {}
        for name, pairs, size in self._samples:
            rows = score_pairs(scorer, pairs, name, self._config.convention)
            on_main_rank(store_scores)(folder, step, 0, rows, size)
            metrics[f"accuracy_{name}"] = fmean(row["correct"] for row in rows)
        return metrics
