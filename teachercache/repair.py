"""Rebuilding just the damaged pieces of a cache, from the corpus and the teacher that it was built from."""

from pathlib import Path

from teachercache.build import adopt, write_parts, write_shared
from teachercache.cache import TeacherCache
from teachercache.config import CacheConfig, RepairConfig
from teachercache.errors import TeacherCacheError
from teachercache.plan import Plan
from teachercache.store.destination import Destination
from teachercache.store.parts import part_faults
from teachercache.terminal import say


def repair_cache(location: str | Path, config: RepairConfig | None = None) -> dict[str, str]:
    """Verify, and rebuild each part that has a fault. Gives the faults that it mended, as `verify` does."""
    config, cache = config or RepairConfig(), TeacherCache.open(location, allow_incomplete=True)
    if not (faults := cache.verify()):
        return {}
    destination, manifest = Destination(location), cache.manifest
    files = [file.removeprefix(destination.folder.name("")).split("/") for file in faults]
    in_parts = [int(steps[1]) for steps in files if steps[0] == "parts" and len(steps) > 2]
    corpus = config.corpus or [_found(source.name, location) for source in manifest.sources]
    teacher = config.teacher or _found(manifest.teacher.name, location)
    say(f"Repairing from the teacher {teacher} and the corpus {', '.join(corpus)}.")
    options = manifest.options | config.model_dump(exclude={"corpus"}) | {"teacher": teacher}
    options |= {"layers": options["layers"] or None, "revision": None if config.teacher else manifest.teacher.revision}
    try:
        plan = Plan(corpus, CacheConfig(**options))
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
    """A relative path counts from where the build ran, which is most often the folder that holds the cache."""
    beside = Path(cache).expanduser().absolute().parent / name
    return str(beside) if beside.exists() and not Path(name).exists() else name
