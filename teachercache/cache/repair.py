"""Rebuilding just the damaged pieces of a cache, from the corpus and the teacher that it was built from."""

from pathlib import Path

from teachercache.cache.build import adopt, write_parts, write_shared
from teachercache.cache.build_options import CacheConfig, RepairConfig
from teachercache.cache.origins import find_corpus
from teachercache.cache.plan import plan_build
from teachercache.cache.served_caches import check_same_kind
from teachercache.cache.store.destination import Destination
from teachercache.cache.stored import StoredCache
from teachercache.errors import ServerError, TeacherCacheError
from teachercache.runtime.terminal import say


def repair_cache(location: str | Path, config: RepairConfig | None = None) -> dict[str, str]:
    """Verify, and rebuild each part that has a fault. Gives the faults that it fixed, as `verify` does."""
    config = config or RepairConfig()
    cache = StoredCache.open(location, allow_incomplete=True)
    faults = cache.verify()
    if not faults:
        return {}
    destination = Destination(location)
    manifest = cache.manifest
    check_same_kind(destination.folder.location, manifest, config.endpoint)
    corpus = config.corpus or find_corpus(destination.folder, manifest)
    teacher = config.teacher or cache.teacher_location
    say(f"Repairing from the teacher {teacher} and the corpus {', '.join(corpus)}.")
    options = manifest.options | config.model_dump(exclude={"corpus"}) | {"teacher": teacher}
    options["layers"] = options["layers"] or None
    options["revision"] = manifest.teacher.revision if teacher == manifest.teacher.name else None
    try:
        plan = plan_build(corpus, CacheConfig(**options))
    except ServerError:
        raise
    except TeacherCacheError as error:
        raise TeacherCacheError(
            f"{error}\nA repair needs the build's inputs. If they have moved, name them with --corpus and --teacher."
        ) from None
    adopt(destination, plan, "Name the original inputs with --corpus and --teacher.")
    files = {file.removeprefix(destination.folder.name("")) for file in faults}
    if files & manifest.files.keys():
        with destination.locked("manifest"):
            write_shared(destination, plan)
    parts = {int(file.split("/")[1]) for file in files - manifest.files.keys()}
    if parts:
        write_parts(destination, plan, sorted(parts), every_byte=True)
    return faults
