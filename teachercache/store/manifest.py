"""A cache's manifest says what it will hold, and never changes. Each part's manifest says what that part holds."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, PositiveInt, StringConstraints, ValidationError

from teachercache.corpus import RowCounts, SourceSummary
from teachercache.errors import TeacherCacheError
from teachercache.files import fingerprint
from teachercache.store.arrays import Encoding, StoredArray
from teachercache.store.folder import DamagedError, Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

ArrayName = Literal["records", "input_ids", "slot_ids", "slot_logprobs", "tail", "attention", "hidden"]
# No step of the path starts with a dot, so none leads out of the cache.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class TeacherSummary(BaseModel):
    name: str
    revision: str | None
    vocab_size: PositiveInt
    layers: PositiveInt
    attention_layers: tuple[int, ...]
    logit_scale: float
    logit_softcap: float | None


class Fingerprints(BaseModel):
    teacher_weights: str
    teacher_config: str
    tokenizer: str
    tokens: str


class Manifest(BaseModel):
    format: Literal["teachercache"] = "teachercache"
    format_version: int = FORMAT_VERSION
    written_by: str
    options: dict[str, Any]  # resolved; only those that change what is stored
    teacher: TeacherSummary
    fingerprints: Fingerprints
    sources: list[SourceSummary]
    rows: RowCounts
    sentences: PositiveInt
    tokens: PositiveInt
    longest: PositiveInt
    block_size: PositiveInt
    part_size: PositiveInt
    arrays: dict[ArrayName, Encoding]
    files: dict[FileName, str] = {}  # the hashes of all files outside the parts

    @property
    def parts(self) -> int:
        return -(-self.sentences // self.part_size)

    @property
    def identity(self) -> str:
        """Equal for caches that hold the same records, wherever they and their inputs lie."""
        return fingerprint([self.options, self.fingerprints.model_dump(), [source.hash for source in self.sources]])

    def records_of(self, part: int) -> range:
        return range(part * self.part_size, min((part + 1) * self.part_size, self.sentences))


class PartManifest(BaseModel):
    cache: str  # the identity of the cache that it belongs to
    part: int
    top_mass: float  # summed over its positions
    group_hash: str
    arrays: dict[ArrayName, StoredArray]


Kind = TypeVar("Kind", Manifest, PartManifest)


def write_manifest(path: Path, manifest: Manifest | PartManifest) -> None:
    content = manifest.model_dump(mode="json")
    path.write_text(json.dumps(content | {"hash": fingerprint(content)}, indent=1) + "\n", encoding="utf-8")


def read_manifest(folder: Folder, file: str, kind: type[Kind]) -> Kind:
    try:
        content = json.loads(folder.read(file))
        if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise TeacherCacheError(
                f"{folder.location} has format version {content['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade teachercache."
            )
        if content.pop("hash", None) == fingerprint(content):
            return kind.model_validate(content)
    except (ValueError, ValidationError, AttributeError, TypeError, RecursionError):
        raise DamagedError(folder.name(file), "is damaged: it is not a cache's manifest") from None
    raise DamagedError(folder.name(file), "is damaged: it does not match its hash")
