"""The route from weights: how much better a suspect predicts each candidate's answers than its base model does.

Training pulls the counts of phrases that a model expects toward its teacher's, so their misfit falls furthest for the
teacher. Unlike a likelihood, that does not favour a writer whose text is merely easy.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from teachercache.attribution.attribute_options import MethodOptions
from teachercache.attribution.features.answers import MIN_ANSWERS, Answers, shared_prompts
from teachercache.attribution.methods.verdict import Weighing
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.intervals import keyed_weights
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.runtime.terminal import progress
from teachercache.text.chat.messages import Conversation
from teachercache.text.tokens import token_ids

PROMPTS = 1000
CHARACTERS = 300  # of each answer. It is cut by characters, so that every tokenizer gets the same text
PROMPT_TOKENS = 1024  # a longer prompt loses its start
SINGLES = 1000
PAIRS = 1500
RARE = 1.6e-3  # added to a phrase's rate before it divides, so that topic words count for little
FLOOR = 0.011  # added to a misfit, so that ratios of noise stay small
STRIKING = 0.7  # the gain in likelihood beyond which it counts. Unrelated models come near this
RELATED = 0.1  # the least correlation between a model's weights and its base's. That of unrelated ones is about 0
_FIX = "Give --base-model the model that the suspect was tuned from, or judge its answers with --student."


def weigh(
    suspects: Sequence[str], base: str, candidates: Sequence[Answers], config: MethodOptions, results: str | Path
) -> Weighing:
    """Score the candidates for each suspect, with one model in memory at a time.

    Both tests are ratios of the base's figure to the suspect's, so that no tokenizer's count of tokens enters them.
    A difference of losses would also favour hard text, which any tuning helps most.
    """
    keys = shared_prompts(candidates)[:PROMPTS]
    if len(keys) < MIN_ANSWERS:
        raise TeacherCacheError(
            f"--student-model compares answers to the same prompt, and the files share {len(keys)} prompts. "
            f"Give each an instruction column with at least {MIN_ANSWERS} in common."
        )
    sources = [find_model(model, results, allow_pickle=config.allow_pickle) for model in (*suspects, base)]
    fingerprints = _check_relatives(sources)  # loading twice costs little beside scoring under a wrong base
    weights = keyed_weights(np.array(keys, np.uint64)).astype(np.float32)

    def read(source: ModelSource) -> tuple[np.ndarray, np.ndarray]:
        losses, usages = predict(source, candidates, keys, config.device)
        return np.maximum(losses, 1e-6), np.stack([each.misfit(weights) for each in usages], 1)

    base_losses, base_misfits = read(sources[-1])
    tests = []
    for losses, misfits in map(read, sources[:-1]):
        gains = np.log(base_losses / losses)
        gains -= gains.mean(1, keepdims=True)
        # In units of its spread, so that it shows the teacher of a student too lightly tuned to fit anyone's phrases.
        likelihood = weights @ gains / max(gains.std(0).mean(), 1e-12)
        phrases = np.log((base_misfits + FLOOR) / (misfits + FLOOR))
        overall = phrases + 2 * np.maximum(likelihood - STRIKING, 0)
        tests.append({"likelihood": likelihood, "phrases": phrases, "overall": overall})
    return Weighing(tests, len(keys), fingerprints)


def _check_relatives(sources: Sequence[ModelSource]) -> list[str]:
    """Refuse models that cannot each have been tuned from the last. Return the fingerprints of their weights."""
    fingerprints: dict[str, str] = {}
    base: dict[str, torch.Tensor] = {}
    for source in reversed(sources):
        model = source.load()
        fingerprint = weights_fingerprint(model)
        if fingerprint in fingerprints:
            raise TeacherCacheError(
                f"{source.name} and {fingerprints[fingerprint]} have the same weights. "
                "Give each model once, and --base-model the model that the suspect was tuned from."
            )
        fingerprints[fingerprint] = source.name
        # Only the start of each matrix, since rows that were added for new tokens come later.
        ours = {
            f"{name} {matrix.shape[1:]}": matrix.detach().flatten()[:20_000].float().cpu().clone()
            for name, matrix in model.named_parameters()
            if matrix.ndim > 1 and matrix.is_floating_point()
        }
        del model
        base = base or ours
        if ours.keys() != base.keys():
            raise TeacherCacheError(f"{source.name} and the base have different architectures or sizes. {_FIX}")
        pairs = (torch.stack([ours[key][: len(base[key])], base[key][: len(ours[key])]]) for key in ours)
        correlation = float(torch.stack([torch.corrcoef(pair)[0, 1] for pair in pairs]).nanmedian())
        if not correlation > RELATED:
            raise TeacherCacheError(
                f"{source.name} was not tuned from this base: their weights correlate by {correlation:.2f}. {_FIX}"
            )
    return list(reversed(fingerprints))


class Phrases:
    """The commonest tokens, and the commonest pairs, among some pairs of a token and the next."""

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        counts = Counter(pairs)
        singles = Counter(token for _, token in counts.elements())
        self.tokens = [token for token, _ in singles.most_common(SINGLES)]
        columns = {token: i for i, token in enumerate(self.tokens)}
        common = [pair for pair, _ in counts.most_common() if pair[1] in columns][:PAIRS]
        self._firsts = np.array([before for before, _ in common], int)
        self._seconds = np.array([columns[token] for _, token in common], int)
        self.size = len(self.tokens) + len(common)

    def counts(self, before: Sequence[int], probabilities: np.ndarray) -> np.ndarray:
        """Each phrase's expected count, given the (n, tokens) probabilities after each of n tokens."""
        places, pairs = np.nonzero(np.array(before)[:, None] == self._firsts)
        in_pairs = np.bincount(pairs, probabilities[places, self._seconds[pairs]], len(self._firsts))
        return np.concatenate([probabilities.sum(0), in_pairs])


