"""Building and repairing a cache: claim the destination, then write the parts that it lacks."""

import re
import tempfile
import time
from pathlib import Path

import safetensors.torch
from transformers import GenerationConfig

from teachercache.cache.build_options import CacheConfig, RepairConfig
from teachercache.cache.origins import find_corpus, note_origins
from teachercache.cache.plan import Plan, Sources, plan_build, plan_with
from teachercache.cache.reader import TeacherCache
from teachercache.cache.served_caches import check_same_kind, same_teacher
from teachercache.cache.sizing import check_room
from teachercache.cache.store.destination import MAX_SHARDS, Destination
from teachercache.cache.store.folder import DamagedError
from teachercache.cache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest
from teachercache.cache.store.parts import GROUP, missing_parts, part_faults, part_name
from teachercache.cache.store.teacher_files import HEAD_FILE, TEACHER_FOLDER
from teachercache.cache.stored import StoredCache, check_options
from teachercache.cache.task_teacher import TaskTeacher
from teachercache.errors import ServerError, TeacherCacheError
from teachercache.model.finding import ModelSource, with_inputs_found
from teachercache.model.model_files import hide_local_paths, save_tokenizer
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
    """Build, resume, mend or do nothing. Shard I/N writes every Nth part; the cache is whole once all N have run.

    Under torchrun the processes share the work, and each returns when all of it is done.
    """
    index, shards = parse_shard(shard)
    destination = Destination(out)
    plan = plan_for(destination, corpus, with_inputs_found(config or CacheConfig(), results))
    build_shard(destination, plan, index, shards)
    return TeacherCache.open(out, allow_incomplete=shards > 1)


def write_cache(
    teacher: Teacher, source: ModelSource, sequences: Sequences, out: str | Path, config: CacheConfig
) -> TeacherCache:
    """As `build_cache`, for a teacher that is loaded and a corpus that is read.

    The teacher settles the precision and which attention maps there are, and the sequences settle the text's options.
    """
    destination = Destination(out)
    build_shard(destination, plan_with(teacher, source, sequences, with_stored_choices(destination, config)))
    return TeacherCache.open(out)


def plan_for(destination: Destination, corpus: Sources, config: CacheConfig) -> Plan:
    return plan_build(corpus, with_stored_choices(destination, config))


def with_stored_choices(destination: Destination, config: CacheConfig) -> CacheConfig:
    """Where the options leave a choice to the build, take the one that the cache at the destination was built with."""
    manifest = destination.manifest()
    if manifest is None:
        return config
    check_options(destination.folder, manifest)
    check_same_kind(destination.folder.location, manifest, config.endpoint)
    stored = manifest.options
    choices = {name: stored[name] for name in {"max_length", "long_rows"} & stored.keys() if not config.given(name)}
    if config.precision == "auto":
        choices["precision"] = stored["precision"]
    if config.hidden_bits is None and config.exact == stored["exact"]:
        choices["hidden_bits"] = stored["hidden_bits"]
    if config.attention is None and config.layers is None:
        choices["attention"] = bool(manifest.teacher.attention_layers)
        if 0 < len(manifest.teacher.attention_layers) < manifest.teacher.layers:
            choices["layers"] = stored["layers"]
    return config.model_copy(update=choices)


