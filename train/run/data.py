"""Opens a run's training and validation data, and refuses options that they cannot serve."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from teachercache.batches.loader import apportion
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import same_teacher
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint
from teachercache.model.loading import SHORTEN, check_fit, find_tokenizer, hub_commit, load_config
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.model.teacher import LocalTeacher
from teachercache.model.text_settings import layout_from, layout_of, load_generation_config
from teachercache.options import Role, flag
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import announce, count
from teachercache.text.sequences import read_sequences
from teachercache.text.text_layout import TextLayout
from teachercache.train.run.feed import Feed
from teachercache.train.run.validation import Validation, hold_out
from teachercache.train.train_options import TrainConfig


class Data:
    """A run's feeds, and what the student needs to know of the teacher. `config` gains what the data settles."""

    layout: TextLayout
    generation: GenerationConfig  # the teacher's
    train: Feed
    teacher: ModelSource

    def __init__(self, config: TrainConfig, ranks: Ranks, opened: Sequence[TeacherCache] = ()) -> None:
        self.config = config
        self._opened = {cache.location: cache for cache in opened}
        self.live_teacher: LocalTeacher | None = None
        self.cache: TeacherCache | None = None  # whose tokenizer and template the student gets
        self.fingerprints: dict[str, str | None] = {"teacher": None}
        self.ranks = ranks
        if config.from_cache:
            self._open_caches([config.from_cache] if isinstance(config.from_cache, str) else config.from_cache)
        else:
            self._read_corpus(config.corpus or [])
        caches = [source for source in self.train.sources if isinstance(source, TeacherCache)]
        teachers = {x.manifest.fingerprints.teacher_weights if x.manifest.options["exact"] else None for x in caches}
        if config.alpha_hidden and (len(teachers) != 1 or None in teachers):
            raise TeacherCacheError("--alpha-hidden needs one teacher's hidden states. Use caches built with --exact.")

        held_out = None
        if config.validation:
            held_out = self._open_validation(config.validation)
        elif config.validate_on_start:
            self.train, held_out = hold_out(self.train)
        self.validation = Validation.apart_from(self.train, held_out) if held_out else None
        self.feeds = [self.train, self.validation.feed] if self.validation else [self.train]
        self.fingerprints["training data"] = self.train.fingerprint
        self.fingerprints["validation data"] = held_out.fingerprint if held_out else None

    @property
    def how_to_shorten(self) -> str:
        """The advice for a student whose context is too short, since a cache has fixed --max-length."""
        longest = max(self.feeds, key=lambda feed: feed.longest)
        cached = self.cache or isinstance(longest.sources[0], TeacherCache)
        return "Choose another student, or build a new cache with --max-length {}." if cached else SHORTEN

    def teacher_config(self) -> PreTrainedConfig:
        """The teacher's config: a new copy on each call."""
        return self.cache.teacher_config() if self.cache else load_config(self.teacher.name, self.teacher.revision)

    def _open_caches(self, locations: list[str]) -> None:
        config = self.config
        caches = {location: self._open(location) for location in locations}
        if len(caches) < len(locations):
            raise TeacherCacheError("--from-cache names a cache twice. Give it once, and weigh it with --mix.")
        fixed = {location: _fixed_options(config, location, cache) for location, cache in caches.items()}
        lead = next((location for location, cache in caches.items() if cache.manifest.rows.conversations), locations[0])
        _check_mixable(caches, lead)
        longest = max(options["max_length"] for options in fixed.values())
        self.config = config.model_copy(update=fixed[lead] | {"max_length": longest})
        self.cache = cache = caches[lead]
        self.teacher = ModelSource(fixed[lead]["teacher"], fixed[lead]["revision"], config.allow_pickle)
        self.generation = cache.generation_config()
        self.layout = layout_from(cache.tokenizer, cache.teacher_config(), self.generation, self.config)

        total = sum(map(len, caches.values()))
        sizes = apportion(config.sentences or total, [len(cache) for cache in caches.values()])
        if (config.sentences or 0) > total or not all(sizes):
            span = f"has 1 to {total:,} to give" if len(caches) == 1 else f"have {total:,} rows, and each must give one"
            raise TeacherCacheError(f"--sentences {config.sentences}: {', '.join(caches)} {span}.")
        weights = _parse_mix(config.mix, len(caches)) if config.mix else None
        sources = list(caches.values())
        self.train = Feed(sources, [range(size) for size in sizes], self.ranks, sources[0].teacher, weights)

    def _read_corpus(self, locations: list[str]) -> None:
        config = self.config
        if config.mix:
            raise TeacherCacheError("--mix weighs caches. Build one of each corpus, and give each with --from-cache.")
        name = config.teacher or DEFAULT_TEACHER
        student = config.student if config.student != "tiny" else None
        if student and config.kd == "none" and not config.teacher and load_config(student) and find_tokenizer(student):
            name = student  # with no teacher in play, the student's own tokenizer reads the text
        self.teacher = ModelSource(name, config.revision, config.allow_pickle)
        architecture = self.teacher.config
        self.generation = load_generation_config(name, config.revision)
        text = read_sequences(locations, layout_of(self.teacher, config), config.sentences)
        announce(text.describe())
        self.layout = text.layout
        settled = self.layout.options.model_dump(include={"max_length", "chat_template"})
        self.config = config.model_copy(update=settled | {"teacher": name})
        if config.sentences and text.drawn < config.sentences:
            raise TeacherCacheError(f"--sentences {config.sentences}: the corpus has 1 to {text.drawn:,} to give.")

        self.fingerprints["teacher"] = config_fingerprint(name, config.revision)
        if config.kd != "none":
            check_fit(architecture, "teacher", text.longest, text.largest_id)
            layers = tuple(range(architecture.get_text_config().num_hidden_layers if config.uses_attention else 0))
            self.live_teacher = LocalTeacher(self.teacher, self.ranks.device, "auto", layers, config.max_memory)
            self.fingerprints["teacher"] = f"{self.fingerprints['teacher']}-{self.live_teacher.fingerprint}"
        self.train = Feed(
            [text], [range(len(text))], self.ranks, self.live_teacher.shape if self.live_teacher else None
        )

    def _open_validation(self, location: str) -> Feed:
        limit = self.config.validation_sentences
        live = self.live_teacher
        if not is_cache(location):
            text = read_sequences([location], self.layout, limit, split="validation")
            announce(text.describe())
            if live:
                check_fit(self.teacher.config, "teacher", text.longest, text.largest_id)
            return Feed([text], [range(min(len(text), limit))], self.ranks, live.shape if live else None)

        cache = self._open(location)
        if cache.manifest.fingerprints.tokenizer != tokenizer_fingerprint(self.layout.tokenizer):
            raise TeacherCacheError(
                f"The validation cache {location} has another tokenizer than the training data. "
                "Build it with the same teacher."
            )
        trained_on = [source.manifest for source in self.train.sources if isinstance(source, TeacherCache)]
        same = any(same_teacher(manifest, cache.manifest) for manifest in trained_on)
        same |= bool(live and live.fingerprint == cache.manifest.fingerprints.teacher_weights)
        # A server's weights cannot be compared with a local teacher's, which may well be the same.
        comparable = all(bool(manifest.served) == bool(cache.manifest.served) for manifest in trained_on)
        if self.config.kd != "none" and comparable and not same:
            raise TeacherCacheError(
                f"The validation cache {location} is of {cache.manifest.teacher.name}, whose weights are not those of "
                f"this run's teacher, {self.config.teacher}, so it would choose the student that is most like another "
                "model. Build it with the same --teacher, or give --validation its text."
            )
        return Feed([cache], [range(min(len(cache), limit))], self.ranks, cache.teacher)

    def _open(self, location: str) -> TeacherCache:
        copy = self.config.model_dump(include={"local_copy", "local_copy_gb"})
        cache = self._opened.get(location) or TeacherCache.open(location, **copy)
        self.config.check_divergence(cache.manifest.options["exact"], location)
        return cache