class Usage(NamedTuple):
    """A candidate's phrases, and those that a model expects in the same places."""

    observed: np.ndarray  # (prompts, phrases)
    expected: np.ndarray
    lengths: np.ndarray  # (prompts,) in tokens

    def misfit(self, weights: np.ndarray) -> np.ndarray:
        """(resamples,) chi-squares for a token. No text is multiplied with itself, so noise adds nothing to them."""
        errors = self.observed - self.expected
        length = max(self.lengths.mean(), 1)
        rates = (self.observed.mean(0) + self.expected.mean(0)) / (2 * length)
        squares = (weights @ errors) ** 2 - weights**2 @ errors**2
        return np.maximum(squares @ (1 / (rates + RARE)), 0) / length**2


def predict(
    source: ModelSource, candidates: Sequence[Answers], keys: list[int], device: str
) -> tuple[np.ndarray, list[Usage]]:
    """A model's (prompts, candidates) losses on the start of each answer, laid out as in training, and their usage."""
    scorer = Scorer.frozen(source.load(), source.tokenizer, device)
    layout = layout_of(source, trained_options(source))
    context = scorer.context or PROMPT_TOKENS + 4 * CHARACTERS
    prompts = [candidates[0].rows[i].prompt or "" for i in candidates[0].find(keys)]
    asked = [layout.prompt_ids(Conversation.asking(prompt))[-PROMPT_TOKENS:] for prompt in prompts]
    spans = defaultdict(list)  # each with the candidates and the prompts that have it
    for file, candidate in enumerate(candidates):
        texts = [candidate.rows[i].text for i in candidate.find(keys)]
        texts = [text if len(text) <= CHARACTERS else text[:CHARACTERS].rsplit(maxsplit=1)[0] for text in texts]
        for number, answer in enumerate(token_ids(source.tokenizer, texts)):
            answer = answer[: context - 1]
            prompt = asked[number][len(answer) - context :]
            spans[Span((*prompt, *answer), len(prompt))].append((file, number))

    start = -1  # stands for the token before an answer
    phrases = Phrases(chain.from_iterable(pairwise([start, *span.ids[span.start :]]) for span in spans))
    losses, lengths = np.zeros((2, len(candidates), len(keys)))
    observed, expected = np.zeros((2, len(candidates), len(keys), phrases.size), np.float32)
    with progress(f"Scoring under {source.run.name if source.run else source.name}", len(spans), "answers") as step:
        for span, logprobs in scorer.predictions([*spans], phrases.tokens, lambda share: step(share * len(spans))):
            before = [start, *span.ids[span.start : -1]]
            for place in spans[span]:
                losses[place] = -logprobs[:, 0].sum()
                lengths[place] = len(before)
                observed[place] = phrases.counts(before, np.array(span.ids[span.start :])[:, None] == phrases.tokens)
                expected[place] = phrases.counts(before, np.exp(logprobs[:, 1:]))
    return losses.T, list(map(Usage, observed, expected, lengths))
