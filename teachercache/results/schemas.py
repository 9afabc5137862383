"""The tables of a results folder. docs/results.md gives the meaning of each column."""

import pyarrow as pa

_TIME = pa.timestamp("ms")  # UTC
_SCORED = {"run": pa.string(), "step": pa.int64()}
_JUDGED = {"run": pa.string(), "method": pa.string(), "student": pa.string()}
_WORDS = pa.list_(pa.string())
SCHEMAS = {
    "runs": pa.schema(
        {
            "run": pa.string(),
            "kd": pa.string(),
            "sentences": pa.int64(),
            "seed": pa.int64(),
            "status": pa.string(),
            "step": pa.int64(),
            "steps": pa.int64(),
            "best_step": pa.int64(),
            "parameters": pa.int64(),
            "tokens": pa.int64(),
            "seconds": pa.float64(),
            "tokens_per_second": pa.float64(),
            "started": _TIME,
            "updated": _TIME,
            "config": pa.json_(),
            "fingerprints": pa.json_(),
            "versions": pa.json_(),
            "hardware": pa.json_(),
        }
    ),
    "metrics": pa.schema({"run": pa.string(), "step": pa.int64(), "name": pa.string(), "value": pa.float64()}),
    "models": pa.schema(
        _SCORED | {"model": pa.string(), "revision": pa.string(), "precision": pa.string(), "fingerprint": pa.string()}
    ),
    "pair_scores": pa.schema(
        _SCORED
        | {
            "convention": pa.string(),
            "benchmark": pa.string(),
            "phenomenon": pa.string(),
            "task": pa.string(),
            "item": pa.int64(),
            "good_logprob": pa.float64(),
            "bad_logprob": pa.float64(),
            "correct": pa.bool_(),
            "pair_hash": pa.uint64(),
            "benchmark_pairs": pa.int64(),
        }
    ),
    "perplexities": pa.schema(
        _SCORED
        | {
            "data": pa.string(),
            "data_hash": pa.string(),
            "perplexity": pa.float64(),
            "bits_per_byte": pa.float64(),
            "texts": pa.int64(),
            "texts_in_training": pa.int64(),
            "tokens": pa.int64(),
            "bytes": pa.int64(),
            "window_size": pa.int64(),
        }
    ),
    "alignments": pa.schema(
        _SCORED
        | {
            "convention": pa.string(),
            "teacher": pa.string(),
            "sentences": pa.int64(),
            "logit_kl": pa.float64(),
            "attention_loss": pa.float64(),
            "averaged_attention_loss": pa.float64(),
        }
    ),
    "jobs": pa.schema({"run": pa.string(), "command": pa.string(), "inputs": pa.json_(), "config": pa.json_()}),
    "generations": pa.schema(
        {
            "run": pa.string(),
            "model": pa.string(),
            "item": pa.int64(),
            "instruction": pa.string(),
            "output": pa.string(),
        }
    ),
    "texts": pa.schema(
        {
            "run": pa.string(),
            "role": pa.string(),
            "model": pa.string(),
            "item": pa.int64(),
            "instruction": pa.string(),
            "output": pa.string(),
            "text_hash": pa.string(),
        }
    ),
    "tags": pa.schema(
        {
            "tagger": pa.string(),
            "text_hash": pa.string(),
            "words": _WORDS,
            "tags": _WORDS,
            "starts": pa.list_(pa.int32()),
        }
    ),
    "template_counts": pa.schema(
        {
            "run": pa.string(),
            "role": pa.string(),
            "model": pa.string(),
            "template": pa.string(),
            "occurrences": pa.int64(),
            "answers": pa.int64(),
            "share": pa.float64(),
        }
    ),
    "predictions": pa.schema(
        _JUDGED | {"item": pa.int64(), "candidate": pa.string(), "score": pa.float64(), "vote": pa.float64()}
    ),
    "evidence": pa.schema(
        _JUDGED
        | {"test": pa.string(), "candidate": pa.string()}
        | {"lead": pa.float64(), "low": pa.float64(), "high": pa.float64()}
    ),
    "verdicts": pa.schema(
        _JUDGED
        | {
            "outcome": pa.string(),
            "verdict": pa.string(),
            "shortlist": _WORDS,
            "margin": pa.float64(),
            "summary": pa.string(),
            "true_teacher": pa.string(),
        }
    ),
}
