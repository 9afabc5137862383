from .eval_options import CompareConfig as CompareConfig
from .eval_options import EvalConfig as EvalConfig
from .evaluation import compare as compare
from .evaluation import evaluate as evaluate
from .pairs.published import fetch_benchmark as fetch_benchmark
