"""Which tokens of a sentence are scored, and which pairs count as right, in each of the tools that people cite."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import Convention
from teachercache.evaluate.pairs.benchmarks import Pair
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.text.tokens import start_token, token_ids


def is_right(good: float, bad: float, convention: Convention) -> bool:
    return good >= bad if convention == "harness" else good > bad


def encode_pairs(scorer: Scorer, pairs: Sequence[Pair], benchmark: str, convention: Convention) -> list[Span]:
    """Tokenise the pairs into spans, alternating good and bad sentences."""
    sentences = [(sentence, pair) for pair in pairs for sentence in (pair.good, pair.bad)]
    if convention == "paper":
        spans = _as_in_the_paper(scorer.tokenizer, sentences, benchmark)
    else:
        start, lead = start_token(scorer.tokenizer), " " if convention == "harness" else ""
        spans = [Span((start, *ids)) for ids in token_ids(scorer.tokenizer, [lead + text for text, _ in sentences])]
    for span, (_, pair) in zip(spans, sentences, strict=True):
        if len(span.ids) <= (convention != "paper"):
            raise TeacherCacheError(f"{pair.place}: the model's tokenizer leaves a sentence empty. Remove the pair.")
        if scorer.context and len(span.ids) - 1 > scorer.context:
            raise TeacherCacheError(
                f"{pair.place}: a sentence needs {len(span.ids) - 1:,} positions, and the model's context has "
                f"{scorer.context:,}. Shorten or remove the pair."
            )
    return spans


def _as_in_the_paper(
    tokenizer: PreTrainedTokenizerBase, sentences: Sequence[tuple[str, Pair]], benchmark: str
) -> list[Span]:
    """Tokenise as Yamakoshi et al. do: no BOS, only the verb scored in Linzen, and Zorro's line break kept."""
    if benchmark != "linzen":
        end = "\n" if benchmark == "zorro" else ""
        return [Span(tuple(ids)) for ids in token_ids(tokenizer, [text + end for text, _ in sentences])]
    words = [text.split(" ")[: (pair.verb or 0) + 1] for text, pair in sentences]
    wholes, prefixes = (token_ids(tokenizer, [" ".join(each[:stop]) for each in words]) for stop in (None, -1))
    return [Span(tuple(ids), max(len(prefix), 1)) for ids, prefix in zip(wholes, prefixes, strict=True)]
