"""Building a cache: claim the destination, then write the parts that it lacks."""

import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from rich.filesize import decimal

from teachercache.batch import runs_within
from teachercache.cache import TeacherCache
from teachercache.config import CacheConfig
from teachercache.environment import launched
from teachercache.errors import TeacherCacheError
from teachercache.files import digest
from teachercache.hardware import token_budget
from teachercache.plan import Plan
from teachercache.store.destination import MAX_SHARDS, Destination
from teachercache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest
from teachercache.store.parts import has_part, missing_parts, part_name, rows_of, write_group
from teachercache.store.teacher_files import HEAD_FILE, TEACHER_FOLDER
from teachercache.terminal import count, duration, progress, say

Locations = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Estimate:
    sentences: int
    tokens: int
    parts: int
    bytes: int
    seconds: float


def build_cache(
    corpus: Locations, out: str | Path, config: CacheConfig | None = None, shard: str = "0/1"
) -> TeacherCache:
    """Build, resume, or do nothing. Shard I/N writes every Nth part; the cache is whole once all N have run.

    Under torchrun the processes share the work, and each returns when all of it is done.
    """
    index, shards = parse_shard(shard)
    destination = Destination(out)
    folder = destination.folder
    destination.check_ours()
    plan = Plan(_listed(corpus), config or CacheConfig())
    resumed = folder.exists(MANIFEST)
    missing = missing_parts(folder, adopt(destination, plan) if resumed else plan.manifest)
    mine = [number for number in missing if number % shards == index]
    _check_room(destination, plan, mine, 0 if resumed else _head_bytes(plan))
    if not resumed:
        with destination.locked("manifest"):  # of several shards, the first to come writes it
            if folder.exists(MANIFEST):
                adopt(destination, plan)
            else:
                _check_found_parts(destination, plan, missing)
                write_shared(destination, plan)
    if shards > 1 and missing:
        destination.note_shards(shards)
    if mine:
        write_parts(destination, plan, _own_first(mine, shards), lambda number: not has_part(folder, number))
    else:
        say(f"Nothing to do: {'this shard of ' if shards > 1 else ''}{out} is already built.")
    return TeacherCache.open(out, allow_incomplete=shards > 1)


def estimate_cache(corpus: Locations, config: CacheConfig | None = None) -> Estimate:
    """Size and time, scaled up from a small build in a temporary folder."""
    plan = Plan(_listed(corpus), config or CacheConfig())
    manifest = plan.manifest
    ratios, tokens_per_second = _trial(plan)
    size = _bytes(plan, range(manifest.parts), ratios) + _head_bytes(plan)
    return Estimate(manifest.sentences, manifest.tokens, manifest.parts, size, manifest.tokens / tokens_per_second)


def adopt(
    destination: Destination, plan: Plan, fix: str = "Restore them to resume, or choose another --out."
) -> Manifest:
    """Go on with the cache that is there, and by its division into parts, if it has the same inputs."""
    manifest = read_manifest(destination.folder, MANIFEST, Manifest)
    if changes := plan.differences_from(manifest):
        raise TeacherCacheError(
            f"{destination.folder.location} was built from other inputs: {'; '.join(changes)}. {fix}"
        )
    plan.manifest = manifest
    return manifest


