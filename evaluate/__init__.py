"""Measures of a model: its grammar, its perplexity, and how well it matches its teacher."""

from typing import TYPE_CHECKING

from teachercache.lazy import exporter

if TYPE_CHECKING:
    from teachercache.evaluate.config import CompareConfig as CompareConfig
    from teachercache.evaluate.config import EvalConfig as EvalConfig
    from teachercache.evaluate.evaluation import compare as compare
    from teachercache.evaluate.evaluation import evaluate as evaluate
    from teachercache.evaluate.published import fetch_benchmark as fetch_benchmark

_HOMES = {
    "CompareConfig": "config",
    "EvalConfig": "config",
    "compare": "evaluation",
    "evaluate": "evaluation",
    "fetch_benchmark": "published",
}
__all__ = list(_HOMES)
__getattr__ = exporter(__name__, _HOMES)
