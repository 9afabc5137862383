"""A cache's manifest says what it will hold. Each part's manifest says what that part holds."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, PositiveInt, StringConstraints, ValidationError, model_validator

from teachercache.config import CacheConfig
from teachercache.corpus import RowCounts, SourceSummary
from teachercache.errors import TeacherCacheError
from teachercache.hashes import fingerprint
from teachercache.order import MAX_BLOCK
from teachercache.store.arrays import Encoding, StoredArray
from teachercache.store.folder import DamagedError, Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# What a manifest may claim. A reader sizes its memory and its work by these before it has seen any data.
MAX_BYTES, MAX_VOCAB, MAX_LAYERS, MAX_POSITIONS, MAX_WIDTH = 2**26, 2**22, 2**10, 2**24, 2**20
MAX_BLOCKS, MAX_PARTS, MAX_FILES = 2**26, 2**12, 2**8
# These options say where the inputs are and how to read them. The fingerprints stand in for them.
NOT_STORED = {"teacher", "revision", "allow_pickle", "device", "encoding"}

RECORD_COLUMNS = ("start", "length", "cell_start", "target_start", "source_row")
ArrayName = Literal["records", "input_ids", "slot_ids", "slot_logprobs", "tail", "attention", "hidden"]
# No step of the path starts with a dot, so none leads out of the cache.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class TeacherSummary(BaseModel):
    name: str
    revision: str | None
    vocab_size: PositiveInt = Field(le=MAX_VOCAB)
    layers: PositiveInt = Field(le=MAX_LAYERS)
    attention_layers: tuple[int, ...] = Field(max_length=MAX_LAYERS)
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
    longest: PositiveInt = Field(le=MAX_POSITIONS)
    block_size: PositiveInt = Field(le=MAX_BLOCK)
    part_size: PositiveInt
    arrays: dict[ArrayName, Encoding]
    files: dict[FileName, str] = Field({}, max_length=MAX_FILES)  # the hashes of all files outside the parts

    @model_validator(mode="after")
    def _check_claims(self) -> Self:
        if self.parts > MAX_PARTS or self.sentences > MAX_BLOCKS * self.block_size or self.part_size % self.block_size:
            raise ValueError(f"it may have {MAX_PARTS:,} parts of whole blocks, and {MAX_BLOCKS:,} blocks in all")
        options, teacher = CacheConfig(**self.options), self.teacher
        if fingerprint(options.model_dump(exclude=NOT_STORED)) != fingerprint(self.options):
            raise ValueError("its options are not those of a build")
        slots, layers = options.top_k + options.samples, teacher.attention_layers
        widths = {name: array.row_shape[-1] for name, array in self.arrays.items() if array.row_shape}
        hidden = widths.get("hidden") if options.exact else None
        expected = array_encodings(teacher.vocab_size, slots, hidden, layers, widths.get("attention"))
        if self.arrays != expected or slots > teacher.vocab_size or not set(layers) <= set(range(teacher.layers)):
            raise ValueError("its arrays do not agree with its options and its teacher")
        if widths.get("hidden", 0) > MAX_WIDTH or widths.get("attention", 0) > MAX_LAYERS:
            raise ValueError(f"a teacher may have a width of {MAX_WIDTH:,} and {MAX_LAYERS:,} heads")
        return self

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


def array_encodings(
    vocab_size: int, slots: int, width: int | None, layers: tuple[int, ...], heads: int | None
) -> dict[ArrayName, Encoding]:
    """`width` is that of the hidden states, where they are kept."""
    ids: Literal["uint16", "uint32"] = "uint16" if vocab_size <= 2**16 else "uint32"
    arrays: dict[ArrayName, Encoding] = {
        "records": Encoding(dtype="int64", row_shape=(len(RECORD_COLUMNS),)),
        "input_ids": Encoding(dtype=ids),
        "slot_ids": Encoding(dtype=ids, row_shape=(slots,)),
        "slot_logprobs": Encoding(dtype="float16", row_shape=(slots,)),
        "tail": Encoding(dtype="float32", row_shape=(2,)),
    }
    if width:
        arrays["hidden"] = Encoding(dtype="float16", row_shape=(width,))
    if layers:
        arrays["attention"] = Encoding(dtype="float16", row_shape=(len(layers), heads or 1))
    return arrays


Kind = TypeVar("Kind", Manifest, PartManifest)


def write_manifest(path: Path, manifest: Manifest | PartManifest) -> None:
    content = manifest.model_dump(mode="json")
    path.write_text(json.dumps(content | {"hash": fingerprint(content)}, indent=1) + "\n", encoding="utf-8")


def read_manifest(folder: Folder, file: str, kind: type[Kind]) -> Kind:
    def damaged(fault: str) -> DamagedError:
        if kind is Manifest:  # a repair needs it
            return DamagedError(folder.name(file), fault, "Delete it and run the same `tc cache build` again")
        return DamagedError(folder.name(file), fault)

    def parse(data: bytes) -> Kind:
        if len(data) > MAX_BYTES:
            raise damaged(f"is over {MAX_BYTES:,} bytes, which no manifest is")
        try:
            content = json.loads(data)
            if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                raise TeacherCacheError(
                    f"{folder.location} has format version {content['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade teachercache."
                )
            intact = content.pop("hash", None) == fingerprint(content)
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise damaged("is damaged: it is not a cache's manifest") from None
        if not intact:
            raise damaged("is damaged: it does not match its hash")
        try:
            return kind.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            claim = ".".join(map(str, fault["loc"]))[:80]
            reason = f"{claim}: {fault['msg']}" if claim else fault["msg"].removeprefix("Value error, ")
            raise damaged(f"claims what no cache can hold ({reason})") from None
        except TeacherCacheError as error:
            raise damaged(f"claims what no cache can hold ({str(error)[:200]})") from None

    return folder.decoded(file, 0, MAX_BYTES + 1, None, parse)
