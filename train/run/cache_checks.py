"""What a run needs of its caches: that they serve its options, and that they can be mixed."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from teachercache.cache.build_options import DEFAULT_BITS, SAMPLED_EPOCHS, CacheConfig
from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import same_teacher
from teachercache.errors import TeacherCacheError
from teachercache.model.loading import hub_commit
from teachercache.options import Role, flag
from teachercache.runtime.terminal import announce, count
from teachercache.train.losses.distillation import term_names
from teachercache.train.run.feed import Feed
from teachercache.train.train_options import ResolvedConfig, TrainConfig


def fixed_options(config: TrainConfig, location: str, cache: TeacherCache) -> dict[str, Any]:
    """The options that a cache settled when it was built. Refuses a run that gives others, or needs what it lacks."""
    built, teacher = CacheConfig(**cache.manifest.options).model_dump(), cache.manifest.teacher
    fixed = {name: built[name] for name in sorted(config.names(Role.LAYOUT))}
    fixed |= {"teacher": teacher.name, "revision": teacher.revision}
    if config.revision not in (None, teacher.revision) and (commit := hub_commit(teacher.name, config.revision)):
        config = config.model_copy(update={"revision": commit})  # a branch or a tag may stand for the cache's commit
    for name, value in fixed.items():
        if config.given(name) and getattr(config, name) not in (value, None):
            raise TeacherCacheError(
                f"{flag(name)} was fixed at {value!r:.80} when {location} was built. Leave it out, or use --corpus."
            )
    best = cache.manifest.best_tail
    if config.tail not in ("auto", *cache.manifest.tails):
        raise TeacherCacheError(f"{location} has no {config.tail} tail. Use --tail {best}, or build a cache with one.")
    cache.loader(logits=False, attention=config.uses_attention)  # refuses if it has no attention maps
    columns = config.names(Role.COLUMN)
    return fixed if any(getattr(config, name) for name in columns) else fixed | {name: built[name] for name in columns}


def check_mixable(caches: Mapping[str, TeacherCache], lead: str) -> None:
    """Refuse caches whose tokens differ, or that are the same. The student takes its template from the `lead`."""
    first, seen = caches[lead], dict[str, str]()
    for location, cache in caches.items():
        prints = cache.manifest.fingerprints
        if (twin := seen.setdefault(cache.manifest.identity, location)) != location:
            raise TeacherCacheError(f"{twin} and {location} are the same cache. Give it once, and weigh it with --mix.")
        if prints.tokenizer != first.manifest.fingerprints.tokenizer:
            raise TeacherCacheError(
                f"{location} has another tokenizer than {lead}, so they cannot be mixed. Build both with one teacher."
            )
        if not same_teacher(cache.manifest, first.manifest):
            announce(f"Warning: {location} is of another teacher than {lead}. The student will learn from both.")
        if location != lead and cache.manifest.rows.conversations and _template(cache) != _template(first):
            announce(f"Warning: {location} has another chat template than {lead}, whose template the student gets.")


def estimated_metrics(config: TrainConfig, train: Feed, validation: Feed | None) -> list[str]:
    """The metrics that come from a sample: of the teacher's tail, or of the student's vocabulary."""
    sampled = config.uses_logits and "sampled" in train.tails(config.tail)
    terms = [name for name in term_names(config) if name != "attention_loss"]
    names = terms if config.sampled_softmax else ["loss", "logit_kl"] if sampled else []
    if validation and validation.shape and "sampled" in validation.tails():
        names += ["val_loss", "val_logit_kl"] if config.uses_logits else ["val_logit_kl"]
    return names


def warn_of_long_use(config: ResolvedConfig, train: Feed) -> None:
    locations = [config.from_cache] if isinstance(config.from_cache, str) else config.from_cache or []
    uses = zip(locations, train.tails(config.tail), train.epochs(config.steps, config.batch_size), strict=False)
    for (location, tail, epochs), best in zip(uses, train.tails(), strict=False):
        if config.uses_logits and config.alpha_logits and tail == "sampled" and epochs > SAMPLED_EPOCHS:
            fix = f"Build a cache with --hidden-bits {DEFAULT_BITS}" if best == "sampled" else "Leave out --tail"
            announce(
                f"Warning: this run takes {round(epochs, 1):,g} epochs of {location}, whose sampled tail stays "
                f"faithful for about {SAMPLED_EPOCHS}. The student will learn the sample by heart, and logit_kl will "
                f"look better than it is. {fix}."
            )


def parse_mix(mix: str, caches: int) -> list[Fraction]:
    parts = [part.strip() for part in mix.split(",")]
    if len(parts) != caches or not all(re.fullmatch(r"\d{0,9}\.?\d{1,9}", x) and float(x) for x in parts):
        raise TeacherCacheError(
            f"--mix {mix}: expected a weight above 0 for each of {count(caches, 'cache')}, as in 3,1."
        )
    return list(map(Fraction, parts))


def _template(cache: TeacherCache) -> object:
    return cache.tokenizer.chat_template or cache.manifest.options["separator"]
