"""What differs for the cache of a served teacher: the targets that it can hold, and how its teacher is known again."""

from typing import TYPE_CHECKING, cast

from teachercache.cache.build_options import TOP_K_ONLY, CacheConfig
from teachercache.cache.store.manifest import Manifest, Served
from teachercache.errors import TeacherCacheError
from teachercache.model.loading import public_name
from teachercache.model.served.rankings import alike
from teachercache.options import flag

if TYPE_CHECKING:
    from teachercache.model.served.served_teacher import ServedTeacher

_SERVED = TOP_K_ONLY | {"precision": "auto", "max_memory": None}


def served_options(config: CacheConfig) -> CacheConfig:
    """The options for a server, which gives only a top k. Refuses any that asks for more."""
    for name, value in _SERVED.items():
        if name in config.model_fields_set and getattr(config, name) not in (value, None):
            raise TeacherCacheError(
                f"{flag(name)} needs the teacher on this machine: a server gives only its top k, in its own precision. "
                f"Leave out {flag(name)}, or --endpoint."
            )
    return config.model_copy(update=_SERVED)


def served_summary(teacher: object) -> Served:
    served = cast("ServedTeacher", teacher)
    return Served(server=served.server.dialect.name, model=public_name(served.server.model), signature=served.signature)


def check_same_kind(location: str, manifest: Manifest, endpoint: str | None) -> None:
    """Refuse to mix a server's targets with a local teacher's, before any weights are downloaded."""
    served = manifest.served
    if served and endpoint is None:
        raise TeacherCacheError(
            f"{location} was built from {served.model} on a {served.server} server. Pass --endpoint with its URL."
        )
    if not served and endpoint is not None:
        raise TeacherCacheError(f"{location} was built from a teacher on the same machine. Leave out --endpoint.")


def same_teacher(first: Manifest, second: Manifest) -> bool:
    """Whether two caches are of the same weights. A server shows those only by its values, which vary in rounding."""
    if first.served and second.served:
        return alike(first.served.signature, second.served.signature)
    return first.fingerprints.teacher_weights == second.fingerprints.teacher_weights
