"""What a distillation starts from. Each of them is read or loaded once, fingerprinted once, and handed on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from teachercache.batches.ragged import TokenSequence
from teachercache.cache.build import write_cache
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_same_tokens, context_length
from teachercache.model.teacher import LocalTeacher
from teachercache.model.text_settings import layout_of
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import say, silenced
from teachercache.text.corpus import Corpus, spread_copies, take
from teachercache.text.sequences import Sequences, tokenise
from teachercache.text.text_layout import CHARACTERS
from teachercache.text.text_options import TextOptions
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.shrinking.shapes import StudentShape
from teachercache.train.students.student import LoadedModel

# Roughly, in targets. Test rows give the reported scores and nothing else; validation rows choose the checkpoint.
TEST_TARGETS = 3072
VALIDATION_TARGETS = 1536
HELD_OUT_SHARE = 0.1  # of the corpus, at most, for each
LEAST_TARGET_SHARE = 0.25  # long prompts with short answers make a held-out set at most four times as large


class DistilInputs:
    def __init__(
        self,
        source: ModelSource,
        start: ModelSource | None,
        shape: StudentShape | None,
        locations: Sequence[str],
        config: DistilConfig,
        results: str | Path,
    ) -> None:
        self.source = source
        self.shape = shape
        self.layout = layout_of(source, config)
        if start:
            if not config.retokenize:
                fix = "Choose a student with the teacher's tokenizer, or give it that one with --retokenize."
                check_same_tokens(start.name, start.tokenizer, source.tokenizer, fix)
            contexts = filter(None, [self.layout.context, context_length(start.config)])
            self.layout = replace(self.layout, context=min(contexts, default=None))

        self.corpus = Corpus(locations, self.layout.options)
        self.test, rest = _hold_out(self.corpus.passages(), TEST_TARGETS)
        self.validation, rest = _hold_out(rest, VALIDATION_TARGETS)
        self.training = spread_copies(rest)

        self.teacher = LocalTeacher(source, config.device, max_memory=config.max_memory)
        self.student = None
        if start:
            model = start.load(dtype=torch.float32)
            self.student = LoadedModel(model, weights_fingerprint(model))
        tokenizer = [tokenizer_fingerprint(source.tokenizer), fingerprint(source.tokenizer.chat_template)]
        shared = {
            "the teacher": [config_fingerprint(source.name, source.revision), self.teacher.fingerprint, *tokenizer],
            "the corpus": [file.hash for file in self.corpus.sources],
        }
        self.fingerprints = shared | {"the student": self.student and self.student.fingerprint}

        # Students of one teacher and one corpus share their caches.
        self._text = self.layout.resolved().options.model_dump(include=set(TextOptions.model_fields))
        identity = fingerprint([shared, TextOptions(**self._text).identity(), config.given("max_length")])
        self._caches = Path(results).expanduser() / "caches" / f"{Path(source.name).name}-{identity[:8]}"

    def cache_config(self, exact: bool = False) -> CacheConfig:
        return CacheConfig(teacher=self.source.name, attention=False, exact=exact, **self._text)

    def cache_folder(self, name: str) -> Path:
        return self._caches / self.teacher.precision / name

    def make_caches(
        self, spans: list[tuple[int, int]]
    ) -> tuple[TeacherCache, TeacherCache, list[TeacherCache], list[Sequences]]:
        """The caches of the test rows, the validation rows and these spans of training rows; and the spans' text."""
        samples = [self.test, self.validation, *(self.training[first:stop] for first, stop in spans)]
        test_text, validation_text, *texts = tokenise(self.corpus, self.layout, samples)
        say(texts[-1].describe())
        with silenced():
            test = self._cache("test", test_text, exact=True)
            validation = self._cache("validation", validation_text, exact=True)
        caches = [self._cache("train-{}-{}".format(*span), text) for span, text in zip(spans, texts, strict=True)]
        return test, validation, caches, texts

    def last_rows(self, tokens: int) -> list[TokenSequence]:
        """Rows that hold so many tokens, from the end of the training passages, which only a small corpus caches."""
        passages, _ = take(self.training[::-1], 1.25 * CHARACTERS * tokens)  # some text has long tokens
        [text] = tokenise(self.corpus, self.layout, [passages])
        return text.read(0, int(text.lengths.cumsum().searchsorted(tokens)) + 1)

    def _cache(self, name: str, sequences: Sequences, exact: bool = False) -> TeacherCache:
        return write_cache(self.teacher, self.source, sequences, self.cache_folder(name), self.cache_config(exact))

    def cached_spans(self, start: int = 0) -> list[tuple[int, int]]:
        """The stretches of the training passages that other students have cached, one after another."""
        for folder in sorted(self.cache_folder("").glob(f"train-{start}-[0-9]*")):
            stop = int(folder.name.rpartition("-")[2])
            return [(start, stop), *self.cached_spans(stop)]
        return []


def _hold_out(passages: np.ndarray, targets: int) -> tuple[np.ndarray, np.ndarray]:
    characters = passages["characters"].sum()
    share = max(passages["target_characters"].sum() / characters, LEAST_TARGET_SHARE)
    held_out, rest = take(passages, min(CHARACTERS * targets / share, HELD_OUT_SHARE * characters))
    if not len(rest):
        raise TeacherCacheError("The corpus needs three different rows or more, since some are held out. Add text.")
    return held_out, rest
