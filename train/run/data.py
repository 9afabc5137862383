"""Opens a run's training and validation data, and refuses options that they cannot serve."""

from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import same_teacher
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint
from teachercache.model.loading import SHORTEN, check_fit, find_tokenizer, load_config
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.model.teacher import LocalTeacher, Teacher
from teachercache.model.text_settings import layout_from, layout_of, load_generation_config
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import announce
from teachercache.text.sequences import Sequences, read_sequences
from teachercache.text.text_layout import TextLayout
from teachercache.train.run.cache_checks import check_mixable, fixed_options, parse_mix
from teachercache.train.run.feed import Feed
from teachercache.train.train_options import TrainConfig


class Data:
    """A run's feeds, and what the student needs to know of the teacher."""

    layout: TextLayout
    generation: GenerationConfig  # the teacher's
    train: Feed
    teacher: ModelSource
    cache_settings: dict[str, Any] | None = None

    def __init__(self, config: TrainConfig, ranks: Ranks) -> None:
        self.config, self._ranks = config, ranks
        self._teacher: Teacher | None = None
        self._cache: TeacherCache | None = None
        self._weights: str | None = None  # the fingerprint of the teacher's, where a teacher is in play
        self.fingerprints: dict[str, str | None] = {"teacher": None}
        if config.from_cache:
            self._open_caches([config.from_cache] if isinstance(config.from_cache, str) else config.from_cache)
        else:
            self._read_corpus(config.corpus or [])
        caches = [source for source in self.train.sources if isinstance(source, TeacherCache)]
        teachers = {x.manifest.fingerprints.teacher_weights if x.manifest.options["exact"] else None for x in caches}
        if config.alpha_hidden and (len(teachers) != 1 or None in teachers):
            raise TeacherCacheError("--alpha-hidden needs one teacher's hidden states. Use caches built with --exact.")
        self.validation = None if config.validation is None else self._validation(config.validation)
        self.fingerprints |= {
            "training data": self.train.fingerprint,
            "validation data": self.validation.fingerprint if self.validation else None,
        }

    @property
    def how_to_shorten(self) -> str:
        """The advice for a student whose context is too short, since a cache has fixed --max-length."""
        longest = max(filter(None, (self.train, self.validation)), key=lambda feed: feed.longest)
        cached = self._cache or isinstance(longest.sources[0], TeacherCache)
        return "Choose another student, or build a new cache with --max-length {}." if cached else SHORTEN

    def teacher_config(self) -> PreTrainedConfig:
        """The teacher's config: a new copy on each call."""
        return self._cache.teacher_config() if self._cache else load_config(self.teacher.name, self.teacher.revision)

    def _open_caches(self, locations: list[str]) -> None:
        config, caches = self.config, {location: self._open(location) for location in locations}
        if len(caches) < len(locations):
            raise TeacherCacheError("--from-cache names a cache twice. Give it once, and weigh it with --mix.")
        fixed = {location: fixed_options(config, location, cache) for location, cache in caches.items()}
        lead = next((location for location, cache in caches.items() if cache.manifest.rows.conversations), locations[0])
        check_mixable(caches, lead)
        longest = max(options["max_length"] for options in fixed.values())
        self.config = config.model_copy(update=fixed[lead] | {"max_length": longest})
        self._cache = cache = caches[lead]
        teacher, self._weights = cache.manifest.teacher, cache.manifest.fingerprints.teacher_weights
        self.teacher = ModelSource(teacher.name, teacher.revision, config.allow_pickle)
        self.generation, self.cache_settings = cache.generation_config(), cache.manifest.settings
        self.layout = layout_from(cache.tokenizer, cache.teacher_config(), self.generation, self.config)
        size, weights = sum(map(len, caches.values())), parse_mix(config.mix, len(caches)) if config.mix else None
        self.train = Feed(list(caches.values()), min(config.sentences or size, size), None, self._ranks, weights)
        if (config.sentences or 0) > size or not all(self.train.sizes):
            span = f"has 1 to {size:,} to give" if len(caches) == 1 else f"have {size:,} rows, and each must give a row"
            raise TeacherCacheError(f"--sentences {config.sentences}: {', '.join(caches)} {span}.")

    def _read_corpus(self, locations: list[str]) -> None:
        config = self.config
        own = config.kd == "none" and config.teacher is None and config.student not in (None, "tiny")
        if own and config.student and load_config(config.student) and find_tokenizer(config.student):
            name = config.student  # with no teacher in play, the student's own tokenizer reads the text
        else:
            name = config.teacher or DEFAULT_TEACHER
        if config.mix:
            raise TeacherCacheError("--mix weighs caches. Build one of each corpus, and give each with --from-cache.")
        self.teacher = ModelSource(name, config.revision, config.allow_pickle)
        teacher_config, self.generation = self.teacher.config, load_generation_config(name, config.revision)
        self.layout = layout_of(self.teacher, config)
        corpus = self._corpus(locations, config.sentences)
        self.layout = corpus.layout
        settled = self.layout.options.model_dump(include={"max_length", "chat_template"})
        self.config = config.model_copy(update=settled | {"teacher": name})
        if config.sentences and corpus.drawn < config.sentences:
            raise TeacherCacheError(f"--sentences {config.sentences}: the corpus has 1 to {corpus.drawn:,} to give.")
        self.fingerprints["teacher"] = config_fingerprint(name, config.revision)
        if config.kd != "none":
            check_fit(teacher_config, "teacher", corpus.longest, corpus.largest_id)
            layers = range(teacher_config.get_text_config().num_hidden_layers if config.uses_attention else 0)
            self._teacher = LocalTeacher(
                self.teacher, self._ranks.device, layers=tuple(layers), max_memory=config.max_memory
            )
            self._weights = self._teacher.fingerprint
            self.fingerprints["teacher"] = f"{self.fingerprints['teacher']}-{self._weights}"
        self.train = Feed([corpus], len(corpus), self._teacher, self._ranks)

    def _validation(self, location: str) -> Feed:
        limit = self.config.validation_sentences
        if not is_cache(location):
            corpus = self._corpus(
                [location], limit, cut_fix="Validation text is cut like the training data. Or give a cache of it"
            )
            if self._teacher:
                check_fit(self.teacher.config, "teacher", corpus.longest, corpus.largest_id)
            return Feed([corpus], min(len(corpus), limit), self._teacher, self._ranks)
        cache = self._open(location)
        if cache.manifest.fingerprints.tokenizer != tokenizer_fingerprint(self.layout.tokenizer):
            raise TeacherCacheError(
                f"The validation cache {location} has another tokenizer than the training data. "
                "Build it with the same teacher."
            )
        same = self._cache is not None and same_teacher(self._cache.manifest, cache.manifest)
        if not same and self._weights not in (None, cache.manifest.fingerprints.teacher_weights):
            announce(
                f"Warning: the validation cache {location} is of {cache.manifest.teacher.name}, whose weights are not "
                f"those of this run's teacher, {self.config.teacher}. Validation will measure the likeness to another "
                "model than training does. Unless you mean that, build it with the same --teacher."
            )
        return Feed([cache], min(len(cache), limit), None, self._ranks)

    def _open(self, location: str) -> TeacherCache:
        cache = TeacherCache.open(location, local_copy=self.config.local_copy, local_copy_gb=self.config.local_copy_gb)
        self.config.check_divergence(cache.manifest.options["exact"], location)
        return cache

    def _corpus(self, locations: list[str], limit: int | None, **advice: Any) -> Sequences:
        corpus = read_sequences(locations, self.layout, limit)
        announce(corpus.describe())
        return corpus
