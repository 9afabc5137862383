"""What a run needs of its caches: that they serve its options, and that they can be mixed."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from teachercache.cache.build_options import CacheConfig
from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import same_teacher
from teachercache.errors import TeacherCacheError
from teachercache.model.loading import hub_commit
from teachercache.options import Role, flag
from teachercache.runtime.terminal import announce, count
from teachercache.train.train_options import TrainConfig


def fixed_options(config: TrainConfig, location: str, cache: TeacherCache) -> dict[str, Any]:
    """The options that a cache settled when it was built. Refuses a run that gives others, or needs what it lacks."""
    built, teacher = CacheConfig.absent() | cache.manifest.options, cache.manifest.teacher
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
    if (config.tail == "exact" and not built["exact"]) or (config.tail == "sampled" and not built["samples"]):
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


def parse_mix(mix: str, caches: int) -> list[Fraction]:
    parts = [part.strip() for part in mix.split(",")]
    if len(parts) != caches or not all(re.fullmatch(r"\d{0,9}\.?\d{1,9}", x) and float(x) for x in parts):
        raise TeacherCacheError(
            f"--mix {mix}: expected a weight above 0 for each of {count(caches, 'cache')}, as in 3,1."
        )
    return list(map(Fraction, parts))


def _template(cache: TeacherCache) -> object:
    return cache.tokenizer.chat_template or cache.manifest.options["separator"]
