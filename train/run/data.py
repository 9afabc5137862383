"""Opens a run's training and validation data, and refuses options that they cannot serve."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from teachercache.cache.build_options import CacheConfig
from teachercache.cache.reader import TeacherCache, is_cache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint
from teachercache.model.loading import check_fit, find_tokenizer, load_config
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.model.teacher import LocalTeacher, Teacher
from teachercache.options import Role, flag
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import announce
from teachercache.text.corpus import Corpus
from teachercache.train.losses.distillation import check_divergence
from teachercache.train.run.feed import Feed
from teachercache.train.train_options import TrainConfig


class Data:
    """A run's feeds, and what the student needs to know of the teacher."""

    tokenizer: PreTrainedTokenizerBase
    train: Feed
    teacher: ModelSource
    cache_settings: dict[str, Any] | None = None

    def __init__(self, config: TrainConfig, ranks: Ranks) -> None:
        self.config, self._ranks = config, ranks
        self._teacher: Teacher | None = None
        self._cache: TeacherCache | None = None
        self._weights: str | None = None  # the fingerprint of the teacher's, where a teacher is in play
        self.fingerprints: dict[str, str | None] = {"teacher": None}
        if config.from_cache is not None:
            self._open_cache(config.from_cache)
        else:
            self._read_corpus(config.corpus or [])
        if config.alpha_hidden and not (self._cache and self._cache.manifest.options["exact"]):
            raise TeacherCacheError("--alpha-hidden needs the teacher's hidden states. Use a cache built with --exact.")
        self.validation = None if config.validation is None else self._validation(config.validation)
        self.fingerprints |= {
            "training data": self.train.fingerprint,
            "validation data": self.validation.fingerprint if self.validation else None,
        }

    def teacher_config(self) -> PreTrainedConfig:
        """The teacher's config: a new copy on each call."""
        return self._cache.teacher_config() if self._cache else load_config(self.teacher.name, self.teacher.revision)

    def _open_cache(self, location: str) -> None:
        config, cache = self.config, self._open(location)
        built, teacher = CacheConfig.absent() | cache.manifest.options, cache.manifest.teacher
        self.teacher = ModelSource(teacher.name, teacher.revision, config.allow_pickle)
        self.cache_settings, columns = cache.manifest.settings, config.names(Role.COLUMN)
        fixed = {name: built[name] for name in sorted(config.names(Role.LAYOUT))}
        fixed |= {"teacher": teacher.name, "revision": teacher.revision}
        for name, value in fixed.items():
            if name in config.model_fields_set and getattr(config, name) not in (value, None):
                raise TeacherCacheError(
                    f"{flag(name)} was fixed at {value!r} when {location} was built. Leave it out, or use --corpus."
                )
        if not any(getattr(config, name) for name in columns):
            fixed |= {name: built[name] for name in columns}
        best = "exact" if built["exact"] else "sampled" if built["samples"] else "bucket"
        if (config.tail == "exact" and not built["exact"]) or (config.tail == "sampled" and not built["samples"]):
            raise TeacherCacheError(
                f"{location} has no {config.tail} tail. Use --tail {best}, or build a cache with one."
            )
        cache.loader(sentences=config.sentences, logits=False, attention=config.uses_attention)  # refuses what it lacks
        self.config = config.model_copy(update=fixed)
        self._cache, self.tokenizer, self._weights = cache, cache.tokenizer, cache.manifest.fingerprints.teacher_weights
        self.train = Feed(cache, config.sentences or len(cache), None, self._ranks)

    def _read_corpus(self, locations: list[str]) -> None:
        config = self.config
        own = config.kd == "none" and config.teacher is None and config.student not in (None, "tiny")
        if own and config.student and load_config(config.student) and find_tokenizer(config.student):
            name = config.student  # with no teacher in play, the student's own tokenizer reads the text
        else:
            name = config.teacher or DEFAULT_TEACHER
        self.config = config.model_copy(update={"teacher": name})
        self.teacher = ModelSource(name, config.revision, config.allow_pickle)
        teacher_config, self.tokenizer = self.teacher.config, self.teacher.tokenizer
        corpus = self._corpus(locations, config.sentences)
        if config.sentences and len(corpus) + corpus.counts.no_target < config.sentences:
            raise TeacherCacheError(f"--sentences {config.sentences}: the corpus has 1 to {len(corpus):,} to give.")
        self.fingerprints["teacher"] = config_fingerprint(name, config.revision)
        if config.kd != "none":
            check_fit(teacher_config, "teacher", corpus.longest, corpus.largest_id)
            layers = range(teacher_config.get_text_config().num_hidden_layers if config.uses_attention else 0)
            self._teacher = LocalTeacher(self.teacher, self._ranks.device, layers=tuple(layers))
            self._weights = self._teacher.fingerprint
            self.fingerprints["teacher"] = f"{self.fingerprints['teacher']}-{self._weights}"
        self.train = Feed(corpus, len(corpus), self._teacher, self._ranks)

    def _validation(self, location: str) -> Feed:
        limit = self.config.validation_sentences
        if not is_cache(location):
            corpus = self._corpus([location], limit)
            if self._teacher:
                check_fit(self.teacher.config, "teacher", corpus.longest, corpus.largest_id)
            return Feed(corpus, len(corpus), self._teacher, self._ranks)
        cache = self._open(location)
        if cache.manifest.fingerprints.tokenizer != tokenizer_fingerprint(self.tokenizer):
            raise TeacherCacheError(
                f"The validation cache {location} has another tokenizer than the training data. "
                "Build it with the same teacher."
            )
        if self._weights not in (None, cache.manifest.fingerprints.teacher_weights):
            announce(
                f"Warning: the validation cache {location} is of {cache.manifest.teacher.name}, whose weights are not "
                f"those of this run's teacher, {self.config.teacher}. Validation will measure the likeness to another "
                "model than training does. Unless you mean that, build it with the same --teacher."
            )
        return Feed(cache, min(len(cache), limit), None, self._ranks)

    def _open(self, location: str) -> TeacherCache:
        cache = TeacherCache.open(location, local_copy=self.config.local_copy, local_copy_gb=self.config.local_copy_gb)
        check_divergence(self.config, cache.manifest.options["exact"], location)
        return cache

    def _corpus(self, locations: list[str], limit: int | None) -> Corpus:
        corpus = Corpus(locations, self.tokenizer, self.config, limit)
        announce(corpus.describe())
        return corpus
