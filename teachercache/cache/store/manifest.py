"""A cache's manifest says what it will hold. Each part's manifest says what that part holds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, StringConstraints, ValidationError, model_validator

from teachercache.batches.order import MAX_BLOCK
from teachercache.batches.token_arrays import IDS, TOKEN_ARRAYS
from teachercache.cache.store.arrays import Encoding, StoredArray
from teachercache.cache.store.folder import Folder
from teachercache.errors import TeacherCacheError
from teachercache.runtime.hashes import fingerprint
from teachercache.storage.migrations import read_manifest_fields
from teachercache.storage.seals import is_sealed, sealed_json
from teachercache.text.tallies import RowCounts, SourceSummary

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
# What a manifest may claim. A reader sizes its memory and its work by these before it has seen any data.
MAX_BYTES = 2**26
MAX_LAYERS = 2**10  # and heads
MAX_WIDTH = 2**20
MAX_BLOCKS = 2**26
MAX_PARTS = 2**12

RECORD_COLUMNS = ("start", "length", "cell_start", "target_start", "source_row")
# No step of the path starts with a dot, so none leads out of the cache.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class TeacherSummary(BaseModel):
    name: str
    local: bool = False  # whether the name is only the last name of a folder
    revision: str | None
    vocab_size: PositiveInt = Field(le=2**22)
    layers: PositiveInt = Field(le=MAX_LAYERS)
    attention_layers: tuple[int, ...] = Field(max_length=MAX_LAYERS)
    logit_scale: float
    logit_softcap: float | None


class Served(BaseModel):
    """The server that gave a cache's targets. Its URL is not kept, since a cache may be shared."""

    server: str
    model: str  # the teacher's name there
    signature: list[FiniteFloat] = Field(max_length=2**10)  # its log-probabilities for a fixed text


class Fingerprints(BaseModel):
    teacher_weights: str
    teacher_config: str
    tokenizer: str
    tokens: str
    mark: str | None = None


class _TargetOptions(BaseModel, strict=True):
    """The options that readers look up, and that the arrays must agree with."""

    top_k: int
    samples: int
    exact: bool
    hidden_bits: Literal[0, 2, 4, 8]
    layers: str
    precision: str


