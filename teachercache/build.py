"""Building a cache: claim the destination, then write the parts that it lacks."""

import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from filelock import FileLock
from rich.filesize import decimal

from teachercache.batch import runs_within
from teachercache.cache import HEAD_FILE, TEACHER_FOLDER, TeacherCache
from teachercache.config import CacheConfig
from teachercache.errors import TeacherCacheError
from teachercache.files import digest, remove, staged
from teachercache.hardware import token_budget
from teachercache.plan import Plan
from teachercache.store.folder import Folder
from teachercache.store.manifest import MANIFEST, Manifest, read_manifest, write_manifest
from teachercache.store.parts import missing_parts, part_name, rows_of, write_group
from teachercache.terminal import count, duration, progress, say

LOCKS = ".locks"  # also marks a folder as ours before it has a manifest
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
    """Build, resume, or do nothing. Shard I/N writes every Nth part; the cache is whole once all N have run."""
    index, shards = _parse_shard(shard)
    root = _destination(out)
    plan = Plan(_listed(corpus), config or CacheConfig())
    resumed = (root / MANIFEST).exists()
    missing = missing_parts(Folder(root), _adopt(root, plan)) if resumed else range(plan.manifest.parts)
    mine = [number for number in missing if number % shards == index]
    _check_room(root, plan, mine, 0 if resumed else _head_bytes(plan))
    if not resumed:
        _claim(root, plan)
    if mine:
        _write_parts(root, plan, mine)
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


def free_bytes(out: str | Path) -> int:
    path = Path(out).expanduser().absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def _listed(corpus: Locations) -> Sequence[str | Path]:
    return [corpus] if isinstance(corpus, str | Path) else corpus


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise TeacherCacheError(f"--shard {shard}: expected I/N with I from 0 to N - 1, as in 0/4.")
    return int(match[1]), int(match[2])


def _destination(out: str | Path) -> Path:
    if "://" in str(out):
        raise TeacherCacheError(f"--out {out}: a cache is built in a folder. Build it there, then copy it.")
    root = Path(out).expanduser()
    taken = root.is_file() or (root.is_dir() and any(root.iterdir()))
    if taken and not (root / MANIFEST).exists() and not (root / LOCKS).exists():
        raise TeacherCacheError(f"{out} exists and is not a cache. Choose a new or empty folder for --out.")
    return root


def _adopt(root: Path, plan: Plan) -> Manifest:
    """Go on with the cache that is there, and by its division into parts, if it has the same inputs."""
    manifest = read_manifest(Folder(root), MANIFEST, Manifest)
    if changes := plan.differences_from(manifest):
        raise TeacherCacheError(
            f"{root} was built from other inputs: {'; '.join(changes)}. "
            "Restore them to resume, or choose another --out."
        )
    plan.manifest = manifest
    return manifest


def _claim(root: Path, plan: Plan) -> None:
    """Write all that lies outside the parts, the manifest last. Of several shards, the first to come does it."""
    (root / LOCKS).mkdir(parents=True, exist_ok=True)
    with FileLock(root / LOCKS / "manifest"):
        if (root / MANIFEST).exists():
            _adopt(root, plan)
            return
        for name in ("zarr.json", "parts/zarr.json", TEACHER_FOLDER):  # left by a build that was killed here
            remove(root / name)
        files = {"zarr.json": write_group(root), "parts/zarr.json": write_group(root / "parts")}
        with staged(root / TEACHER_FOLDER) as folder:
            plan.teacher_config.save_pretrained(folder)
            plan.tokenizer.save_pretrained(folder)
        written = sorted(path for path in (root / TEACHER_FOLDER).rglob("*") if path.is_file())
        if "hidden" in plan.manifest.arrays:
            head = plan.teacher.model.head
            tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
            with staged(root / HEAD_FILE) as file:
                file.write_bytes(safetensors.torch.save({name: x.cpu().contiguous() for name, x in tensors.items()}))
            written.append(root / HEAD_FILE)
        plan.manifest.files = files | {path.relative_to(root).as_posix(): digest(path.read_bytes()) for path in written}
        with staged(root / MANIFEST) as file:
            write_manifest(file, plan.manifest)


def _write_parts(root: Path, plan: Plan, numbers: list[int]) -> None:
    manifest, teacher = plan.manifest, plan.teacher
    tokens = {number: int(plan.corpus.lengths[manifest.records_of(number)].sum()) for number in numbers}
    say(f"Writing {len(numbers)} of {count(manifest.parts, 'part')} on {teacher.device} in {teacher.precision}.")
    started, total = time.monotonic(), sum(tokens.values())
    with progress("Caching", total, "tokens") as advance:
        for number in numbers:
            with FileLock(root / LOCKS / str(number)):
                if (root / part_name(number)).exists():  # another process got there first
                    advance(tokens[number])
                    continue
                with staged(root / part_name(number)) as draft:
                    plan.write_part(draft, number, manifest.records_of(number), advance)
    seconds = time.monotonic() - started
    say(f"Cached {count(total, 'token')} in {duration(seconds)}, {total / seconds:,.0f} a second.")


def _check_room(root: Path, plan: Plan, numbers: Sequence[int], extra: int) -> None:
    free = free_bytes(root)
    if not numbers or _bytes(plan, numbers, {}) + extra < free:  # it fits even uncompressed
        return
    if (needed := _bytes(plan, numbers, _trial(plan)[0]) + extra) > free:
        raise TeacherCacheError(
            f"The build needs about {decimal(needed)}, but the disk of {root} has {decimal(free)} free. "
            "Make room, or store less with --no-attention, --layers, --max-length or --limit."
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
