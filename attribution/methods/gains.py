"""The route from weights: how much better a suspect predicts each candidate's answers than its base model does."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from teachercache.attribution.features.answers import MIN_ANSWERS, Answers
from teachercache.attribution.methods.phrases import Phrases, Usage
from teachercache.attribution.methods.verdict import Signals, resampling
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.model.finding import ModelSource
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.runtime.terminal import progress
from teachercache.text.chat.messages import Conversation
from teachercache.text.tokens import token_ids

PROMPTS, CHARACTERS = 1000, 300  # that are scored, and of each answer
PROMPT_TOKENS = 1024  # a longer prompt loses its start
FLOOR = 0.011  # added to a misfit, so that a strong student's ratios stay in the range that was measured
STRIKING = 0.7  # the likelihood beyond which it counts. Unrelated models come near this
START = -1  # stands for the token before an answer
RELATED = 0.1  # the least correlation between a model's weights and its base's. That of unrelated ones is about 0
_SAMPLE = 20_000  # weights of each matrix
_FIX = "Give --base-model the model that the suspect was tuned from, or judge its answers with --student."


class Reading(NamedTuple):
    """What one model makes of the answers."""

    losses: np.ndarray  # (prompts, files)
    misfits: np.ndarray  # (resamples, files)


class Openings:
    """The start of every model's answer to each prompt that they all answered."""

    def __init__(self, files: Sequence[Answers]) -> None:
        shared = set.intersection(*({row.key for row in x.rows if row.prompt is not None} for x in files))
        if len(keys := sorted(shared)[:PROMPTS]) < MIN_ANSWERS:
            raise TeacherCacheError(
                f"--student-model compares answers to the same prompt, and the files share {len(keys)} prompts. "
                f"Give each an instruction column with at least {MIN_ANSWERS} in common."
            )
        self.keys = np.array(keys, np.uint64)
        self.prompts = [files[0].rows[i].prompt or "" for i in files[0].find(keys)]
        self.texts = [[_opening(each.rows[i].text) for i in each.find(keys)] for each in files]

    def read(self, scorer: Scorer, source: ModelSource) -> Reading:
        losses, counts = self.predict(scorer, source)
        return Reading(losses, np.stack([each.misfit(self.keys) for each in counts], 1))

    def predict(self, scorer: Scorer, source: ModelSource) -> tuple[np.ndarray, list[Usage]]:
        """The (prompts, files) losses, and each file's counts of phrases."""
        spans = self._spans(scorer, source)
        phrases = Phrases(chain.from_iterable(pairwise([START, *span.ids[span.start :]]) for span in spans))
        shape = len(self.texts), len(self.keys)
        (losses, lengths), (observed, expected) = np.zeros((2, *shape)), np.zeros((2, *shape, len(phrases)), "f4")
        with progress(f"Scoring under {source.run.name if source.run else source.name}", len(spans), "answers") as step:
            for span, logprobs in scorer.predictions([*spans], phrases.tokens, lambda share: step(share * len(spans))):
                before = [START, *span.ids[span.start : -1]]
                for place in spans[span]:
                    losses[place], lengths[place] = -logprobs[:, 0].sum(), len(before)
                    observed[place] = phrases.observed(before, span.ids[span.start :])
                    expected[place] = phrases.expected(before, np.exp(logprobs[:, 1:]))
        return losses.T, list(map(Usage, observed, expected, lengths))

    def _spans(self, scorer: Scorer, source: ModelSource) -> dict[Span, list[tuple[int, int]]]:
        """Each answer after its prompt, laid out as in training, with the files and the prompts that have it."""
        layout, spans = layout_of(source, trained_options(source)), defaultdict(list)
        asked = [layout.prompt_ids(Conversation.asking(prompt))[-PROMPT_TOKENS:] for prompt in self.prompts]
        context = scorer.context or PROMPT_TOKENS + 4 * CHARACTERS
        for file, texts in enumerate(self.texts):
            for number, (prompt, answer) in enumerate(zip(asked, token_ids(source.tokenizer, texts), strict=True)):
                answer = answer[: context - 1]
                prompt = prompt[len(answer) - context :]
                spans[Span((*prompt, *answer), len(prompt))].append((file, number))
        return spans


def _opening(text: str) -> str:
    """Answers are cut by characters, so that every tokenizer gets the same text, and not within a word."""
    return text if len(text) <= CHARACTERS else text[:CHARACTERS].rsplit(maxsplit=1)[0]


def gain_signals(suspect: Reading, base: Reading, keys: np.ndarray) -> Signals:
    """Both tests are ratios of the base's figure to the suspect's, so that no tokenizer's count of tokens enters them.

    A difference of losses would also favour hard text, which any tuning helps most. Likelihood is in units of its
    spread, so it also shows the teacher of a student that was tuned too lightly to fit anyone's phrases.
    """
    gains = np.log(np.maximum(base.losses, 1e-6) / np.maximum(suspect.losses, 1e-6))
    gains -= gains.mean(1, keepdims=True)
    likelihood = resampling(keys) @ gains / max(gains.std(0).mean(), 1e-12)
    phrases = np.log((base.misfits + FLOOR) / (suspect.misfits + FLOOR))
    scores = phrases + 2 * np.maximum(likelihood - STRIKING, 0)
    return Signals("weights", scores, {"likelihood": likelihood, "phrases": phrases}, len(keys))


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