class Manifest(BaseModel):
    format: Literal["teachercache"] = "teachercache"
    format_version: int = FORMAT_VERSION
    written_by: str
    identity: str = ""  # equal for caches that hold the same records, wherever they and their inputs lie
    upgrade_step: str | None = None  # what a migration advises if today's code cannot build these records again
    options: dict[str, Any]  # the identity of the build's options, resolved
    teacher: TeacherSummary
    served: Served | None = None
    fingerprints: Fingerprints
    sources: list[SourceSummary]
    rows: RowCounts
    sentences: PositiveInt
    tokens: PositiveInt
    longest: PositiveInt = Field(le=2**24)
    block_size: PositiveInt = Field(le=MAX_BLOCK)
    part_size: PositiveInt
    arrays: dict[str, Encoding]
    files: dict[FileName, str] = Field({}, max_length=2**8)  # the hashes of all files outside the parts

    @model_validator(mode="after")
    def _check_claims(self) -> Self:
        if self.parts > MAX_PARTS or self.sentences > MAX_BLOCKS * self.block_size or self.part_size % self.block_size:
            raise ValueError(f"it may have {MAX_PARTS:,} parts of whole blocks, and {MAX_BLOCKS:,} blocks in all")
        options = _TargetOptions(**self.options)
        teacher = self.teacher
        layers = teacher.attention_layers
        slots = options.top_k + options.samples
        widths = {name: array.row_shape[-1] for name, array in self.arrays.items() if array.row_shape}
        shapes: dict[str, tuple[int, ...]] = {name: (widths[name],) for name in TOKEN_ARRAYS if name in widths}
        shapes |= {"slot_ids": (slots,), "slot_logprobs": (slots,), "tail": (2,)}
        if "target_mask" in self.arrays:
            shapes["target_mask"] = ()
        if layers:
            shapes["attention"] = len(layers), widths.get("attention", 1)
        hidden = options.exact, bool(options.hidden_bits)
        agree = hidden == ("hidden" in shapes, "hidden_codes" in shapes) and not all(hidden)
        expected = array_encodings(teacher.vocab_size, shapes) if agree else None
        if self.arrays != expected or slots > teacher.vocab_size or not set(layers) <= set(range(teacher.layers)):
            raise ValueError("its arrays do not agree with its options and its teacher")
        widest = max(widths.get(name, 0) for name in TOKEN_ARRAYS)
        if widest > max(MAX_WIDTH, slots) or widths.get("attention", 0) > MAX_LAYERS:
            raise ValueError(f"a teacher may have a width of {MAX_WIDTH:,} and {MAX_LAYERS:,} heads")
        if not self.identity:
            sources = [source.hash for source in self.sources]
            self.identity = fingerprint([self.options, self.fingerprints.model_dump(exclude_none=True), sources])
        return self

    @property
    def parts(self) -> int:
        return -(-self.sentences // self.part_size)

    @property
    def tails(self) -> list[str]:
        """The forms in which the cache can give the tokens outside the top k, the most exact first."""
        needs = {"exact": "exact", "smooth": "hidden_bits", "sampled": "samples"}
        return [*(tail for tail, option in needs.items() if self.options.get(option)), "bucket", "drop"]

    @property
    def best_tail(self) -> str:
        return self.tails[0]

    @property
    def head_width(self) -> int | None:
        """The width of the stored head, if there is one."""
        if bits := self.options["hidden_bits"]:
            return (self.arrays["hidden_codes"].row_shape[0] - 2) * 8 // bits
        return self.arrays["hidden"].row_shape[0] if self.options["exact"] else None

    @property
    def settings(self) -> dict[str, Any]:
        """The corpus and the options, by their keys in a sweep's file."""
        corpus = "+".join(Path(source.name).name for source in self.sources)
        return {"corpus": corpus} | {f"cache.{name}": value for name, value in self.options.items()}

    def records_of(self, part: int) -> range:
        return range(part * self.part_size, min((part + 1) * self.part_size, self.sentences))


class PartManifest(BaseModel):
    cache: str  # the identity of the cache that it belongs to
    part: int
    top_mass: float  # summed over the positions that have a target
    targets: int | None = None  # how many do, where not all
    group_hash: str
    arrays: dict[str, StoredArray]


def array_encodings(vocab_size: int, row_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Encoding]:
    """The arrays of a cache whose other arrays have these row shapes."""
    dtypes = {"records": "int64", "input_ids": IDS, "target_mask": "bool", **TOKEN_ARRAYS, "attention": "float16"}
    shapes = {"records": (len(RECORD_COLUMNS),), "input_ids": (), **row_shapes}
    ids = "uint16" if vocab_size <= 2**16 else "uint32"
    return {
        name: Encoding.model_validate({"dtype": ids if dtype == IDS else dtype, "row_shape": shapes[name]})
        for name, dtype in dtypes.items()
        if name in shapes
    }


Kind = TypeVar("Kind", Manifest, PartManifest)


def write_manifest(path: Path, manifest: Manifest | PartManifest) -> None:
    path.write_bytes(sealed_json(manifest.model_dump(mode="json"), MANIFEST))


def read_manifest(folder: Folder, file: str, kind: type[Kind]) -> Kind:
    def damaged(fault: str) -> TeacherCacheError:
        if kind is not Manifest:
            return folder.damaged(file, fault)
        if folder.is_ours():
            return folder.damaged(file, fault, "Run the same `tc cache build` again")  # a repair needs a sound one
        return TeacherCacheError(
            f"{folder.location} is not a cache: teachercache did not write its {file}. Check the path."
        )

    def parse(data: bytes) -> Kind:
        if len(data) > MAX_BYTES:
            raise damaged(f"is over {MAX_BYTES:,} bytes, which no manifest is")
        claimed = re.search(rb'"format_version":\s*(\d{1,9})', data)
        version = int(claimed[1]) if claimed else FORMAT_VERSION
        try:
            content = read_manifest_fields(data, MANIFEST)
        except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
            if version <= FORMAT_VERSION or is_sealed(data):  # a newer format may be hashed in another way
                raise damaged("is damaged: it does not match its hash") from None
        if version > FORMAT_VERSION:
            raise TeacherCacheError(
                f"{folder.location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade teachercache."
            )
        try:
            return kind.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            claim = ".".join(map(str, fault["loc"]))[:80]
            reason = f"{claim}: {fault['msg']}" if claim else fault["msg"].removeprefix("Value error, ")
            raise damaged(f"is invalid ({reason})") from None

    return folder.decoded(file, 0, MAX_BYTES + 1, None, parse)