def _fixed_options(config: TrainConfig, location: str, cache: TeacherCache) -> dict[str, Any]:
    """The options that a cache settled when it was built. Refuses a run that gives others, or needs what it lacks."""
    built = CacheConfig(**cache.manifest.options).model_dump()
    teacher = cache.manifest.teacher
    fixed = {name: built[name] for name in sorted(config.names(Role.LAYOUT))}
    fixed |= {"teacher": cache.teacher_location, "revision": teacher.revision}
    if config.teacher and Path(config.teacher).resolve() == Path(cache.teacher_location).resolve():
        fixed["teacher"] = config.teacher  # another spelling of its folder
    if config.revision not in (None, teacher.revision):  # a branch or a tag may stand for the cache's commit
        config = config.model_copy(update={"revision": hub_commit(teacher.name, config.revision) or config.revision})
    for name, value in fixed.items():
        if config.given(name) and getattr(config, name) not in (value, None):
            raise TeacherCacheError(
                f"{flag(name)} was fixed at {value!r:.80} when {location} was built. Leave it out, or use --corpus."
            )
    if config.tail not in ("auto", *cache.manifest.tails):
        best = cache.manifest.best_tail
        raise TeacherCacheError(f"{location} has no {config.tail} tail. Use --tail {best}, or build a cache with one.")
    cache.loader(logits=False, attention=config.uses_attention)  # refuses if it has no attention maps
    columns = config.names(Role.COLUMN)
    return fixed if any(getattr(config, name) for name in columns) else fixed | {name: built[name] for name in columns}


def _check_mixable(caches: Mapping[str, TeacherCache], lead: str) -> None:
    """Refuse caches that are the same, or whose tokens differ from those of the `lead`, which the student takes on."""

    def template(cache: TeacherCache) -> object:
        return cache.tokenizer.chat_template or cache.manifest.options["separator"]

    first = caches[lead]
    seen: dict[str, str] = {}
    for location, cache in caches.items():
        twin = seen.setdefault(cache.manifest.identity, location)
        if twin != location:
            raise TeacherCacheError(f"{twin} and {location} are the same cache. Give it once, and weigh it with --mix.")
        if cache.manifest.fingerprints.tokenizer != first.manifest.fingerprints.tokenizer:
            raise TeacherCacheError(
                f"{location} has another tokenizer than {lead}, so they cannot be mixed. Build both with one teacher."
            )
        if location != lead and cache.manifest.rows.conversations and template(cache) != template(first):
            raise TeacherCacheError(
                f"{location} has another chat template than {lead}, and a student is served with only one. "
                "Build both with the same --chat-template and --template-var."
            )
        if not same_teacher(cache.manifest, first.manifest):
            announce(f"{location} is of another teacher than {lead}. The student will learn from both.")


def _parse_mix(mix: str, caches: int) -> list[int]:
    parts = [part.strip() for part in mix.split(",")]
    if len(parts) != caches or not all(re.fullmatch(r"\d{0,9}\.?\d{1,9}", x) and float(x) for x in parts):
        raise TeacherCacheError(
            f"--mix {mix}: expected a weight above 0 for each of {count(caches, 'cache')}, as in 3,1."
        )
    return [int(Fraction(part) * 10**9) for part in parts]  # fractions are too slow to add at every step
