"""The route from weights: how much likelier a suspect finds each candidate's answers than its base model does."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from teachercache.attribution.features.answers import MIN_ANSWERS, Answers
from teachercache.attribution.methods.verdict import Signals, resampling
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.generation.prompts import first_words
from teachercache.model.finding import ModelSource
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.runtime.terminal import progress
from teachercache.text.chat.messages import Conversation
from teachercache.text.tokens import token_ids

WORDS, CHARACTERS = 30, 250  # of each answer. Equal openings keep an answer's length from counting
PROMPT_TOKENS = 1024  # a longer prompt loses its start
RELATED = 0.1  # the least correlation between a model's weights and its base's. That of unrelated ones is about 0
_SAMPLE = 20_000  # weights of each matrix
_FIX = "Give --base-model the model that the suspect was tuned from, or judge its answers with --student."


class Openings:
    """The start of every model's answer to each prompt that they all answered."""

    def __init__(self, files: Sequence[Answers]) -> None:
        keys = sorted(set.intersection(*({row.key for row in x.rows if row.prompt is not None} for x in files)))
        if len(keys) < MIN_ANSWERS:
            raise TeacherCacheError(
                f"--student-model compares answers to the same prompt, and the files share {len(keys)} prompts. "
                f"Give each an instruction column with at least {MIN_ANSWERS} in common."
            )
        self.keys, self.prompts = (
            np.array(keys, np.uint64),
            [files[0].rows[i].prompt or "" for i in files[0].find(keys)],
        )
        self.texts = [[first_words(each.rows[i].text, WORDS)[:CHARACTERS] for i in each.find(keys)] for each in files]

    def logprobs(self, scorer: Scorer, source: ModelSource) -> np.ndarray:
        """(prompts, files) log-probabilities per byte, so that tokenizers compare. Prompts are as in training."""
        layout = layout_of(source, trained_options(source))
        asked = [layout.prompt_ids(Conversation.asking(prompt))[-PROMPT_TOKENS:] for prompt in self.prompts]
        context, spans = scorer.context or PROMPT_TOKENS + 4 * CHARACTERS, []
        for texts in self.texts:
            for prompt, answer in zip(asked, token_ids(source.tokenizer, texts), strict=True):
                answer = answer[: context - 1]
                prompt = prompt[len(answer) - context :]
                spans.append(Span((*prompt, *answer), len(prompt)))
        with progress(f"Scoring under {source.run.name if source.run else source.name}", len(spans), "answers") as step:
            sums = np.reshape(scorer.logprobs(spans, lambda share: step(share * len(spans))), (len(self.texts), -1))
        return (sums / [[len(text.encode()) for text in texts] for texts in self.texts]).T


def gain_signals(suspect: np.ndarray, base: np.ndarray, keys: np.ndarray) -> Signals:
    """Compare two models' `logprobs`. An answer's gain is the log of the base's loss over the suspect's.

    A difference would favour hard text, which any tuning helps most. Gains are in units of their spread, so that light
    and heavy tuning share one scale.
    """
    gains = np.log(np.minimum(base, -1e-6) / np.minimum(suspect, -1e-6))
    gains -= gains.mean(1, keepdims=True)
    scores = resampling(keys) @ gains / max(gains.std(0).mean(), 1e-12)
    return Signals("weights", scores, {"likelihood": scores}, len(keys))


def weight_sample(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The first weights of each matrix, by its name and width. Rows that were added for new tokens come later."""
    return {
        f"{name} {matrix.shape[1:]}": matrix.detach().flatten()[:_SAMPLE].float().cpu().clone()
        for name, matrix in model.named_parameters()
        if matrix.ndim > 1 and matrix.is_floating_point()
    }


def check_base(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> None:
    """Refuse a base that the suspect cannot have been tuned from, given their `weight_sample`s."""
    if ours.keys() != theirs.keys():
        raise TeacherCacheError(f"The suspect and the base have different architectures or sizes. {_FIX}")
    pairs = (torch.stack([ours[key][: len(theirs[key])], theirs[key][: len(ours[key])]]) for key in ours)
    correlation = float(torch.stack([torch.corrcoef(pair)[0, 1] for pair in pairs]).nanmedian())
    if not correlation > RELATED:
        raise TeacherCacheError(
            f"The suspect was not tuned from this base: the correlation of their weights is {correlation:.2f}. {_FIX}"
        )