def build_shard(destination: Destination, plan: Plan, index: int = 0, shards: int = 1) -> None:
    folder = destination.folder
    begun = adopt(destination, plan)
    missing = set(missing_parts(folder, plan.manifest))
    mine = range(index, plan.manifest.parts, shards)
    damaged = [number for number in mine if number not in missing and part_faults(folder, plan.manifest, number)]
    to_write = sorted(missing.intersection(mine).union(damaged))
    check_room(destination, plan, to_write, begun)
    if not begun or folder.faults(plan.manifest.files):
        destination.mark()
        with destination.locked("manifest"):  # of several processes, the first to come writes it
            if not adopt(destination, plan):
                _check_orphaned_parts(destination, plan.manifest)
                write_shared(destination, plan)
            elif faults := folder.faults(plan.manifest.files):
                say(f"{faults[0].file} {faults[0].fault}. Writing the teacher's files again.")
                write_shared(destination, plan)
    note_origins(folder, plan.manifest, plan.teacher_name, [source.name for source in plan.corpus.sources])
    if shards > 1 and missing:
        destination.note_shards(shards)
    if damaged:
        say(f"{folder.location} has {count(len(damaged), 'damaged part')}, starting with {part_name(damaged[0])}.")
    if to_write:
        # A rank takes its own parts first, then the others' from the end, so that a fast rank helps a slow one.
        rank, ranks, _ = launched()
        own = [number for number in to_write if number // shards % ranks == rank]
        write_parts(destination, plan, own + sorted(set(to_write) - set(own), reverse=True))
    else:
        say(f"Nothing to do: {'this shard of ' if shards > 1 else ''}{folder.location} is already built.")


def adopt(destination: Destination, plan: Plan, fix: str = "Restore them to resume, or choose another --out.") -> bool:
    """Whether a cache is there. If so, the plan goes on with its parts, or is refused if it has other inputs."""
    stored = destination.manifest()
    if stored is None:
        return False
    planned = plan.manifest
    commit = stored.teacher.revision
    if stored.teacher.name == planned.teacher.name and commit and planned.teacher.revision not in (None, commit):
        fix += f" It was built from another commit of {stored.teacher.name}: pass --revision {commit} to load that."
    if stored.upgrade_step:
        fix += f" {stored.upgrade_step}"
    if same_teacher(stored, planned):
        planned.fingerprints.teacher_weights = stored.fingerprints.teacher_weights
    elif stored.served:
        fix += f" The server does not give the values that {stored.served.model} gave: serve the same weights."

    def inputs(manifest: Manifest) -> Inputs:
        fingerprints = {
            "the number of corpus files": len(manifest.sources),
            "the teacher's checkpoint": manifest.fingerprints.teacher_weights,
            "the key of --mark": manifest.fingerprints.mark,
            "the teacher's config": manifest.fingerprints.teacher_config,
            "the teacher's tokenizer": manifest.fingerprints.tokenizer,
        }
        for today, source in zip(plan.corpus.sources, manifest.sources, strict=False):
            fingerprints[f"the corpus file {today.name}"] = source.hash
        return Inputs(manifest.options, fingerprints)

    def tokens(manifest: Manifest) -> Inputs:
        what = "the way that the tokenizer or its chat template splits the corpus"
        return Inputs({}, {what: manifest.fingerprints.tokens})

    for compared in (inputs, tokens):  # other tokens are worth naming only if nothing explains them
        check_same_inputs(destination.folder.location, CacheConfig, compared(stored), compared(planned), fix)
    # If the manifest has to be written again, it gets today's format and names.
    today = {name: getattr(planned, name) for name in ("format_version", "teacher", "served", "sources")}
    plan.manifest = stored.model_copy(update=today)
    return True


def write_shared(destination: Destination, plan: Plan) -> None:
    """Write all that lies outside the parts, the manifest last. The caller holds the manifest's lock."""
    files = {"zarr.json": GROUP, "parts/zarr.json": GROUP}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, TEACHER_FOLDER)
        plan.source.config.save_pretrained(root)
        save_tokenizer(plan.source.tokenizer, root)
        settings = load_generation_config(plan.source.name, plan.source.revision)
        if isinstance(plan.teacher_pass.teacher, TaskTeacher):
            # Its student is scored greedily, and must be served so. A top k of 1 also reaches a GGUF file.
            settings = GenerationConfig(do_sample=True, top_k=1)
        generation_config_for(plan.corpus.layout, settings).save_pretrained(root)
        hide_local_paths(root)
        files |= {path.relative_to(scratch).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    if head := plan.teacher_pass.stored_head():
        tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
        files[HEAD_FILE] = safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()})
    for name, data in files.items():
        with destination.draft(name) as draft:
            draft.write_bytes(data)
    plan.manifest.files = {name: digest(files[name]) for name in sorted(files)}
    with destination.draft(MANIFEST) as draft:
        write_manifest(draft, plan.manifest)


def write_parts(destination: Destination, plan: Plan, numbers: list[int], every_byte: bool = False) -> None:
    """Write each part that still has a fault once its lock is held: another process may have got there first."""
    manifest = plan.manifest
    teacher = plan.teacher_pass.teacher
    rank, ranks, _ = launched()
    if manifest.served:
        where = f"from {manifest.served.model} on {manifest.served.server}"
    elif ranks > 1:
        where = f"with {ranks} ranks on {teacher.device.type} in {teacher.precision}"
    else:
        where = f"on {teacher.device} in {teacher.precision}"
    announce(f"Writing {len(numbers)} of {count(manifest.parts, 'part')} {where}.")
    started = time.monotonic()
    written = 0
    with progress("Caching", plan.tokens_in(numbers), "tokens") as advance:
        for number in numbers:
            with destination.locked(str(number)):
                if not part_faults(destination.folder, manifest, number, every_byte):
                    advance(plan.tokens_in([number]))
                    continue
                records = manifest.records_of(number)
                with destination.draft(part_name(number)) as draft:
                    plan.teacher_pass.write_part(draft, manifest, number, plan.corpus, records, advance)
                written += plan.tokens_in([number])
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


def _check_orphaned_parts(destination: Destination, manifest: Manifest) -> None:
    """Parts that outlived their manifest are kept, so they must belong to this build."""
    folder = destination.folder
    for number in set(range(manifest.parts)).difference(missing_parts(folder, manifest)):
        try:
            part = read_manifest(folder, f"{part_name(number)}/{MANIFEST}", PartManifest)
        except DamagedError:
            continue
        if part.cache != manifest.identity:
            raise TeacherCacheError(
                f"{folder.location} holds parts that were built from other inputs. "
                "Use those inputs to restore its manifest, or choose another --out."
            )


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
