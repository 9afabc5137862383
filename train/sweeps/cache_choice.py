"""Which cache each cell of a sweep trains from, and where it lies."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from teachercache.cache.build_options import DEFAULT_BITS, SAMPLED_EPOCHS, CacheConfig
from teachercache.errors import TeacherCacheError
from teachercache.options import Role
from teachercache.runtime.hashes import fingerprint
from teachercache.text.readers.tables import find_sources, read_rows
from teachercache.train.train_options import TrainConfig


def choose_caches(
    corpus: list[str], config: CacheConfig, runs: Sequence[TrainConfig], out: Path | str | None, results: Path
) -> list[tuple[CacheConfig, str]]:
    """The options and the folder of each run's cache, for runs that ask for the same one.

    Where the tail would be only a sample and any run is too long for that, they share a cache with a smooth tail. A run
    that an existing cache serves stays with it, and so does every run of a cache that an earlier release built.
    """
    plain, smooth = (
        (each, str(out or _folder(corpus, each, results)))
        for each in (config, config.model_copy(update={"hidden_bits": DEFAULT_BITS}))
    )
    sampled = config.samples and not (config.attention or config.exact or config.endpoint)
    if not sampled or config.hidden_bits is not None or (out and _is_built_without_bits(out)):
        return [plain] * len(runs)
    long = _are_long(corpus, config, runs)
    if not out and Path(plain[1]).exists():
        return [smooth if each else plain for each in long]
    return [smooth if any(long) or (not out and Path(smooth[1]).exists()) else plain] * len(runs)


def _folder(corpus: list[str], config: CacheConfig, results: Path) -> Path:
    return (
        results / "caches" / f"{Path(config.teacher).name}-{fingerprint([corpus, config.identity(Role.RUNTIME)])[:8]}"
    )


def _is_built_without_bits(out: Path | str) -> bool:
    from teachercache.cache.stored import StoredCache

    with suppress(TeacherCacheError):
        return not StoredCache.open(out, allow_incomplete=True).manifest.options.get("hidden_bits")
    return False


def _are_long(corpus: list[str], config: CacheConfig, runs: Sequence[TrainConfig]) -> list[bool]:
    """Whether each run would see a sampled tail more often than it stays faithful."""
    needs = [math.ceil((run.steps or 0) * run.batch_size / SAMPLED_EPOCHS) for run in runs]  # rows
    most = max((need for need, run in zip(needs, runs, strict=True) if not run.sentences), default=0)
    rows = _count_rows(corpus, config, min(most, config.limit or most))
    return [
        run.uses_logits
        and run.tail in ("auto", "smooth")
        and (run.tail == "smooth" or (run.epochs or 0) > SAMPLED_EPOCHS or (run.sentences or rows) < need)
        for need, run in zip(needs, runs, strict=True)
    ]


def _count_rows(corpus: list[str], config: CacheConfig, most: int) -> int:
    with suppress(TeacherCacheError):  # the build will say what is wrong with the corpus
        sources = (x for location in corpus for x in find_sources(location, whole_files=config.whole_files))
        rows = sources if config.whole_files else (x for each in sources for x in read_rows(each, (), config.encoding))
        return sum(1 for _ in islice(rows, most))
    return most
