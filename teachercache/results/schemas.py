"""The tables of a results folder. docs/results.md gives the meaning of each column."""

import pyarrow as pa

_TYPES = {"": pa.string(), "int": pa.int64(), "hash": pa.uint64(), "float": pa.float64(), "bool": pa.bool_()}
_TYPES |= {"utc": pa.timestamp("ms"), "json": pa.json_(), "words": pa.list_(pa.string()), "ints": pa.list_(pa.int32())}

# Each column is NAME:TYPE, or just NAME for text.
_TABLES = {
    "runs": """run kd sentences:int seed:int status step:int steps:int best_step:int parameters:int tokens:int
        seconds:float tokens_per_second:float started:utc updated:utc
        config:json fingerprints:json versions:json hardware:json""",
    "metrics": "run step:int name value:float",
    "models": "run step:int model revision precision fingerprint",
    "pair_scores": """run step:int convention benchmark phenomenon task item:int
        good_logprob:float bad_logprob:float correct:bool pair_hash:hash benchmark_pairs:int""",
    "perplexities": """run step:int data data_hash perplexity:float bits_per_byte:float
        texts:int texts_in_training:int tokens:int bytes:int window_size:int""",
    "alignments": """run step:int convention teacher sentences:int
        logit_kl:float attention_loss:float averaged_attention_loss:float""",
    "agreements": """run step:int cache cache_hash teacher tail tokens:int
        perplexity:float kl:float top1_agreement:float
        perplexity_low:float perplexity_high:float kl_low:float kl_high:float top1_low:float top1_high:float""",
    "jobs": "run command inputs:json config:json",
    "generations": """run model item:int instruction output reasoning finish_reason prompt:json
        prompt_hash tokens:int max_new_tokens:int seconds:float logprobs:json""",
    "task_answers": """run step:int test role item:int input label answer teacher_answer finish_reason
        correct:bool field_accuracy:float valid:bool agrees:bool""",
    "task_scores": "run step:int test role measure value:float low:float high:float n:int",
    "texts": "run role model item:int instruction output text_hash",
    "tags": "tagger text_hash words:words tags:words starts:ints",
    "template_counts": "run role model template occurrences:int answers:int share:float",
    "predictions": "run method student item:int candidate score:float vote:float",
    "evidence": "run method student test candidate lead:float low:float high:float probability:float",
    "verdicts": """run method student outcome verdict shortlist:words margin:float summary true_teacher
        likeliest named_group chance:float p_value:float""",
}
SCORES = (
    "pair_scores",
    "perplexities",
    "alignments",
    "agreements",
    "task_answers",
    "task_scores",
)  # of a row of `runs` or `models`
TEXTS = ("generations", "texts", "verdicts")  # of a row of `jobs`


def _schema(columns: str) -> pa.Schema:
    return pa.schema({name: _TYPES[kind] for name, _, kind in (column.partition(":") for column in columns.split())})


SCHEMAS = {table: _schema(columns) for table, columns in _TABLES.items()}