def write_shared(destination: Destination, plan: Plan) -> None:
    """All that lies outside the parts, the manifest last. The caller holds the manifest's lock."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_group(root)
        write_group(root / "parts")
        plan.teacher_config.save_pretrained(root / TEACHER_FOLDER)
        plan.tokenizer.save_pretrained(root / TEACHER_FOLDER)
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    if "hidden" in plan.manifest.arrays:
        head = plan.teacher.model.head
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        files[HEAD_FILE] = safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()})
    for name, data in files.items():
        with destination.draft(name) as draft:
            draft.write_bytes(data)
    plan.manifest.files = {name: digest(files[name]) for name in sorted(files)}
    with destination.draft(MANIFEST) as draft:
        write_manifest(draft, plan.manifest)


def write_parts(destination: Destination, plan: Plan, numbers: list[int], wanted: Callable[[int], bool]) -> None:
    """Each part that is still `wanted` once its lock is held: another process may have got there first."""
    manifest, teacher = plan.manifest, plan.teacher
    tokens = {number: int(plan.corpus.lengths[manifest.records_of(number)].sum()) for number in numbers}
    rank, ranks, _ = launched()
    where = f"on {teacher.device}" if ranks == 1 else f"with {ranks} ranks on {teacher.device.type}"
    if rank == 0:
        say(f"Writing {len(numbers)} of {count(manifest.parts, 'part')} {where} in {teacher.precision}.")
    started, written = time.monotonic(), 0
    with progress("Caching", sum(tokens.values()), "tokens", show=rank == 0) as advance:
        for number in numbers:
            with destination.locked(str(number)):
                if not wanted(number):
                    advance(tokens[number])
                    continue
                with destination.draft(part_name(number)) as draft:
                    plan.write_part(draft, number, manifest.records_of(number), advance)
                written += tokens[number]
    seconds = time.monotonic() - started
    who = f"Rank {rank}: " * (ranks > 1)
    say(f"{who}Cached {count(written, 'token')} in {duration(seconds)}, {written / seconds:,.0f} a second.")


def _listed(corpus: Locations) -> Sequence[str | Path]:
    return [corpus] if isinstance(corpus, str | Path) else corpus


def parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)
    if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
        raise TeacherCacheError(
            f"--shard {shard}: expected I/N with I from 0 to N - 1 and N up to {MAX_SHARDS:,}, as in 0/4."
        )
    return int(match[1]), int(match[2])


def _own_first(numbers: list[int], shards: int) -> list[int]:
    """A rank's own parts, then the others' from the end, so that a fast rank helps a slow one without a word."""
    rank, ranks, _ = launched()
    own = [number for number in numbers if number // shards % ranks == rank]
    return own + sorted(set(numbers) - set(own), reverse=True)


def _check_found_parts(destination: Destination, plan: Plan, missing: list[int]) -> None:
    """Parts that outlived their manifest are kept, if they are this build's."""
    for number in sorted(set(range(plan.manifest.parts)) - set(missing)):
        file = f"{part_name(number)}/{MANIFEST}"
        if read_manifest(destination.folder, file, PartManifest).cache != plan.manifest.identity:
            raise TeacherCacheError(
                f"{destination.folder.location} holds parts that were built from other inputs. "
                "Use those inputs to restore its manifest, or choose another --out."
            )


def _check_room(destination: Destination, plan: Plan, numbers: Sequence[int], extra: int) -> None:
    free = destination.free_bytes()
    if free is None or not numbers or _bytes(plan, numbers, {}) + extra < free:  # it fits even uncompressed
        return
    if (needed := _bytes(plan, numbers, _trial(plan)[0]) + extra) > free:
        raise TeacherCacheError(
            f"The build needs about {decimal(needed)}, but the disk of {destination.folder.location} has "
            f"{decimal(free)} free. Make room, or store less with --no-attention, --layers, --max-length or --limit."
        )


def _head_bytes(plan: Plan) -> int:
    return plan.teacher.model.head.weight.nbytes if "hidden" in plan.manifest.arrays else 0


def _bytes(plan: Plan, numbers: Sequence[int], ratios: dict[str, float]) -> int:
    manifest, total = plan.manifest, 0.0
    for number in numbers:
        lengths = plan.corpus.lengths[manifest.records_of(number)]
        for name, encoding in manifest.arrays.items():
            total += int(rows_of(name, lengths).sum()) * encoding.row_bytes * ratios.get(name, 1.0)
    return round(total)


def _trial(plan: Plan) -> tuple[dict[str, float], float]:
    """How well each array compresses, and the tokens a second, over the first few batches."""
    lengths = plan.corpus.lengths
    records = next(runs_within(lengths, 2 * token_budget(plan.teacher.device)))
    with tempfile.TemporaryDirectory() as scratch:
        plan.write_part(Path(scratch, "warm-up"), 0, range(1))
        started = time.monotonic()
        part = plan.write_part(Path(scratch, "trial"), 0, range(records.stop))
        seconds = time.monotonic() - started
    encodings = plan.manifest.arrays
    ratios: dict[str, float] = {name: a.bytes / (a.rows * encodings[name].row_bytes) for name, a in part.arrays.items()}
    return ratios, int(lengths[records].sum()) / seconds
