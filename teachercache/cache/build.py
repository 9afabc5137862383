"""Building a cache: claim the destination, then write the parts that it lacks."""

import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch

from teachercache.cache.build_options import CacheConfig
from teachercache.cache.plan import Plan, Sources, plan_build, plan_with
from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import check_same_kind, same_teacher
from teachercache.cache.sizing import check_room
from teachercache.cache.store.destination import MAX_SHARDS, Destination
from teachercache.cache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest
from teachercache.cache.store.parts import has_part, missing_parts, part_name, write_group
from teachercache.cache.store.teacher_files import HEAD_FILE, TEACHER_FOLDER
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, with_inputs_found
from teachercache.model.teacher import Teacher
from teachercache.model.text_settings import generation_config_for, load_generation_config
from teachercache.runtime.hashes import digest
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import announce, count, duration, progress, say
from teachercache.storage.work import Inputs, check_same_inputs
from teachercache.text.sequences import Sequences


def build_cache(
    corpus: Sources,
    out: str | Path,
    config: CacheConfig | None = None,
    shard: str = "0/1",
    results: str | Path = "results",
) -> TeacherCache:
    """Build, resume, or do nothing. Shard I/N writes every Nth part; the cache is whole once all N have run.

    Under torchrun the processes share the work, and each returns when all of it is done.
    """
    index, shards = parse_shard(shard)
    destination, config = Destination(out), with_inputs_found(config or CacheConfig(), results)
    build_shard(destination, plan_for(destination, corpus, config), index, shards)
    return TeacherCache.open(out, allow_incomplete=shards > 1)


def write_cache(
    teacher: Teacher, source: ModelSource, sequences: Sequences, out: str | Path, config: CacheConfig
) -> TeacherCache:
    """As `build_cache`, for a teacher that is loaded and a corpus that is read. It keeps the maps that it is given."""
    destination = Destination(out)
    destination.check_ours()
    build_shard(destination, plan_with(teacher, source, sequences, config))
    return TeacherCache.open(out)


def check_destination(destination: Destination, config: CacheConfig) -> None:
    """Refuse a folder that this build could not go on in, before any weights are downloaded."""
    destination.check_ours()
    if destination.folder.exists(MANIFEST):
        manifest = read_manifest(destination.folder, MANIFEST, Manifest)
        check_same_kind(destination.folder.location, manifest, config.endpoint)


def plan_for(destination: Destination, corpus: Sources, config: CacheConfig) -> Plan:
    check_destination(destination, config)
    return plan_build(corpus, config)


def build_shard(destination: Destination, plan: Plan, index: int = 0, shards: int = 1) -> None:
    folder = destination.folder
    resumed = folder.exists(MANIFEST)
    missing = missing_parts(folder, adopt(destination, plan) if resumed else plan.manifest)
    mine = [number for number in missing if number % shards == index]
    check_room(destination, plan, mine, resumed)
    if not resumed:
        destination.mark()
        with destination.locked("manifest"):  # of several shards, the first to come writes it
            if folder.exists(MANIFEST):
                adopt(destination, plan)
            elif _foreign_parts(destination, plan):
                raise TeacherCacheError(
                    f"{folder.location} holds parts that were built from other inputs. "
                    "Use those inputs to restore its manifest, or choose another --out."
                )
            else:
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
    names, then, now = [source.name for source in plan.manifest.sources], manifest.teacher, plan.manifest.teacher
    if then.name == now.name and then.revision and now.revision not in (None, then.revision):
        fix += f" It was built from another commit of {then.name}: pass --revision {then.revision} to load that."
    if manifest.upgrade_step:
        fix += f" {manifest.upgrade_step}"
    if same_teacher(manifest, plan.manifest):
        plan.manifest.fingerprints.teacher_weights = manifest.fingerprints.teacher_weights
    elif manifest.served:
        fix += f" The server does not give the values that {manifest.served.model} gave: serve the same weights."
    for inputs in (partial(_inputs, names), _tokens):  # other tokens are worth naming only if nothing explains them
        check_same_inputs(destination.folder.location, CacheConfig, inputs(manifest), inputs(plan.manifest), fix)
    plan.manifest = manifest
    return manifest


