"""Rebuilding just the damaged pieces of a cache, from the corpus and the teacher that it was built from."""

from pathlib import Path

from teachercache.cache.build import adopt, write_parts, write_shared
from teachercache.cache.build_options import CacheConfig, RepairConfig
from teachercache.cache.plan import plan_build
from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import check_same_kind
from teachercache.cache.store.destination import Destination
from teachercache.cache.store.parts import part_faults
from teachercache.errors import ServerError, TeacherCacheError
from teachercache.runtime.terminal import say


def repair_cache(location: str | Path, config: RepairConfig | None = None) -> dict[str, str]:
    """Verify, and rebuild each part that has a fault. Gives the faults that it fixed, as `verify` does."""
    config, cache = config or RepairConfig(), TeacherCache.open(location, allow_incomplete=True)
    if not (faults := cache.verify()):
        return {}
    destination, manifest = Destination(location), cache.manifest
    check_same_kind(destination.folder.location, manifest, config.endpoint)
    files = [file.removeprefix(destination.folder.name("")).split("/") for file in faults]
    in_parts = [int(steps[1]) for steps in files if steps[0] == "parts" and len(steps) > 2]
    corpus = config.corpus or [_found(source.name, location) for source in manifest.sources]
    teacher = config.teacher or _found(manifest.teacher.name, location)
    say(f"Repairing from the teacher {teacher} and the corpus {', '.join(corpus)}.")
    options = manifest.options | config.model_dump(exclude={"corpus"}) | {"teacher": teacher}
    revision = manifest.teacher.revision if teacher == manifest.teacher.name else None
    options |= {"layers": options["layers"] or None, "revision": revision}
    try:
        plan = plan_build(corpus, CacheConfig(**options))
    except ServerError:
        raise
    except TeacherCacheError as error:
        raise TeacherCacheError(
            f"{error}\nA repair needs the build's inputs. Run it in the folder where the build ran, or name them with "
            "--corpus and --teacher."
        ) from None
    adopt(destination, plan, "Name the original inputs with --corpus and --teacher.")
    if len(in_parts) < len(files):
        with destination.locked("manifest"):
            write_shared(destination, plan)

    def damaged(number: int) -> bool:
        return bool(part_faults(destination.folder, manifest, number))

    if in_parts:
        write_parts(destination, plan, sorted(set(in_parts)), damaged)
    return faults


def _found(name: str, cache: str | Path) -> str:
    """Look for a relative path beside the cache too, which is most often where the build ran."""
    beside = Path(cache).expanduser().absolute().parent / name
    return str(beside) if beside.exists() and not Path(name).exists() else name
