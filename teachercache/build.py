"""Building a cache: claim the destination, then write the parts that it lacks."""

import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch

from teachercache.cache import TeacherCache
from teachercache.config import CacheConfig
from teachercache.errors import TeacherCacheError
from teachercache.hashes import digest
from teachercache.launch import launched
from teachercache.plan import Plan, Sources
from teachercache.sizing import check_room
from teachercache.store.destination import MAX_SHARDS, Destination
from teachercache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest
from teachercache.store.parts import has_part, missing_parts, part_name, write_group
from teachercache.store.teacher_files import HEAD_FILE, TEACHER_FOLDER
from teachercache.terminal import count, duration, progress, say


def build_cache(
    corpus: Sources, out: str | Path, config: CacheConfig | None = None, shard: str = "0/1"
) -> TeacherCache:
    """Build, resume, or do nothing. Shard I/N writes every Nth part; the cache is whole once all N have run.

    Under torchrun the processes share the work, and each returns when all of it is done.
    """
    index, shards = parse_shard(shard)
    destination = Destination(out)
    destination.check_ours()
    build_shard(destination, Plan(corpus, config or CacheConfig()), index, shards)
    return TeacherCache.open(out, allow_incomplete=shards > 1)


def build_shard(destination: Destination, plan: Plan, index: int = 0, shards: int = 1) -> None:
    folder = destination.folder
    resumed = folder.exists(MANIFEST)
    missing = missing_parts(folder, adopt(destination, plan) if resumed else plan.manifest)
    mine = [number for number in missing if number % shards == index]
    check_room(destination, plan, mine, resumed)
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
        say(f"Nothing to do: {'this shard of ' if shards > 1 else ''}{folder.location} is already built.")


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
