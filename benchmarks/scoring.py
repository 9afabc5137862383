"""Pairs a second against minicons, and peak memory at ten times the pairs, with GPT-2 small in fp32 on a CPU.

A timing covers tokenising and scoring, after a warm-up. It leaves out loading the model.
"""

import argparse
import tempfile
import time

from clock import peak_bytes
from processes import apart

from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.pairs.benchmarks import Pair, find_benchmarks
from teachercache.model.cpu.allocator import tune_torch
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.runtime.terminal import print_table, say

WARM_UP = 16  # pairs


def minicons(pairs: list[Pair], batch_size: int, by_length: bool) -> tuple[float, list[float]]:
    from minicons.scorer import IncrementalLMScorer

    scorer = IncrementalLMScorer(DEFAULT_TEACHER, "cpu")
    sentences = [sentence for pair in pairs for sentence in (pair.good, pair.bad)]

    def score(texts: list[str]) -> dict[str, float]:
        if by_length:
            texts = sorted(texts, key=lambda text: len(scorer.tokenizer.encode(text)))
        sums = {}
        for start in range(0, len(texts), batch_size):
            batch = texts[start : start + batch_size]
            scores = scorer.sequence_score(batch, reduction=lambda row: row.sum().item(), bos_token=True)
            sums.update(zip(batch, scores, strict=True))
        return sums

    score(sentences[: 2 * WARM_UP])
    started = time.perf_counter()
    sums = score(sentences)
    return time.perf_counter() - started, [sums[sentence] for sentence in sentences]


def ours(pairs: list[Pair], onednn: bool) -> tuple[float, list[float]]:
    import torch

    from teachercache.evaluate.pairs.pair_scores import score_pairs
    from teachercache.evaluate.subject import Subject

    torch.backends.mkldnn.enabled = onednn
    with tempfile.TemporaryDirectory() as results:
        scorer = Subject(DEFAULT_TEACHER, EvalConfig(device="cpu"), results).scorer
    score_pairs(scorer, pairs[:WARM_UP], "blimp", "minicons")
    started = time.perf_counter()
    rows = score_pairs(scorer, pairs, "blimp", "minicons")
    return time.perf_counter() - started, [row[side] for row in rows for side in ("good_logprob", "bad_logprob")]


def whole_command(blimp: str, limit: int) -> tuple[int, float]:
    """The pairs that `tc eval` scores, and its peak memory in GB."""
    from teachercache.evaluate import evaluate

    with tempfile.TemporaryDirectory() as results:
        scores = evaluate(DEFAULT_TEACHER, EvalConfig(blimp=blimp, limit=limit, device="cpu"), results).scores
    return scores[-1].n, peak_bytes() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blimp", help="the folder of BLiMP's files")
    parser.add_argument("--limit", type=int, default=10, help="pairs of each task")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64, 128], help="for minicons")
    options = parser.parse_args()
    tune_torch()  # for every side
    [blimp] = find_benchmarks(EvalConfig(blimp=options.blimp), "utf-8")
    pairs = blimp.sample(options.limit)
    sides = {
        f"minicons, batch {size}{', sorted by length' if by_length else ''}": (minicons, pairs, size, by_length)
        for by_length in (False, True)
        for size in options.batch_sizes
    } | {"teachercache, oneDNN off": (ours, pairs, False), "teachercache": (ours, pairs, True)}
    measured = {}
    for name, call in sides.items():
        say(f"Timing {name}.")
        measured[name] = apart(*call)
    our_seconds, our_sums = measured["teachercache"]
    rows = [
        (
            name,
            len(pairs) / seconds,
            seconds / our_seconds,
            max(abs(a - b) for a, b in zip(sums, our_sums, strict=True)),
        )
        for name, (seconds, sums) in measured.items()
    ]
    print_table(["side", "pairs a second", "times our time", "largest gap in log-probability"], rows)
    print_table(["pairs", "peak GB"], [apart(whole_command, options.blimp, options.limit * n) for n in (1, 10)])


if __name__ == "__main__":
    main()