def write_shared(destination: Destination, plan: Plan) -> None:
    """Write all that lies outside the parts, the manifest last. The caller holds the manifest's lock."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_group(root)
        write_group(root / "parts")
        plan.source.config.save_pretrained(root / TEACHER_FOLDER)
        plan.source.tokenizer.save_pretrained(root / TEACHER_FOLDER)
        settings = load_generation_config(plan.source.name, plan.source.revision)
        generation_config_for(plan.corpus.layout, settings).save_pretrained(root / TEACHER_FOLDER)
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    if head := plan.teacher_pass.stored_head():
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        files[HEAD_FILE] = safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()})
    for name, data in files.items():
        with destination.draft(name) as draft:
            draft.write_bytes(data)
    plan.manifest.files = {name: digest(files[name]) for name in sorted(files)}
    with destination.draft(MANIFEST) as draft:
        write_manifest(draft, plan.manifest)


def write_parts(destination: Destination, plan: Plan, numbers: list[int], wanted: Callable[[int], bool]) -> None:
    """Write each part that is still `wanted` once its lock is held: another process may have got there first."""
    manifest, teacher = plan.manifest, plan.teacher_pass.teacher
    tokens = {number: int(plan.corpus.lengths[manifest.records_of(number)].sum()) for number in numbers}
    rank, ranks, _ = launched()
    where = f"on {teacher.device}" if ranks == 1 else f"with {ranks} ranks on {teacher.device.type}"
    where = (
        f"from {served.model} on {served.server}" if (served := manifest.served) else f"{where} in {teacher.precision}"
    )
    announce(f"Writing {len(numbers)} of {count(manifest.parts, 'part')} {where}.")
    started, written = time.monotonic(), 0
    with progress("Caching", sum(tokens.values()), "tokens") as advance:
        for number in numbers:
            with destination.locked(str(number)):
                if not wanted(number):
                    advance(tokens[number])
                    continue
                with destination.draft(part_name(number)) as draft:
                    plan.teacher_pass.write_part(
                        draft, manifest, number, plan.corpus, manifest.records_of(number), advance
                    )
                written += tokens[number]
    seconds = time.monotonic() - started
    who = f"Rank {rank}: " if ranks > 1 else ""
    say(f"{who}Cached {count(written, 'token')} in {duration(seconds)}, {written / seconds:,.0f} a second.")


def parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)
    if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
        raise TeacherCacheError(
            f"--shard {shard}: expected I/N with I from 0 to N - 1 and N up to {MAX_SHARDS:,}, as in 0/4."
        )
    return int(match[1]), int(match[2])


def _own_first(numbers: list[int], shards: int) -> list[int]:
    """Order the parts: a rank's own, then the others' from the end, so that a fast rank helps a slow one."""
    rank, ranks, _ = launched()
    own = [number for number in numbers if number // shards % ranks == rank]
    return own + sorted(set(numbers) - set(own), reverse=True)


def _foreign_parts(destination: Destination, plan: Plan) -> bool:
    """Whether parts that outlived their manifest belong to another build than this one."""
    found = set(range(plan.manifest.parts)) - set(missing_parts(destination.folder, plan.manifest))
    parts = (read_manifest(destination.folder, f"{part_name(n)}/{MANIFEST}", PartManifest) for n in sorted(found))
    return any(part.cache != plan.manifest.identity for part in parts)


def _inputs(names: list[str], manifest: Manifest) -> Inputs:
    """What a cache is built from, with its corpus files under today's `names`."""
    prints, files = manifest.fingerprints, zip(names, manifest.sources, strict=False)
    fingerprints = {
        "the number of corpus files": len(manifest.sources),
        "the teacher's checkpoint": prints.teacher_weights,
        "the teacher's config": prints.teacher_config,
        "the teacher's tokenizer": prints.tokenizer,
    }
    return Inputs(manifest.options, fingerprints | {f"the corpus file {name}": file.hash for name, file in files})


def _tokens(manifest: Manifest) -> Inputs:
    return Inputs(
        {}, {"the way that the tokenizer or its chat template splits the corpus": manifest.fingerprints.tokens}
    )
